//! Answering `sidewire stat` and `sidewire dump`, which the service thread does between other duties.
//!
//! Nothing here waits for a client. Each question costs a bounded amount of work, most of it
//! without the home lock, and is followed by a rest, so that a flood of them takes little.

use std::mem;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, pollfd};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::Serialize;
use sidewire_control::view::{
    Address, Capture, Channel, Letter, Page, Question, answer, socket_name_prefix,
};
use sidewire_engine::clock::{self, NEVER};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::access::Access;
use super::{kernel_sockets, survey};
use crate::section::Section;

const REST: Duration = Duration::from_millis(1);
/// Strangers turned away between two rests.
const MOST_REFUSALS: usize = 16;
/// Strangers who do not read their refusals may fill this much of the send buffer.
const ROOM_FOR_REFUSALS: u64 = 128 << 10;
const SEND_BUFFER: i32 = 4 << 20;
/// How long a capture's reader may be silent before we look whether it is still there.
const SILENCE: Duration = Duration::from_millis(500);

pub(super) struct Window {
    channel: Option<Arc<Channel>>,
    access: Access,
    rests_until: Instant,
    /// A question that can be answered only in a section.
    pending: Option<(Address, Task)>,
    dump: Option<Dump>,
    /// The engines have a capture.
    is_capturing: bool,
    /// A capture that the engines may still have. It is large, so it is freed without the lock.
    retired: Option<Arc<Capture>>,
}

enum Task {
    Summary,
    /// The kernel's side of them is known.
    Sockets(Page),
    Orphans(u32),
    Groups(i32, u32),
    /// The capture has started or stopped, which is acknowledged once the engines know.
    Frames,
}

struct Dump {
    capture: Arc<Capture>,
    stopped: bool,
    last_heard: Instant,
    next_look: Instant,
}

impl Window {
    /// Opens in the calling thread's network namespace. If it cannot, it only sleeps.
    pub(super) fn open() -> Self {
        let mut random = [0; 8];
        let _ = getrandom(&mut random, GetRandomFlags::INSECURE);
        let prefix = socket_name_prefix(kernel::process_id());
        let name = format!("{prefix}{:016x}", u64::from_ne_bytes(random));
        let channel = Channel::bind(&Address::named(&name)).inspect(|channel| {
            let _ = channel.set(libc::SO_SNDBUF, SEND_BUFFER);
            let _ = channel.set(libc::SO_SNDBUFFORCE, SEND_BUFFER);
        });
        let closed = |errno: &_| tracing::info!("`sidewire stat` cannot ask this process: {errno}");
        Self {
            channel: channel.inspect_err(closed).ok().map(Arc::new),
            access: Access::new(),
            rests_until: Instant::default(),
            pending: None,
            dump: None,
            is_capturing: false,
            retired: None,
        }
    }

    /// Sleeps on `list`, and meanwhile does what needs no lock. Says whether something woke it,
    /// in which case [`Window::answer`] must follow.
    pub(super) fn sleep(&mut self, list: &mut Vec<pollfd>, until: Instant) -> bool {
        self.retired = None;
        let mut now = clock::now();
        loop {
            let (fd, next_duty) = self.plan(now);
            let end = until.min(next_duty);
            list.push(kernel::poll_entry(fd, libc::POLLIN));
            let timeout = (end != NEVER).then(|| end.saturating_duration_since(now));
            let failed = kernel::poll(list, timeout).is_err();
            now = clock::now();
            if list.pop().is_some_and(|ours| ours.revents != 0) {
                self.listen(now);
            }
            self.look_for_reader(now);
            let for_the_runtime = self.pending.is_some() || self.retired.is_some();
            if failed || for_the_runtime || list.iter().any(|entry| entry.revents != 0) {
                return true;
            } else if now >= until {
                return false;
            }
        }
    }

    /// Does what needs a section. It may let go of the lock meanwhile.
    pub(super) fn answer(&mut self, section: &mut Section) {
        let running = self.dump.as_ref().filter(|dump| !dump.stopped);
        let capture = running.map(|dump| dump.capture.clone());
        if mem::replace(&mut self.is_capturing, capture.is_some()) || capture.is_some() {
            section
                .process()
                .each_shard(|it, _| drop(it.engine.links.set_capture(capture.clone())));
        }
        match self.pending.take() {
            Some((client, Task::Summary)) => {
                let summary = survey::summary(section.process());
                section.polling(|| self.reply_with(&client, &summary));
            }
            Some((client, Task::Sockets(mut page))) => {
                survey::complete(section, &mut page);
                section.polling(|| self.reply_with(&client, &page));
            }
            Some((client, Task::Orphans(from))) => {
                let page = survey::orphans(section.process(), from);
                section.polling(|| self.reply_with(&client, &page));
            }
            Some((client, Task::Groups(fd, from))) => {
                let groups = survey::groups(section.process(), fd, from);
                section.polling(|| self.reply_with(&client, &groups));
            }
            Some((_, Task::Frames)) => section.polling(|| self.send_frames()),
            None => {}
        }
    }

