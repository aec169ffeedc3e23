//! A subject that does what each line of its input says, and answers `NUMBER: RESULT`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rustix::net::addr::SocketAddrArg;

pub(crate) const UNFINISHED: i32 = i32::MIN;
/// Of the order that was last begun on another thread.
static RESULT: AtomicI32 = AtomicI32::new(UNFINISHED);

pub(super) fn obey() -> io::Result<()> {
    for line in io::stdin().lines() {
        let line = line?;
        let words: Vec<_> = line.split(' ').collect();
        println!("{}: {}", words[0], perform(&words[1..])?);
    }
    Ok(())
}

fn held<T: FromRawFd>(fd: &str) -> ManuallyDrop<T> {
    // SAFETY: the test names a descriptor that it had us open, and it is not closed here.
    ManuallyDrop::new(unsafe { T::from_raw_fd(fd.parse().unwrap()) })
}

fn perform(order: &[&str]) -> io::Result<i32> {
    let number = |text: &str| text.parse::<i32>().unwrap();
    Ok(match *order {
        ["try", ref order @ ..] => {
            perform(order).unwrap_or_else(|error| -error.raw_os_error().unwrap())
        }
        ["begin", ref order @ ..] => {
            RESULT.store(UNFINISHED, SeqCst);
            begin(order.join(" "), |result| RESULT.store(result, SeqCst))
        }
        ["aside", ref order @ ..] => begin(order.join(" "), drop),
        ["result"] => RESULT.load(SeqCst),
        ["inject", fault, value] => super::survivor::inject(fault, number(value).into()).into(),
        ["listen", address] => TcpListener::bind(address)?.into_raw_fd(),
        ["accept", fd] => held::<TcpListener>(fd).accept()?.0.into_raw_fd(),
        ["connect", address] => TcpStream::connect(address)?.into_raw_fd(),
        ["bind", address] => UdpSocket::bind(address)?.into_raw_fd(),
        ["associate", fd, address] => held::<UdpSocket>(fd).connect(address).map(|()| 0)?,
        ["join", fd, group, local] => {
            let [group, local] = [group, local].map(|address| address.parse().unwrap());
            let joined = held::<UdpSocket>(fd).join_multicast_v4(&group, &local);
            joined.map_or_else(|error| error.raw_os_error().unwrap(), |()| 0)
        }
        ["send", fd, address] => held::<UdpSocket>(fd).send_to(b"x", address)? as i32,
        ["send-batch", fd, first, second] => send_batch(number(fd), [first, second]),
        ["write", fd, length] => held::<File>(fd).write(&vec![0; number(length) as usize])? as i32,
        ["ask", fd, count] => ask(&held(fd), number(count))?,
        ["echo", fd] => in_background(held(fd), echo),
        ["echo-datagrams", fd] => in_background(held(fd), super::echo_datagrams),
        ["follow", fd] => in_background(held(fd), follow),
        ["exhaust-descriptors", listener] => {
            while File::open("/dev/null").map(IntoRawFd::into_raw_fd).is_ok() {}
            let refusal = held::<TcpListener>(listener).accept().unwrap_err();
            refusal.raw_os_error().unwrap()
        }
        ["mark", fd] => switch_on(number(fd), libc::SO_MARK),
        ["bind-reusing", address] => {
            let fd = perform(&["unbound"])?;
            switch_on(fd, libc::SO_REUSEADDR);
            let socket = held::<UdpSocket>(&fd.to_string());
            rustix::net::bind(&*socket, &address.parse::<SocketAddr>().unwrap()).map(|()| fd)?
        }
        ["receive", fd] => held::<UdpSocket>(fd).recv(&mut [0; 9])? as i32,
        ["congestion-control", fd] => {
            let (level, name) = (libc::SOL_TCP, libc::TCP_CONGESTION);
            // SAFETY: the value is as long as we say.
            unsafe { libc::setsockopt(number(fd), level, name, c"reno".as_ptr().cast(), 4) }
        }
        // SAFETY: the call takes no pointer.
        ["unbound"] => unsafe { libc::socket(libc::AF_INET, libc::SOCK_DGRAM, 0) },
        // SAFETY: nothing else owns the descriptor.
        ["close", fd] => unsafe { libc::close(number(fd)) },
        // SAFETY: the call takes no pointer.
        ["become", user] => unsafe { libc::setuid(number(user) as u32) },
        // SAFETY: nothing else owns either descriptor.
        ["move", from, to] => unsafe {
            libc::dup2(number(from), number(to));
            libc::close(number(from))
        },
        ["share", fd] => share(number(fd)),
        ["hand-down", fd] => hand_down(number(fd)),
        ["fork-and-close-all"] => fork_and_close_all(),
        ["exit"] => std::process::exit(0),
        ["pid"] => std::process::id() as i32,
        _ => panic!("unknown order {order:?}"),
    })
}

