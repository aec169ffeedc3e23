//! Threads that open, use and close sockets in every way, while signals interrupt them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr, thread};

use sidewire_tests::TIME_LIMIT;

use super::payload::Payload;
use super::script::{Epoll, echo_once};

const CLIENTS: usize = 3;

/// The signal handler sends on this.
static HANDLERS_SOCKET: OnceLock<UdpSocket> = OnceLock::new();
static SIGNALS: AtomicUsize = AtomicUsize::new(0);

/// Serves `own` and calls `peer` until a line comes on standard input.
pub(super) fn run(own: SocketAddr, peer: SocketAddr, pause: Duration) -> io::Result<()> {
    let listener = TcpListener::bind(own)?;
    thread::spawn(move || serve(&listener));
    call(peer, 0);
    let socket = HANDLERS_SOCKET.get_or_init(|| UdpSocket::bind((own.ip(), 0)).unwrap());
    socket.connect(peer)?;
    println!("ready");
    io::stdin().read_line(&mut String::new())?;
    let clients = Clients::default();
    thread::scope(|scope| {
        scope.spawn(|| clients.run(peer, pause, true));
        io::stdin().read_line(&mut String::new()).unwrap();
        clients.stop();
    });
    println!("{} sockets, {SIGNALS:?} signals", clients.calls());
    Ok(())
}

/// Echoes on a new thread for each connection, until the listener is shut down.
pub(crate) fn serve(listener: &TcpListener) {
    while let Ok((stream, _)) = listener.accept() {
        thread::spawn(move || while echo_once(&stream).unwrap_or(false) {});
    }
}

#[derive(Default)]
pub(crate) struct Clients {
    calls: AtomicUsize,
    is_stopped: AtomicBool,
}

impl Clients {
    /// Returns once stopped. The subject's clients also take signals and use UDP.
    pub(crate) fn run(&self, peer: SocketAddr, pause: Duration, is_subject: bool) {
        let client = || {
            let _alarm = is_subject.then(|| Alarm::new(pause / 4 + Duration::from_millis(1)));
            while !self.is_stopped.load(Relaxed) {
                match self.calls.fetch_add(1, Relaxed) {
                    number if is_subject && number % 11 == 0 => call_by_datagram(peer, number),
                    number => call(peer, number),
                }
                thread::sleep(pause);
            }
        };
        thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client))));
    }

    pub(crate) fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }
}

/// One connection. Its number decides its length, how it waits and how it ends.
fn call(peer: SocketAddr, number: usize) {
    let mut stream = TcpStream::connect(peer).unwrap();
    if number % 7 == 1 {
        stream = stream.try_clone().unwrap();
    }
    let length = [1, 64, 64, 1500, 40_000][number % 5];
    let (message, mut echo) = (Payload::bytes(number, length), vec![0; length]);
    stream.write_all(&message).unwrap();
    if number % 3 == 1 {
        let set = Epoll::new();
        set.add(&stream, number);
        assert_eq!(set.wait().collect::<Vec<_>>(), [number]);
    }
    stream.read_exact(&mut echo).unwrap();
    assert!(echo == message, "wrong bytes on connection {number}");
    match number % 4 {
        // Closing with unread bytes resets it.
        1 => stream.write_all(&message).unwrap(),
        2 => {
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(stream.read_to_end(&mut echo).unwrap(), 0);
        }
        _ => {}
    }
}

fn call_by_datagram(peer: SocketAddr, number: usize) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let (message, mut echo) = (Payload::bytes(number, 100), [0; 100]);
    socket.send_to(&message, peer).unwrap();
    while let Err(error) = socket.recv(&mut echo) {
        assert_eq!(error.kind(), ErrorKind::Interrupted);
    }
    assert_eq!(echo[..], message);
}

/// Interrupts the thread that made it, again and again, without `SA_RESTART`.
struct Alarm(libc::timer_t);

impl Alarm {
    fn new(interval: Duration) -> Self {
        let interval = libc::timespec {
            tv_sec: interval.as_secs() as _,
            tv_nsec: interval.subsec_nanos().into(),
        };
        let times = libc::itimerspec {
            it_interval: interval,
            it_value: interval,
        };
        let mut timer = ptr::null_mut();
        // SAFETY: all zeros is a valid action and event, and each outlives its call.
        unsafe {
            let (mut action, mut event): (libc::sigaction, libc::sigevent) = mem::zeroed();
            action.sa_sigaction = on_alarm as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGALRM, &action, ptr::null_mut()), 0);
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
            event.sigev_notify_thread_id = libc::gettid();
            assert_eq!(
                libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer),
                0
            );
            assert_eq!(libc::timer_settime(timer, 0, &times, ptr::null_mut()), 0);
        }
        Self(timer)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is this value's.
        unsafe { libc::timer_delete(self.0) };
    }
}

extern "C" fn on_alarm(_: libc::c_int) {
    let is_due = SIGNALS.fetch_add(1, Relaxed).is_multiple_of(16);
    if let Some(socket) = HANDLERS_SOCKET.get().filter(|_| is_due) {
        // SAFETY: an empty datagram needs no buffer, and every thread has an `errno`.
        unsafe {
            let errno = *libc::__errno_location();
            libc::send(socket.as_raw_fd(), ptr::null(), 0, 0);
            *libc::__errno_location() = errno;
        }
    }
}
