//! The program under test: this executable again, obeying one line of its input at a time.
//!
//! A line is a tag and an order, and its answer is `TAG: RESULT`. An order that begins with `aside`
//! gets a thread of its own. Every call on a socket goes through the C library.

mod children;
mod flow;
mod scribble;
mod servers;
mod stream;

use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::{LazyLock, mpsc};
use std::{io, panic, thread};

use sidewire_tests::TAPE;
use sidewire_tests::conformance::kit::*;

pub(crate) use flow::Flow;
use stream::Stream;
pub(crate) use stream::{DONE, MESSAGE};

/// The first argument with which this program is started again as a subject.
pub(crate) const MARK: &str = "--subject";

pub(crate) fn main() {
    // A panic in one thread must not leave the test waiting for its answer.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(101);
    }));
    LazyLock::force(&TAPE);
    let mut last_aside = None;
    for line in io::stdin().lines() {
        let line = line.unwrap();
        let (tag, order) = line.split_once(' ').unwrap();
        if let Some(order) = order.strip_prefix("aside ") {
            last_aside = Some(obey_aside(tag.into(), order.into()));
        } else if order == "await-blocked" {
            last_aside.unwrap().await_blocked();
            println!("{tag}: {DONE}");
        } else {
            obey(tag, order);
        }
    }
}

fn obey_aside(tag: String, order: String) -> Waiter {
    let (started, waiter) = mpsc::channel();
    thread::spawn(move || {
        started.send(Waiter::current()).unwrap();
        obey(&tag, &order);
    });
    waiter.recv().unwrap()
}

fn obey(tag: &str, order: &str) {
    let answer = perform(&order.split(' ').collect::<Vec<_>>());
    let answer = answer.unwrap_or_else(|errno| format!("{errno:?}"));
    println!("{tag}: {answer}");
}

fn perform(order: &[&str]) -> Outcome<String> {
    let kept = |socket: Descriptor| socket.release().to_string();
    Ok(match *order {
        ["listen", address] => {
            let socket = bound(parse(address))?;
            socket.listen(SOMAXCONN)?;
            kept(socket)
        }
        ["connect", from, to] => {
            let socket = bound(parse(from))?;
            socket.connect(Address(parse(to)))?;
            kept(socket)
        }
        ["accept", fd] => kept(held(fd).accept_with(SOCK_CLOEXEC)?.0),
        ["stream", fd, sent, received, count, ref action @ ..] => {
            let stream = Stream::new(held(fd), parse(sent), parse(received));
            match *action {
                [verb] => stream.perform(verb, parse(count)),
                [verb, way] => children::perform_by(way, stream, verb, parse(count)),
                _ => panic!("unknown action {action:?}"),
            }
        }
        ["flow", event, fd, file, seed] => flow::run(parse(event), fd, file, parse(seed)),
        ["sweep", rounds, ref fds @ ..] => servers::sweep(parse(rounds), fds),
        ["serve-by-epoll", fd, count] => servers::by_epoll(&held(fd), parse(count))?,
        ["serve-by-fork", fd, count] => servers::by_fork(&held(fd), parse(count))?,
        ["exec-without-the-library", fd] => Err(children::exec_without_the_library(&held(fd)))?,
        ["fork", microseconds] => children::fork_idly(parse(microseconds)),
        ["vfork-and-close-all"] => children::vfork_and_close_all(),
        ["open-mailbox", name] => kept(children::open_mailbox(name)),
        ["post", fd, name] => children::post(&held(fd), name)?.to_string(),
        ["collect", mailbox] => kept(held(mailbox).recv_descriptor()),
        ["map-ring-again"] => scribble::map_ring_again(),
        ["scribble", seed] => scribble::scribble(parse(seed)),
        ["exit"] => std::process::exit(0),
        [verb, fd, ref rest @ ..] => perform_on(&held(fd), verb, rest)?,
        _ => panic!("unknown order {order:?}"),
    })
}

fn perform_on(socket: &Descriptor, verb: &str, arguments: &[&str]) -> Outcome<String> {
    Ok(match (verb, arguments) {
        ("close", []) => Descriptor::own(socket.fd.into()).close()?.to_string(),
        ("shutdown", []) => socket.shutdown(SHUT_WR)?.to_string(),
        ("names", []) => format!("{} {}", socket.name()?.0, socket.peer_name()?.0),
        ("unread", []) => socket.unread()?.to_string(),
        ("events", []) => format!("{:?}", socket.events()),
        ("poll", [asked]) => format!("{:?}", socket.poll(parse(asked), -1)?),
        ("epoll", [asked]) => format!("{:?}", Epoll::watching(socket, parse(asked)).wait()?[0].1),
        ("select", []) => format!("{:?}", select_all([&[socket.fd], &[], &[]], None)?),
        ("option", [name, value]) => {
            let value: c_int = parse(value);
            socket.set(SOL_SOCKET, parse(name), value)?.to_string()
        }
        ("cookie", []) => {
            let Bytes(cookie) = socket.get_bytes(SOL_SOCKET, SO_COOKIE, 8)?;
            u64::from_ne_bytes(cookie.try_into().unwrap()).to_string()
        }
        ("try-everything", [rounds]) => scribble::try_everything(socket, parse(rounds)),
        ("discard", []) => {
            while !socket.read(1 << 16)?.0.is_empty() {}
            stream::END.into()
        }
        _ => panic!("unknown order {verb:?} {arguments:?}"),
    })
}

/// A listener passes `TCP_NODELAY` on, so nothing that was written waits in its sender.
fn bound(address: SocketAddr) -> Outcome<Descriptor> {
    let domain = if address.is_ipv4() { AF_INET } else { AF_INET6 };
    let socket = Descriptor::socket(domain, SOCK_STREAM | SOCK_CLOEXEC, 0)?;
    if address.port() != 0 || !address.ip().is_unspecified() {
        socket.bind(Address(address))?;
    }
    Ok(socket.with(IPPROTO_TCP, TCP_NODELAY, 1))
}

/// A descriptor that an earlier order opened, and that stays open.
fn held(fd: &str) -> ManuallyDrop<Descriptor> {
    ManuallyDrop::new(Descriptor::own(parse(fd)))
}

#[track_caller]
fn parse<T: FromStr>(word: &str) -> T {
    let value = word.parse().ok();
    value.unwrap_or_else(|| panic!("an order has {word:?} in the wrong place"))
}
