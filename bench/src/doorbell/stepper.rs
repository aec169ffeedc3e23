//! Runs a program one instruction at a time, on a clock that keeps pace with the instructions.
//!
//! Under callgrind the real clock races ahead, so whatever a stack does only "if it has just
//! looked" lapses. Here the released binary is counted as it runs at full speed.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use iced_x86::{Decoder, Instruction, Mnemonic, OpKind, Register};
use libc::user_regs_struct as Registers;

use super::symbols::Mappings;
use crate::Result;
use crate::c_library::check;

const INSTRUCTIONS_PER_NANOSECOND: u64 = 4;
const CYCLES_PER_NANOSECOND: u64 = 3;

/// What the next instruction will do.
#[derive(Clone, Copy)]
pub(super) struct Next {
    pub(super) address: u64,
    /// The memory that it reads or writes through an operand.
    pub(super) touches: Option<u64>,
    pub(super) system_call: Option<i64>,
}

/// Holds all threads of a process, and lets its first one go step by step. They go on when this is dropped.
pub(super) struct Stepper {
    threads: Vec<i32>,
    registers: Registers,
    memory: File,
    code: HashMap<u64, Instruction>,
    vdso: Range<u64>,
    clock_function: u64,
    steps: u64,
    /// What each clock, and the processor's counter, read at the start.
    clocks: [u64; 8],
    counter: u64,
}

fn trace(request: c_uint, thread: i32, data: *mut c_void) -> io::Result<()> {
    // SAFETY: each caller passes null, or a pointer to the registers that its request moves.
    check(unsafe { libc::ptrace(request, thread, 0_usize, data) } as c_int).map(drop)
}

fn wait_for_stop(thread: i32) -> Result<()> {
    let mut status = 0;
    // SAFETY: the status has somewhere to go.
    check(unsafe { libc::waitpid(thread, &mut status, libc::__WALL) })?;
    match libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP {
        true => Ok(()),
        false => Err(format!("a program that is being counted has the status {status:#x}").into()),
    }
}

/// Where `clock_gettime` lies in the vDSO, which is the same in every process.
fn clock_function_offset() -> u64 {
    // SAFETY: the names are C strings, and the library is loaded already.
    unsafe {
        let vdso = libc::dlopen(
            c"linux-vdso.so.1".as_ptr(),
            libc::RTLD_NOW | libc::RTLD_NOLOAD,
        );
        let function = libc::dlsym(vdso, c"__vdso_clock_gettime".as_ptr());
        (function.addr() as u64).wrapping_sub(libc::getauxval(libc::AT_SYSINFO_EHDR))
    }
}

