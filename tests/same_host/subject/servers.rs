//! Two kinds of echo server, and a client for many connections.

use std::mem::ManuallyDrop;

use sidewire_tests::children::Child;
use sidewire_tests::conformance::kit::*;

use super::stream::{DONE, MESSAGE, Progress, Stream};
use super::{held, parse};

/// One thread and one edge-triggered set serve `count` connections to their ends.
pub(super) fn by_epoll(listener: &Descriptor, mut count: usize) -> Outcome<String> {
    let set = Epoll::new();
    set.add(listener, EPOLLIN, listener.fd as u64)?;
    while count > 0 {
        for (fd, _) in set.wait()? {
            if fd == listener.fd as u64 {
                let socket = listener.accept_with(SOCK_NONBLOCK)?.0;
                set.add(&socket, EPOLLIN | EPOLLET, socket.fd as u64)?;
                socket.release();
                continue;
            }
            let socket = ManuallyDrop::new(Descriptor::own(fd as i64));
            match echo(&socket) {
                Err(Errno(EAGAIN)) => continue,
                ending => ending?,
            }
            ManuallyDrop::into_inner(socket).close()?;
            count -= 1;
        }
    }
    Ok(DONE.into())
}

/// Each of `count` connections gets a child, and the parent closes its own descriptor.
pub(super) fn by_fork(listener: &Descriptor, count: usize) -> Outcome<String> {
    let serve = |socket: Descriptor| Child::fork(|| echo(&socket).unwrap());
    let children = (0..count).map(|_| listener.accept().map(serve));
    for child in children.collect::<Outcome<Vec<_>>>()? {
        assert_eq!(child.wait(), 0, "the child's status");
    }
    Ok(DONE.into())
}

/// Until the end of the stream, or an error.
fn echo(socket: &Descriptor) -> Outcome<()> {
    loop {
        let Bytes(message) = socket.read(4096)?;
        if message.is_empty() {
            return Ok(());
        }
        assert_eq!(socket.write(&message)?, message.len() as i64);
    }
}

/// In each round, sends a message on every connection and then reads every echo.
pub(super) fn sweep(rounds: u64, fds: &[&str]) -> String {
    let open = |fd: &&str| {
        let start = 4001 * parse::<u64>(fd);
        Stream::new(held(fd), start, start)
    };
    let mut streams: Vec<_> = fds.iter().map(open).collect();
    let round = |_| -> Progress {
        (streams.iter_mut()).try_for_each(|stream| stream.write(MESSAGE, 0))?;
        (streams.iter_mut()).try_for_each(|stream| stream.read(MESSAGE))
    };
    (0..rounds).try_for_each(round).err().unwrap_or(DONE.into())
}
