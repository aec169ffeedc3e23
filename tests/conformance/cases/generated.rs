//! System calls in code that is generated at run time.

use crate::kit::raw::{Generated, generate, inline_call, page};
use crate::kit::*;

cases! {
    IPV4: [
        before_the_first_socket, with_unread_data, made_executable_later, mapped_twice,
        in_a_shared_segment, mapped_by_number, mapped_inline, mapped_inline_before_the_scan,
        file_mapped_inline_before_the_scan,
    ],
    TRUSTING: [trusted],
}

/// `mov rax, rcx; syscall; ret`
const WRAPPER: &[u8] = b"\x48\x89\xc8\x0f\x05\xc3";
const WRITABLE: c_int = PROT_READ | PROT_WRITE;
const ALL_RIGHTS: c_int = WRITABLE | PROT_EXEC;
const ANONYMOUS: c_int = MAP_PRIVATE | MAP_ANONYMOUS;
const PAGE: usize = 4096;

fn talk_by(call: Generated, (ours, peer): (Descriptor, Descriptor)) {
    let mut room = [0; 9];
    see!((call(ours.fd, room.as_mut_ptr(), 9, SYS_read), room));
    see!(call(ours.fd, c"order".as_ptr(), 5, SYS_write));
    see!(peer.read(9));
}

fn generate_first(warning: &'static str, make: fn() -> Generated) {
    expect_warning(warning);
    carried_by(Carrier::Kernel);
    let call = make();
    let (ours, peer) = connection();
    peer.deliver(b"tick", &ours);
    talk_by(call, (ours, peer));
}

/// The connection is accelerated until then.
fn generate_later(make: fn() -> Generated) {
    expect_warning("generates code");
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    peer.deliver(b"tick", &ours);
    carried_by(Carrier::Kernel);
    talk_by(make(), (ours, peer));
}

fn before_the_first_socket() {
    generate_first("generates code", || {
        generate(WRAPPER, page(ALL_RIGHTS, ANONYMOUS, -1))
    });
}

fn with_unread_data() {
    generate_later(|| generate(WRAPPER, page(ALL_RIGHTS, ANONYMOUS, -1)));
}

fn made_executable_later() {
    generate_later(|| {
        let memory = page(WRITABLE, ANONYMOUS, -1);
        let call = generate(WRAPPER, memory);
        call!(mprotect(memory as _, PAGE, PROT_EXEC)).unwrap();
        call
    });
}

fn mapped_twice() {
    generate_later(|| {
        let file = call!(memfd_create(c"code".as_ptr(), 0)).unwrap() as c_int;
        call!(ftruncate(file, PAGE as _)).unwrap();
        let code = page(PROT_READ | PROT_EXEC, MAP_SHARED, file);
        generate(WRAPPER, page(WRITABLE, MAP_SHARED, file));
        generate(&[], code)
    });
}

fn in_a_shared_segment() {
    generate_later(|| {
        let segment = call!(shmget(IPC_PRIVATE, PAGE, 0o700)).unwrap() as c_int;
        // SAFETY: it takes no address from us.
        let memory = unsafe { shmat(segment, null(), SHM_EXEC) } as i64;
        call!(shmctl(segment, IPC_RMID, null_mut())).unwrap();
        generate(WRAPPER, memory)
    });
}

fn mapped_by_number() {
    generate_later(|| {
        let memory = page(WRITABLE, ANONYMOUS, -1);
        call!(syscall(SYS_pkey_mprotect, memory, PAGE, ALL_RIGHTS, -1)).unwrap();
        generate(WRAPPER, memory)
    });
}

fn generate_inline() -> Generated {
    let memory = inline_call!(SYS_mmap, 0, PAGE, ALL_RIGHTS, ANONYMOUS, -1_isize);
    generate(WRAPPER, memory.unwrap())
}

fn mapped_inline() {
    generate_later(generate_inline);
}

fn mapped_inline_before_the_scan() {
    generate_first("--rewrite start", generate_inline);
}

fn file_mapped_inline_before_the_scan() {
    generate_first("--rewrite start", || {
        let file = call!(open(c"/tmp".as_ptr(), O_TMPFILE | O_RDWR, 0o600)).unwrap() as c_int;
        call!(ftruncate(file, PAGE as _)).unwrap();
        let memory = inline_call!(SYS_mmap, 0, PAGE, ALL_RIGHTS, MAP_SHARED, file);
        generate(WRAPPER, memory.unwrap())
    });
}

/// `mov eax, 39; syscall; ret`
fn trusted() {
    let is_process_id = || {
        let call = generate(
            b"\xb8\x27\0\0\0\x0f\x05\xc3",
            page(ALL_RIGHTS, ANONYMOUS, -1),
        );
        call(0, null(), 0, 0) as u32 == std::process::id()
    };
    see!(is_process_id());
    let (ours, peer) = connection();
    see!(is_process_id());
    exchange(&ours, &peer);
}