fn read_clock(clock: usize) -> u64 {
    // SAFETY: a time is plain numbers, and has somewhere to go.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::clock_gettime(clock as c_int, &mut time);
        time
    };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Stepper {
    pub(super) fn attach(process: u32, mappings: &Mappings) -> Result<Self> {
        let vdso = mappings.ranges("[vdso]").next().ok_or("there is no vDSO")?;
        let mut stepper = Self {
            threads: Vec::new(),
            // SAFETY: registers are plain numbers.
            registers: unsafe { std::mem::zeroed() },
            memory: (File::options().read(true).write(true))
                .open(format!("/proc/{process}/mem"))?,
            code: HashMap::new(),
            clock_function: vdso.start + clock_function_offset(),
            vdso,
            steps: 0,
            clocks: [0; 8],
            counter: 0,
        };
        let names = fs::read_dir(format!("/proc/{process}/task"))?;
        let threads = names.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        for thread in threads {
            trace(libc::PTRACE_SEIZE, thread, std::ptr::null_mut())?;
            stepper.threads.push(thread);
            trace(libc::PTRACE_INTERRUPT, thread, std::ptr::null_mut())?;
            wait_for_stop(thread)?;
        }
        stepper.clocks = std::array::from_fn(read_clock);
        // SAFETY: every x86-64 has the counter.
        stepper.counter = unsafe { std::arch::x86_64::_rdtsc() };
        stepper.exchange_registers(libc::PTRACE_GETREGS)?;
        Ok(stepper)
    }

    /// Looks at the next instruction outside the vDSO.
    pub(super) fn next(&mut self) -> Result<Next> {
        while self.vdso.contains(&self.registers.rip) {
            match self.registers.rip == self.clock_function {
                true => self.answer_clock()?,
                false => self.execute()?,
            }
        }
        let (instruction, registers) = (self.instruction()?, &self.registers);
        let is_access = !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
            && !(Mnemonic::Prefetch..=Mnemonic::Prefetchwt1).contains(&instruction.mnemonic());
        let mut operands = 0..instruction.op_count();
        let operand = operands.find(|&it| is_access && instruction.op_kind(it) == OpKind::Memory);
        let read = |register, _, _| value(registers, register);
        Ok(Next {
            address: registers.rip,
            touches: operand.and_then(|it| instruction.virtual_address(it, 0, read)),
            system_call: (instruction.mnemonic() == Mnemonic::Syscall)
                .then_some(registers.rax as i64),
        })
    }

    /// Executes that instruction, with all its repetitions.
    pub(super) fn step(&mut self) -> Result<()> {
        let (instruction, address) = (self.instruction()?, self.registers.rip);
        self.execute()?;
        while self.registers.rip == address && instruction.is_string_instruction() {
            self.execute()?;
        }
        self.steps += 1;
        if matches!(instruction.mnemonic(), Mnemonic::Rdtsc | Mnemonic::Rdtscp) {
            let counter = self.counter + self.elapsed() * CYCLES_PER_NANOSECOND;
            (self.registers.rdx, self.registers.rax) = (counter >> 32, counter & 0xffff_ffff);
            self.exchange_registers(libc::PTRACE_SETREGS)?;
        }
        Ok(())
    }

    fn elapsed(&self) -> u64 {
        self.steps / INSTRUCTIONS_PER_NANOSECOND
    }

    fn execute(&mut self) -> Result<()> {
        trace(
            libc::PTRACE_SINGLESTEP,
            self.threads[0],
            std::ptr::null_mut(),
        )?;
        wait_for_stop(self.threads[0])?;
        Ok(self.exchange_registers(libc::PTRACE_GETREGS)?)
    }

    /// Returns from `clock_gettime` in its place.
    fn answer_clock(&mut self) -> Result<()> {
        let start = self.clocks.get(self.registers.rdi as usize);
        let time = start.ok_or("an unknown clock")? + self.elapsed();
        let (answer, mut caller) = ([time / 1_000_000_000, time % 1_000_000_000], [0; 8]);
        let registers = &mut self.registers;
        (self.memory).write_all_at(answer.map(u64::to_ne_bytes).as_flattened(), registers.rsi)?;
        self.memory.read_exact_at(&mut caller, registers.rsp)?;
        (registers.rip, registers.rax) = (u64::from_ne_bytes(caller), 0);
        registers.rsp += 8;
        Ok(self.exchange_registers(libc::PTRACE_SETREGS)?)
    }

    fn exchange_registers(&mut self, request: c_uint) -> io::Result<()> {
        trace(request, self.threads[0], (&raw mut self.registers).cast())
    }

    fn instruction(&mut self) -> io::Result<Instruction> {
        let address = self.registers.rip;
        if !self.code.contains_key(&address) {
            let mut bytes = [0; 15];
            let length = self.memory.read_at(&mut bytes, address)?;
            let decoded = Decoder::with_ip(64, &bytes[..length], address, 0).decode();
            self.code.insert(address, decoded);
        }
        Ok(self.code[&address])
    }
}

impl Drop for Stepper {
    fn drop(&mut self) {
        for &thread in &self.threads {
            let _ = trace(libc::PTRACE_DETACH, thread, std::ptr::null_mut());
        }
    }
}

fn value(it: &Registers, register: Register) -> Option<u64> {
    let general = [
        it.rax, it.rcx, it.rdx, it.rbx, it.rsp, it.rbp, it.rsi, it.rdi, it.r8, it.r9, it.r10,
        it.r11, it.r12, it.r13, it.r14, it.r15,
    ];
    match register {
        Register::FS => Some(it.fs_base),
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr64() => Some(general[register.number()]),
        _ => None,
    }
}
