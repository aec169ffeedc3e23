//! One end of a connection, as the test steers it. Every byte that it reads is checked.

use std::cell::Cell;
use std::rc::Rc;

use serde_json::Value;
use sidewire_tests::{assert_reason, socket, wait_until};

use crate::process::{Pending, Subject};
use crate::subject::DONE;

/// More than any test sends.
pub(crate) const ENDLESS: u64 = 1 << 40;

pub(crate) struct End {
    pub(crate) subject: Rc<Subject>,
    pub(crate) fd: i32,
    /// Where on the tape each direction is.
    pub(crate) sent: Cell<u64>,
    pub(crate) received: Cell<u64>,
}

/// Reads or writes that an end has been ordered to make.
pub(crate) struct Transfer<'a> {
    pub(crate) pending: Pending<'a>,
    end: &'a End,
    /// The sent and received positions at its start.
    start: [u64; 2],
}

impl End {
    /// The two directions start at these places on the tape.
    pub(crate) fn new(subject: &Rc<Subject>, fd: i32, [sent, received]: [u64; 2]) -> Self {
        Self {
            subject: Rc::clone(subject),
            fd,
            sent: sent.into(),
            received: received.into(),
        }
    }

    /// `action` is one of the subject's verbs for a stream, and perhaps a way to perform it.
    pub(crate) fn begin(&self, action: &str, count: u64) -> Transfer<'_> {
        self.transfer("stream", action, count)
    }

    /// The same on a new thread.
    pub(crate) fn begin_aside(&self, action: &str, count: u64) -> Transfer<'_> {
        self.transfer("aside stream", action, count)
    }

    fn transfer(&self, order: &str, action: &str, count: u64) -> Transfer<'_> {
        let start @ [sent, received] = [self.sent.get(), self.received.get()];
        let order = format!("{order} {} {sent} {received} {count} {action}", self.fd);
        Transfer {
            pending: self.subject.begin(order),
            end: self,
            start,
        }
    }

    #[track_caller]
    pub(crate) fn write(&self, count: u64) {
        self.begin("write", count).succeed();
    }

    #[track_caller]
    pub(crate) fn read(&self, count: u64) {
        self.begin("read", count).succeed();
    }

    /// Writes until it would have to wait, and gives the number of bytes.
    #[track_caller]
    pub(crate) fn fill(&self) -> u64 {
        const FAR_MORE_THAN_LINUX_TAKES: u64 = 64 << 20;
        let (count, ending) = self.begin("fill", FAR_MORE_THAN_LINUX_TAKES).finish();
        assert_eq!(ending, "EAGAIN", "after {count} bytes");
        count
    }

    /// Reads until that fails, and gives the number of bytes and `EOF` or the error.
    #[track_caller]
    pub(crate) fn drain(&self) -> (u64, String) {
        self.begin("read", ENDLESS).finish()
    }

    /// For the subject's verbs that take only a descriptor.
    #[track_caller]
    pub(crate) fn ask(&self, verb: &str) -> String {
        self.subject.ask(format_args!("{verb} {}", self.fd))
    }

    /// Waits for one of `events`, or for an error or a hang-up.
    #[track_caller]
    pub(crate) fn poll(&self, events: i16) -> String {
        self.subject.ask(format_args!("poll {} {events}", self.fd))
    }

    #[track_caller]
    pub(crate) fn await_unread(&self, count: u64) {
        let what = format!("{count} bytes are unread");
        wait_until(&what, || self.ask("unread") == count.to_string());
    }

    #[track_caller]
    pub(crate) fn close(&self) {
        assert_eq!(self.ask("close"), "0");
    }

    /// Its entry in `sidewire stat`.
    pub(crate) fn stat(&self) -> Value {
        socket(&self.subject.stat(), self.fd).clone()
    }

    #[track_caller]
    pub(crate) fn assert_reason(&self, words: &str) {
        assert_reason(&self.subject.stat(), self.fd, words);
    }
}

impl Transfer<'_> {
    /// The number of bytes that it moved, and how it ended.
    #[track_caller]
    pub(crate) fn finish(self) -> (u64, String) {
        let answer = self.pending.answer();
        let (mut words, mut moved) = (answer.splitn(3, ' '), 0);
        let positions = [&self.end.sent, &self.end.received];
        for (position, start) in positions.into_iter().zip(self.start) {
            let count = words.next().unwrap().parse::<u64>().unwrap() - start;
            position.set(position.get() + count);
            moved += count;
        }
        (moved, words.next().unwrap().into())
    }

    #[track_caller]
    pub(crate) fn succeed(self) {
        let (moved, ending) = self.finish();
        assert_eq!(ending, DONE, "after {moved} bytes");
    }
}

/// Two ends of one connection.
pub(crate) struct Pair {
    pub(crate) client: End,
    pub(crate) server: End,
}

impl Pair {
    pub(crate) fn ends(&self) -> [&End; 2] {
        [&self.client, &self.server]
    }

    /// Round trips of small messages.
    #[track_caller]
    pub(crate) fn rally(&self, rounds: u64) {
        let replying = match Rc::ptr_eq(&self.client.subject, &self.server.subject) {
            true => self.server.begin_aside("reply", rounds),
            false => self.server.begin("reply", rounds),
        };
        let asking = self.client.begin("ask", rounds);
        wait_until("either end has finished", || {
            asking.pending.is_answered() || replying.pending.is_answered()
        });
        // If one end has failed the other waits for ever, so the first answer is looked at first.
        let (first, second) = match asking.pending.is_answered() {
            true => (asking, replying),
            false => (replying, asking),
        };
        first.succeed();
        second.succeed();
    }

    /// Each end closes its direction, and the other gets no further byte.
    #[track_caller]
    pub(crate) fn hang_up(&self) {
        assert_eq!(self.client.ask("shutdown"), "0");
        assert_eq!(self.server.drain(), (0, "EOF".into()));
        self.server.close();
        assert_eq!(self.client.drain(), (0, "EOF".into()));
        self.client.close();
    }
}
