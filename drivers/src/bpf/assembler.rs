//! Just enough of an eBPF assembler (RFC 9669) for the steering programs, so
//! that neither users nor the build need a BPF compiler.

use std::os::fd::AsRawFd;

const LD: u8 = 0x00;
const LDX: u8 = 0x01;
const ST: u8 = 0x02;
const STX: u8 = 0x03;
const JMP: u8 = 0x05;
const ALU64: u8 = 0x07;
const MEM: u8 = 0x60;
const SOURCE_IS_REGISTER: u8 = 0x08;
const CALL: u8 = 0x80;
const EXIT: u8 = 0x90;
/// In the source field of a 64-bit load: the immediate is a map's descriptor.
const PSEUDO_MAP_FD: Register = Register(1);
const UNUSED: Register = Register(0);

/// `struct bpf_insn`, on a little-endian machine.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

#[derive(Clone, Copy)]
pub(crate) struct Register(pub(crate) u8);

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Register(Register),
    Immediate(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(immediate: i32) -> Self {
        Self::Immediate(immediate)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Size {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Add = 0x00,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    Move = 0xb0,
}

/// Comparisons are unsigned.
#[derive(Clone, Copy)]
pub(crate) enum Condition {
    Always = 0x00,
    Equal = 0x10,
    Above = 0x20,
    SharesBits = 0x40,
    NotEqual = 0x50,
    Below = 0xa0,
}

/// A program under construction. Jumps go forward, to labels of type `L`.
pub(crate) struct Assembler<L> {
    instructions: Vec<Instruction>,
    open_jumps: Vec<(usize, L)>,
}

impl<L: PartialEq> Assembler<L> {
    pub(crate) fn new() -> Self {
        Self {
            instructions: Vec::new(),
            open_jumps: Vec::new(),
        }
    }

    pub(crate) fn compute(&mut self, operation: Operation, to: Register, with: impl Into<Operand>) {
        self.emit_with(ALU64 | operation as u8, to, with.into());
    }

    pub(crate) fn load(&mut self, size: Size, to: Register, (base, offset): (Register, i16)) {
        self.emit(LDX | MEM | size as u8, to, base, offset, 0);
    }

    pub(crate) fn store(&mut self, size: Size, to: (Register, i16), value: impl Into<Operand>) {
        let (mode, (base, offset)) = (MEM | size as u8, to);
        match value.into() {
            Operand::Register(source) => self.emit(STX | mode, base, source, offset, 0),
            Operand::Immediate(value) => self.emit(ST | mode, base, UNUSED, offset, value),
        }
    }

    pub(crate) fn load_map(&mut self, to: Register, map: &impl AsRawFd) {
        self.emit(LD | Size::U64 as u8, to, PSEUDO_MAP_FD, 0, map.as_raw_fd());
        self.emit(0, UNUSED, UNUSED, 0, 0);
    }

    pub(crate) fn jump_if(
        &mut self,
        left: Register,
        condition: Condition,
        right: impl Into<Operand>,
        target: L,
    ) {
        self.open_jumps.push((self.instructions.len(), target));
        self.emit_with(JMP | condition as u8, left, right.into());
    }

    pub(crate) fn jump(&mut self, target: L) {
        self.jump_if(UNUSED, Condition::Always, 0, target);
    }

    /// Makes the next instruction the target of the earlier jumps to `label`.
    pub(crate) fn place(&mut self, label: L) {
        let here = self.instructions.len();
        for (position, _) in self.open_jumps.extract_if(.., |(_, to)| *to == label) {
            self.instructions[position].offset = (here - position - 1) as i16;
        }
    }

    pub(crate) fn call(&mut self, helper: i32) {
        self.emit(JMP | CALL, UNUSED, UNUSED, 0, helper);
    }

    pub(crate) fn exit(&mut self) {
        self.emit(JMP | EXIT, UNUSED, UNUSED, 0, 0);
    }

    pub(crate) fn finish(self) -> Vec<Instruction> {
        debug_assert!(self.open_jumps.is_empty(), "a label was never placed");
        self.instructions
    }

    fn emit_with(&mut self, opcode: u8, to: Register, operand: Operand) {
        match operand {
            Operand::Register(from) => self.emit(opcode | SOURCE_IS_REGISTER, to, from, 0, 0),
            Operand::Immediate(value) => self.emit(opcode, to, UNUSED, 0, value),
        }
    }

    fn emit(&mut self, opcode: u8, to: Register, from: Register, offset: i16, immediate: i32) {
        self.instructions.push(Instruction {
            opcode,
            registers: from.0 << 4 | to.0,
            offset,
            immediate,
        });
    }
}
