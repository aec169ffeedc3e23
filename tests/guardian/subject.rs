//! The program under sidewire: this executable again, obeying one line of its input at a time.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, ptr, thread};

use libc::c_int;

pub(crate) const MARK: &str = "--subject";

const VERSION_3: u32 = 0x2008_0522;

static CHILD_SIGNALS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Subject {
    listener: Option<TcpListener>,
    streams: Vec<TcpStream>,
}

pub(crate) fn main() -> ExitCode {
    extern "C" fn count(_: c_int) {
        CHILD_SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler touches one atomic.
    unsafe { libc::signal(libc::SIGCHLD, count as extern "C" fn(c_int) as usize) };
    let mut subject = Subject::default();
    for line in io::stdin().lines() {
        let line = line.unwrap();
        let answer = subject.obey(&line.split(' ').collect::<Vec<_>>());
        println!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
    ExitCode::SUCCESS
}

impl Subject {
    fn obey(&mut self, order: &[&str]) -> io::Result<String> {
        match *order {
            ["listen", address] => self.listener = Some(TcpListener::bind(address)?),
            ["accept"] => {
                let listener = self.listener.as_ref().unwrap();
                self.streams.push(listener.accept()?.0);
            }
            ["connect", address] => self.streams.push(TcpStream::connect(address)?),
            ["echo"] => self.streams.iter().try_for_each(echo)?,
            ["close"] => *self = Self::default(),
            ["thread"] => {
                thread::spawn(|| {
                    loop {
                        thread::park();
                    }
                });
            }
            ["children"] => return Ok(children()),
            ["refuse-repair"] => {
                let refusal = libc::SECCOMP_RET_ERRNO | libc::ENOBUFS as u32;
                sidewire_tests::seccomp::intercept(libc::SYS_setsockopt, libc::TCP_REPAIR, refusal);
            }
            ["child-uses-all"] => use_in_child(),
            ["give-up-low-ports"] => {
                let mut sets = rustix::thread::capabilities(None)?;
                sets.effective -= rustix::thread::CapabilitySet::NET_BIND_SERVICE;
                let (effective, permitted) = (sets.effective.bits(), sets.permitted.bits());
                let words =
                    [0, 32].map(|it| [effective >> it, permitted >> it, 0].map(|it| it as u32));
                // SAFETY: the call takes a header and two triples of sets.
                let result = unsafe { libc::syscall(libc::SYS_capset, &[VERSION_3, 0], &words) };
                assert_eq!(result, 0);
            }
            ["crash"] => std::process::abort(),
            ["die-adopting"] => die_adopting(),
            ["exec"] => return Err(Command::new(env::current_exe()?).arg(MARK).exec()),
            _ => change_process(order)?,
        }
        Ok("ok".into())
    }
}

fn echo(mut stream: &TcpStream) -> io::Result<()> {
    let mut byte = [0];
    stream.read_exact(&mut byte)?;
    stream.write_all(&byte)
}

/// Hands every connection back. The kernel kills the process half-way through adopting one again.
fn die_adopting() {
    let death = libc::SECCOMP_RET_KILL_PROCESS;
    sidewire_tests::seccomp::intercept(libc::SYS_getsockopt, libc::TCP_QUEUE_SEQ, death);
    use_in_child();
}

fn use_in_child() {
    let child = sidewire_tests::conformance::kit::use_inherited;
    sidewire_tests::conformance::kit::forked(child, || ());
}

/// What `wait` says, and how often `SIGCHLD` has come.
fn children() -> String {
    // SAFETY: the status may be null.
    let waited = match unsafe { libc::waitpid(-1, ptr::null_mut(), libc::WNOHANG | libc::__WALL) } {
        -1 => "none",
        _ => "some",
    };
    format!("{waited}, {} signals", CHILD_SIGNALS.load(Relaxed))
}

fn change_process(order: &[&str]) -> io::Result<()> {
    let (header, no_capabilities) = ([VERSION_3, 0], [0_u32; 6]);
    // SAFETY: only `capset` takes pointers, to a header and two triples of sets.
    let result = unsafe {
        match *order {
            ["setuid", user] => libc::setuid(user.parse().unwrap()),
            ["seteuid", user] => libc::seteuid(user.parse().unwrap()),
            ["subreaper"] => libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1),
            ["capset"] => libc::syscall(libc::SYS_capset, &header, &no_capabilities) as c_int,
            _ => panic!("unknown order {order:?}"),
        }
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