    /// The descriptor to watch, if any, and when to look up at the latest.
    fn plan(&self, now: Instant) -> (i32, Instant) {
        let next_look = self.dump.as_ref().map_or(NEVER, |dump| dump.next_look);
        match &self.channel {
            Some(_) if now < self.rests_until => (-1, next_look.min(self.rests_until)),
            Some(channel) => (channel.0.as_raw_fd(), next_look),
            None => (-1, next_look),
        }
    }

    fn listen(&mut self, now: Instant) {
        self.rests_until = now + REST;
        for _ in 0..MOST_REFUSALS {
            match self.receive() {
                Some((letter, _)) if letter.length == 0 => {}
                Some((letter, question)) if self.access.admits(letter.credentials.uid) => {
                    return self.consider(letter.sender, question, now);
                }
                Some((letter, _)) => self.refuse(&letter.sender),
                None => return,
            }
        }
    }

    fn refuse(&self, stranger: &Address) {
        let has_room = |channel: &Arc<Channel>| channel.unread_by_others() < ROOM_FOR_REFUSALS;
        if self.channel.as_ref().is_some_and(has_room) {
            self.reply(stranger, answer::FORBIDDEN, &[]);
        }
    }

    fn receive(&mut self) -> Option<(Letter, Option<Question>)> {
        let channel = self.channel.as_ref()?;
        let peeked = channel.receive(&mut [], MSG_DONTWAIT | MSG_PEEK);
        if peeked.is_ok_and(|letter| letter.has_descriptors) {
            // Taking the datagram, or closing the socket, would close them, and closing a socket
            // that lingers blocks for as long as its sender likes.
            self.rests_until = NEVER;
            return None;
        }
        let mut bytes = [0; Question::LONGEST + 1];
        let letter = channel.receive(&mut bytes, MSG_DONTWAIT).ok()?;
        let question = Question::decode(&bytes[..letter.length]);
        Some((letter, question))
    }

    fn consider(&mut self, client: Address, question: Option<Question>, now: Instant) {
        let theirs = self
            .dump
            .as_mut()
            .filter(|it| *it.capture.reader() == client);
        let task = match (question, theirs) {
            (Some(Question::Summary), _) => Task::Summary,
            (Some(Question::Sockets(from)), _) => match kernel_sockets::page(from) {
                page if page.sockets.is_empty() => return self.reply_with(&client, &page),
                page => Task::Sockets(page),
            },
            (Some(Question::Orphans(from)), _) => Task::Orphans(from),
            (Some(Question::Groups(fd, from)), _) => Task::Groups(fd, from),
            (Some(Question::StartCapture), _) => return self.start_capture(client, now),
            (Some(Question::StopCapture), Some(dump)) => {
                dump.stopped = true;
                Task::Frames
            }
            (Some(Question::Frames), Some(dump)) => {
                (dump.last_heard, dump.next_look) = (now, now + SILENCE);
                return self.send_frames();
            }
            _ => return self.reply(&client, answer::UNKNOWN, &[]),
        };
        self.pending = Some((client, task));
    }

    fn start_capture(&mut self, client: Address, now: Instant) {
        if (self.dump.as_ref()).is_some_and(|dump| !dump.capture.has_lost_its_reader()) {
            return self.reply(&client, answer::BUSY, &[]);
        }
        self.end_capture();
        self.dump = self.channel.clone().map(|channel| Dump {
            capture: Arc::new(Capture::new(channel, client.clone())),
            stopped: false,
            last_heard: now,
            next_look: now + SILENCE,
        });
        self.pending = Some((client, Task::Frames));
    }

    fn send_frames(&mut self) {
        let Some(dump) = &self.dump else { return };
        match dump.capture.send(dump.stopped) {
            Ok(true) => self.rests_until = Instant::default(),
            Ok(false) if dump.stopped => self.end_capture(),
            Ok(false) | Err(_) => {}
        }
    }

    /// Ever more rarely, since each look leaves a datagram with a reader that is merely stuck.
    fn look_for_reader(&mut self, now: Instant) {
        if let Some(dump) = self.dump.as_mut().filter(|dump| dump.next_look <= now) {
            dump.next_look = now + now.saturating_duration_since(dump.last_heard);
            if dump.capture.has_lost_its_reader() {
                self.end_capture();
            }
        }
    }

    fn end_capture(&mut self) {
        self.retired = self.dump.take().map(|dump| dump.capture);
    }

    fn reply_with(&self, client: &Address, report: &impl Serialize) {
        let json = serde_json::to_vec(report).unwrap_or_default();
        self.reply(client, answer::JSON, &json);
    }

    fn reply(&self, client: &Address, kind: u8, body: &[u8]) {
        if let Some(channel) = &self.channel {
            let _ = channel.post(client, &[&[kind], body]);
        }
    }
}
