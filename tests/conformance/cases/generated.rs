//! System calls in code that was generated before the first scan.

use crate::kit::raw::generate;
use crate::kit::*;

cases! {
    IPV4: [
        generated_call, execute_only_code, generated_wrapper, harmless_generated_code,
    ],
}

fn write_by_generated(code: &[u8], rights: c_int) {
    expect_warning("generated at run time");
    carried_by(Carrier::Kernel);
    let write = generate(code);
    let pages = (write as usize & !0xfff) as *mut c_void;
    call!(mprotect(pages, 0x2000, rights)).unwrap();
    let (ours, peer) = connection();
    see!((
        write(ours.fd, c"order".as_ptr(), 5, SYS_write),
        peer.read(9)
    ));
}

/// `mov eax, 1; syscall; ret`
fn generated_call() {
    write_by_generated(b"\xb8\x01\0\0\0\x0f\x05\xc3", PROT_READ | PROT_EXEC);
}

/// `push 1; pop rax; syscall; ret`
fn execute_only_code() {
    write_by_generated(b"\x6a\x01\x58\x0f\x05\xc3", PROT_EXEC);
}

/// `mov rax, rcx; syscall; ret`
fn generated_wrapper() {
    write_by_generated(
        b"\x48\x89\xc8\x0f\x05\xc3",
        PROT_READ | PROT_WRITE | PROT_EXEC,
    );
}

/// `mov eax, 0x50f; mov eax, 39; syscall; ret`
fn harmless_generated_code() {
    let process_id = generate(b"\xb8\x0f\x05\0\0\xb8\x27\0\0\0\x0f\x05\xc3");
    let (ours, peer) = connection();
    see!(process_id(0, null(), 0, 0) as u32 == std::process::id());
    exchange(&ours, &peer);
}
