//! The command's side of the view.

use std::time::Duration;

use libc::MSG_DONTWAIT;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::de::DeserializeOwned;

use super::capture::Frame;
use super::channel::{Address, Channel};
use super::protocol::{LONGEST_ANSWER, Question, answer};
use super::report::{Device, Group, Page, Socket, Summary};

const TIMEOUT: Duration = Duration::from_secs(20);
const STEP: Duration = Duration::from_millis(100);
/// Of one socket, so that a process cannot answer for ever.
const MOST_GROUPS: usize = 1 << 16;

/// Each message follows the words "process N".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    #[error("shows itself only to its owner and root; use sudo")]
    Forbidden,
    #[error("has ended")]
    Gone,
    #[error("has not answered for {} s; it may be stopped or frozen", TIMEOUT.as_secs())]
    Silent,
    #[error("is being captured by another `sidewire dump`; end that one first")]
    Busy,
    #[error("gave an answer that makes no sense; use the `sidewire` that started it")]
    Garbled,
    #[error("cannot be asked: {0}")]
    System(Errno),
}

impl From<Errno> for ClientError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::CONNREFUSED => Self::Gone,
            Errno::AGAIN => Self::Silent,
            errno => Self::System(errno),
        }
    }
}

/// Asks one process.
pub struct Client {
    channel: Channel,
    server: Address,
    pid: i32,
    user: u32,
    buffer: Vec<u8>,
}

impl Client {
    /// Finds which of the sockets `names`, in the calling thread's network namespace, is that of
    /// process `pid`, and asks it for its summary. The questions go in the name of `user`.
    pub fn connect(pid: i32, names: &[String], user: u32) -> Result<(Self, Summary), ClientError> {
        let mut outcome = Err(ClientError::Gone);
        for name in names {
            let mut client = Self::new(pid, Address::named(name), user)?;
            outcome = client.summary().map(|it| (client, it));
            if matches!(outcome, Ok(_) | Err(ClientError::Forbidden)) {
                break;
            }
        }
        outcome
    }

    fn new(pid: i32, server: Address, user: u32) -> Result<Self, Errno> {
        let channel = Channel::bind(&Address::any())?;
        set_socket_timeout(&channel.0, Timeout::Send, Some(TIMEOUT))?;
        set_socket_timeout(&channel.0, Timeout::Recv, Some(STEP))?;
        Ok(Self {
            channel,
            server,
            pid,
            user,
            buffer: vec![0; LONGEST_ANSWER],
        })
    }

    fn summary(&mut self) -> Result<Summary, ClientError> {
        let mut summary: Summary = self.report(Question::Summary)?;
        summary.devices.iter_mut().for_each(Device::read_overruns);
        Ok(summary)
    }

    /// The sockets whose descriptors are below `limit`, then the connections that have none.
    pub fn sockets(&mut self, limit: u32) -> Result<Vec<Socket>, ClientError> {
        let mut sockets = self.pages(Question::Sockets, limit)?;
        sockets.extend(self.pages(Question::Orphans, u32::MAX)?);
        Ok(sockets)
    }

    /// Every frame from the moment that this returns is captured, or counted as dropped.
    pub fn capture(self) -> Result<Recording, ClientError> {
        let mut recording = Recording {
            client: self,
            stream: Vec::new(),
            dropped: 0,
            is_complete: false,
        };
        recording.fetch(Question::StartCapture)?;
        Ok(recording)
    }