/// The child stays for a minute, or until its group is killed.
fn fork_and_close_all() -> i32 {
    // SAFETY: the child makes only system calls, and uses no descriptor afterwards.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::close_range(0, u32::MAX, 0);
            libc::sleep(60);
            libc::_exit(0);
        }
        child
    }
}

fn begin(order: String, report: fn(i32)) -> i32 {
    let perform = move || perform(&order.split(' ').collect::<Vec<_>>()).unwrap();
    thread::spawn(move || report(perform()));
    0
}

/// By the C library, since an inline `sendmmsg` would keep every subject's first socket with the kernel.
fn send_batch(fd: i32, addresses: [&str; 2]) -> i32 {
    let names = addresses.map(|it| it.parse::<SocketAddr>().unwrap().as_any());
    // SAFETY: zeros describe an empty datagram, and the names outlive the call.
    unsafe {
        let mut messages: [libc::mmsghdr; 2] = std::mem::zeroed();
        for (message, name) in messages.iter_mut().zip(&names) {
            message.msg_hdr.msg_name = name.as_ptr().cast_mut().cast();
            message.msg_hdr.msg_namelen = name.addr_len();
        }
        libc::sendmmsg(fd, messages.as_mut_ptr(), 2, 0)
    }
}

fn switch_on(fd: i32, option: i32) -> i32 {
    // SAFETY: the value is as long as we say.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, [1].as_ptr().cast(), 4) }
}

fn in_background<T: Send + 'static>(
    socket: ManuallyDrop<T>,
    work: fn(&T) -> io::Result<()>,
) -> i32 {
    thread::spawn(move || work(&socket).unwrap());
    0
}

/// Reads numbered datagrams, and prints each that is not the next, and every hundredth.
fn follow(socket: &UdpSocket) -> io::Result<()> {
    rustix::net::sockopt::set_socket_recv_buffer_size_force(socket, 64 << 20)?;
    let (mut bytes, mut last) = ([0; 4], None);
    loop {
        socket.recv(&mut bytes)?;
        let number = u32::from_ne_bytes(bytes);
        let before = last.replace(number).unwrap_or(number.wrapping_sub(1));
        if number != before.wrapping_add(1) {
            println!("{number} follows {before}");
        }
        if number / 100 != before / 100 {
            println!("at {}.", number / 100 * 100);
        }
    }
}

/// Makes round trips of 64 bytes.
fn ask(mut stream: &TcpStream, count: i32) -> io::Result<i32> {
    for _ in 0..count {
        stream.write_all(&[0; 64])?;
        stream.read_exact(&mut [0; 64])?;
    }
    Ok(count)
}

fn echo(mut stream: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = stream.read(&mut buffer)? {
        stream.write_all(&buffer[..length])?;
    }
    Ok(())
}

/// The child looks at `fd`, and then only holds what it has inherited.
fn share(fd: i32) -> i32 {
    let (mut done, tell) = io::pipe().unwrap();
    // SAFETY: the child does nothing but poll and sleep.
    let child = unsafe { libc::fork() };
    if child == 0 {
        sidewire_tests::conformance::kit::use_all([fd]);
        drop(tell);
        loop {
            thread::park();
        }
    }
    drop(tell);
    done.read_to_end(&mut Vec::new()).map(|_| child).unwrap()
}

/// The child takes the orders from now on, and the parent lets go of `fd`.
fn hand_down(fd: i32) -> i32 {
    // SAFETY: the test has started no thread, and nothing else owns the descriptor.
    unsafe {
        if libc::fork() != 0 {
            libc::close(fd);
            loop {
                thread::park();
            }
        }
    }
    sidewire_tests::conformance::kit::use_all([fd]);
    std::process::id() as i32
}
