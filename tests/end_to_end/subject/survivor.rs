//! An echo server, of TCP and UDP, that reports each error and carries on. Lines on its standard
//! input make it act too, and it answers each with the line and the outcome.

use std::ffi::{CString, c_char, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use rustix::process::{Resource, getrlimit, setrlimit};

use super::script::echo_once;

/// It takes every number below this at its start, so that a limit of as many leaves none free.
pub(crate) const HOARDED_DESCRIPTORS: usize = 30;

type Streams = Arc<Mutex<Vec<Arc<TcpStream>>>>;

pub(super) fn run(address: &str) -> io::Result<()> {
    let _hoard = [(); HOARDED_DESCRIPTORS].map(|()| File::open("/dev/null"));
    let (listener, socket) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
    let streams = Streams::default();
    let (accepted, echoing) = (streams.clone(), socket.try_clone()?);
    thread::spawn(move || accept(&listener, &accepted));
    thread::spawn(move || super::echo_datagrams(&echoing).unwrap());
    let mut held = Vec::new();
    for line in io::stdin().lines() {
        let line = line?;
        let newest = || streams.lock().unwrap().last().unwrap().clone();
        let outcome = match line.split(' ').collect::<Vec<_>>()[..] {
            ["call", peer] => TcpStream::connect(peer).map(drop),
            ["hold", peer] => TcpStream::connect(peer).map(|stream| held.push(stream)),
            ["send-to", peer] => socket.send_to(b"x", peer).map(drop),
            ["write", text] => newest().as_ref().write_all(text.as_bytes()),
            ["limit-descriptors", count] => limit_descriptors(count.parse().unwrap()),
            ["inject", fault, value] => {
                assert!(inject(fault, value.parse().unwrap()));
                Ok(())
            }
            _ => panic!("unknown command {line}"),
        };
        report(&line, outcome);
    }
    Ok(())
}

fn report(what: &str, outcome: io::Result<()>) {
    let errno = outcome.map_or_else(|error| error.raw_os_error().unwrap(), |()| 0);
    println!("{what}: errno {errno}.");
}

fn accept(listener: &TcpListener, streams: &Streams) {
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                let stream = Arc::new(stream);
                streams.lock().unwrap().push(stream.clone());
                thread::spawn(move || report("echo", echo(&stream)));
            }
            Err(error) => {
                report("accept", Err(error));
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

fn echo(stream: &TcpStream) -> io::Result<()> {
    while echo_once(stream)? {}
    stream.shutdown(std::net::Shutdown::Write)
}

fn limit_descriptors(count: u64) -> io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(count);
    Ok(setrlimit(Resource::Nofile, limit)?)
}

pub(super) fn inject(fault: &str, value: i64) -> bool {
    type Inject = unsafe extern "C" fn(*const c_char, i64) -> bool;
    let fault = CString::new(fault).unwrap();
    // SAFETY: a library with the feature `inject-faults` defines the symbol as such a function,
    // and both names are terminated.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"sidewire_inject".as_ptr());
        let inject = mem::transmute::<*mut c_void, Option<Inject>>(symbol);
        inject.expect("the library can inject")(fault.as_ptr(), value)
    }
}