    fn pages(&mut self, ask: fn(u32) -> Question, end: u32) -> Result<Vec<Socket>, ClientError> {
        let (mut sockets, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next.filter(|&from| from < end) {
            let mut page: Page = self.report(ask(from))?;
            for socket in &mut page.sockets {
                if let Some(fd) = socket.fd.filter(|fd| page.unfinished.contains(fd)) {
                    self.complete_groups(fd, &mut socket.groups)?;
                }
            }
            sockets.extend(page.sockets);
            next = page.next.filter(|&next| next > from);
        }
        Ok(sockets)
    }

    fn complete_groups(&mut self, fd: i32, groups: &mut Vec<Group>) -> Result<(), ClientError> {
        while groups.len() < MOST_GROUPS {
            let more: Vec<Group> = self.report(Question::Groups(fd, groups.len() as u32))?;
            if more.is_empty() {
                break;
            }
            groups.extend(more);
        }
        Ok(())
    }

    fn report<T: DeserializeOwned>(&mut self, question: Question) -> Result<T, ClientError> {
        match self.ask(question)? {
            [answer::JSON, json @ ..] => serde_json::from_slice(json).ok(),
            _ => None,
        }
        .ok_or(ClientError::Garbled)
    }

    fn ask(&mut self, question: Question) -> Result<&[u8], ClientError> {
        let length = match self.send(&question.encode()) {
            Ok(()) => self.await_answer(),
            // What it sent as it went is still to be read.
            Err(error) => self.receive(MSG_DONTWAIT)?.ok_or(error),
        }?;
        match &self.buffer[..length] {
            [answer::FORBIDDEN] => Err(ClientError::Forbidden),
            [answer::BUSY] => Err(ClientError::Busy),
            answer => Ok(answer),
        }
    }

    fn send(&self, bytes: &[u8]) -> Result<(), ClientError> {
        loop {
            match self.channel.send_as(self.user, &self.server, bytes) {
                Err(Errno::INTR) => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    fn await_answer(&mut self) -> Result<usize, ClientError> {
        for _ in 0..TIMEOUT.as_millis() / STEP.as_millis() {
            if let Some(length) = self.receive(0)? {
                return Ok(length);
            }
            // A process that dies with our question unread tells nobody.
            if self.channel.finds_nobody_at(&self.server) {
                return self.receive(MSG_DONTWAIT)?.ok_or(ClientError::Gone);
            }
        }
        Err(ClientError::Silent)
    }

    /// The length of the next answer. Anybody can send to us, and anybody can take a name that
    /// looks like the process's, but the kernel says who did.
    fn receive(&mut self, flags: i32) -> Result<Option<usize>, ClientError> {
        loop {
            match self.channel.receive(&mut self.buffer, flags) {
                Ok(letter) if letter.sender != self.server || letter.length == 0 => {}
                Ok(letter) if letter.credentials.pid == self.pid => return Ok(Some(letter.length)),
                Ok(_) => return Err(ClientError::Gone),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

/// A capture under way.
pub struct Recording {
    client: Client,
    /// What has come and has not been given out. It may end inside a frame.
    stream: Vec<u8>,
    dropped: u64,
    is_complete: bool,
}

impl Recording {
    /// Fetches some of the frames that wait in the process.
    pub fn fetch_more(&mut self) -> Result<(), ClientError> {
        self.fetch(Question::Frames)
    }

    /// Ends the capture. Frames may still wait until [`Self::is_complete`].
    pub fn stop(&mut self) -> Result<(), ClientError> {
        self.fetch(Question::StopCapture)
    }

    /// Gives out the frames that have been fetched, oldest first.
    pub fn drain<E>(&mut self, mut take: impl FnMut(Frame<'_>) -> Result<(), E>) -> Result<(), E> {
        let mut rest = &self.stream[..];
        while let Some(frame) = Frame::take(&mut rest) {
            take(frame)?;
        }
        self.stream.drain(..self.stream.len() - rest.len());
        Ok(())
    }

    /// How many captures the process has dropped because we were too far behind.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Whether the capture has ended, and its last frame has been fetched.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    fn fetch(&mut self, question: Question) -> Result<(), ClientError> {
        let (kind, body) = match self.client.ask(question)? {
            [kind @ (answer::FRAMES | answer::LAST_FRAMES), body @ ..] => (*kind, body),
            _ => return Err(ClientError::Garbled),
        };
        let (dropped, pieces) = body.split_first_chunk().ok_or(ClientError::Garbled)?;
        self.stream.extend_from_slice(pieces);
        self.dropped = u64::from_le_bytes(*dropped);
        self.is_complete = kind == answer::LAST_FRAMES;
        Ok(())
    }
}
