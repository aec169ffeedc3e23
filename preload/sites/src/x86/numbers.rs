//! Which calls a `syscall` instruction can make. Compilers keep the number in another register
//! across a loop, so constants are followed through a function's moves and branches.

use std::ffi::c_long;

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::{falls_through, is_syscall};

/// A bit for each general register.
type Registers = u16;

const RAX: Registers = 1;
/// `rbx`, `rbp` and `r12` to `r15`.
const KEPT_BY_CALLS: Registers = 0xf028;
/// `rax`, `rcx` and `r11`.
const CHANGED_BY_SYSCALL: Registers = 0x0803;

fn bit(register: Register) -> Registers {
    match register.is_gpr() {
        true => 1 << register.full_register().number(),
        false => 0,
    }
}

/// The kernel looks at the low half of the number, so an operand of 32 bits says it all.
fn whole(instruction: &Instruction, operand: u32) -> Option<Registers> {
    let register = instruction.op_register(operand);
    (instruction.op_kind(operand) == OpKind::Register
        && (register.is_gpr32() || register.is_gpr64()))
    .then(|| bit(register))
}

/// The register that the instruction sets to a constant, and the constant.
fn constant(instruction: &Instruction) -> Option<(Registers, c_long)> {
    let value = match instruction.mnemonic() {
        Mnemonic::Mov => instruction.try_immediate(1).ok()?,
        Mnemonic::Xor if whole(instruction, 0) == whole(instruction, 1) => 0,
        _ => return None,
    };
    Some((whole(instruction, 0)?, (value as i32).into()))
}

fn written(instruction: &Instruction, infos: &mut InstructionInfoFactory) -> Registers {
    match instruction.flow_control() {
        _ if is_syscall(instruction) => CHANGED_BY_SYSCALL,
        FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt => !KEPT_BY_CALLS,
        _ => (infos.info(instruction).used_registers().iter())
            .filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead))
            .fold(0, |all, used| all | bit(used.register())),
    }
}

/// The number that straight code leaves in `rax`.
pub(super) fn last_constant(run: &[Instruction]) -> Option<c_long> {
    let mut infos = InstructionInfoFactory::new();
    let mut run = run.iter().rev().take_while(|it| falls_through(it));
    let setter = run.find(|it| written(it, &mut infos) & RAX != 0)?;
    if setter.mnemonic() == Mnemonic::Pop {
        let push = run.next().filter(|it| it.mnemonic() == Mnemonic::Push)?;
        return Some((push.try_immediate(0).ok()? as i32).into());
    }
    constant(setter).map(|(_, number)| number)
}

/// For each instruction, the registers that hold a harmless number on every way to it.
struct Flow {
    harmless: Vec<Option<Registers>>,
    changed: Vec<usize>,
}

impl Flow {
    fn reach(&mut self, index: usize, harmless: Registers) {
        if let Some(known) = self.harmless.get_mut(index) {
            let both = Some(known.unwrap_or(!0) & harmless);
            if std::mem::replace(known, both) != both {
                self.changed.push(index);
            }
        }
    }
}

/// The places in `body` of the `syscall` instructions that may make a call that matters.
pub(super) fn calls_that_matter(
    body: &[Instruction],
    matters: &impl Fn(c_long) -> bool,
) -> impl Iterator<Item = usize> {
    let target = |it: &Instruction| {
        let address = Some(it.near_branch_target()).filter(|&address| address != 0)?;
        body.binary_search_by_key(&address, Instruction::ip).ok()
    };
    let mut flow = Flow {
        harmless: vec![None; body.len()],
        changed: Vec::new(),
    };
    // Jump tables, landing pads and cold parts enter where no branch that we see does.
    let mut is_target = vec![false; body.len()];
    body.iter()
        .filter_map(target)
        .for_each(|index| is_target[index] = true);
    let has_table = body
        .iter()
        .any(|it| it.is_jmp_near_indirect() && !it.is_ip_rel_memory_operand());
    let mut is_cut_off = true;
    for (index, instruction) in body.iter().enumerate() {
        if is_cut_off && instruction.mnemonic() == Mnemonic::Nop && index > 0 {
            continue;
        }
        let is_entry = match is_target[index] {
            true => has_table,
            false => is_cut_off,
        };
        if is_entry || index == 0 {
            flow.reach(index, 0);
        }
        is_cut_off = !falls_through(instruction);
    }
    let mut infos = InstructionInfoFactory::new();
    while let Some(index) = flow.changed.pop() {
        let (instruction, before) = (&body[index], flow.harmless[index].unwrap_or(0));
        let is_copy = instruction.mnemonic() == Mnemonic::Mov
            && whole(instruction, 1).is_some_and(|source| before & source != 0);
        let gained = match constant(instruction) {
            Some((register, number)) if !matters(number) => register,
            _ => whole(instruction, 0).filter(|_| is_copy).unwrap_or(0),
        };
        let after = before & !written(instruction, &mut infos) | gained;
        if falls_through(instruction) {
            flow.reach(index + 1, after);
        }
        if let Some(target) = target(instruction) {
            flow.reach(target, after);
        }
    }
    (0..body.len()).filter(move |&index| {
        is_syscall(&body[index]) && flow.harmless[index].unwrap_or(0) & RAX == 0
    })
}
