//! The kernel's part: it follows the contexts' files, and answers their commands.

mod answers;
mod caller;
mod command;
mod objects;

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use self::caller::Caller;
use self::command::{Command, Verb};
use self::objects::{Accounts, Request};
use crate::bytes::Fields;
use crate::model::Model;
use crate::nic::events::{DEVICE_FATAL, Events};
use crate::nic::memory::Memory;
use crate::nic::pages::Pages;
use crate::nic::{Context, Nic};
use crate::protocol::{Call, LOG};

/// One opening of the device.
struct Opening {
    file: File,
    /// Where its next call will be.
    position: u64,
    /// Its context's, if it has got one.
    number: u32,
    process: u32,
    accounts: Accounts,
}

/// A call that has been read, and whose thread waits.
struct Waiting {
    path: PathBuf,
    call: Call,
    memory: Memory,
    command: Option<Command>,
}

pub(crate) struct Driver {
    model: Model,
    folder: PathBuf,
    changes: OwnedFd,
    openings: HashMap<PathBuf, Opening>,
    waiting: VecDeque<Waiting>,
    handles: u32,
    holds_rules: bool,
    is_removed: bool,
}

impl Driver {
    pub(crate) fn new(model: Model, folder: PathBuf) -> io::Result<Self> {
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(
            &changes,
            &folder,
            WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE,
        )?;
        Ok(Self {
            model,
            folder,
            changes,
            openings: HashMap::new(),
            waiting: VecDeque::new(),
            handles: 0x100,
            holds_rules: false,
            is_removed: false,
        })
    }

    /// Readable when `read_calls` has something to read.
    pub(crate) fn changes(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }

    pub(crate) fn hold_rules(&mut self, holds: bool) {
        self.holds_rules = holds;
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.is_removed
    }

    pub(crate) fn waiting_calls(&self) -> usize {
        self.waiting.len()
    }

    /// Tells every context, and refuses whatever they ask from now on. Says whether this is news.
    pub(crate) fn remove_device(&mut self, nic: &mut Nic) -> bool {
        for number in nic.contexts.keys().copied().collect::<Vec<_>>() {
            let failures = &nic.contexts[&number].failures;
            failures.post_asynchronous(0, DEVICE_FATAL);
            end_context(nic, number);
        }
        !std::mem::replace(&mut self.is_removed, true)
    }

    pub(crate) fn read_calls(&mut self, nic: &mut Nic) {
        let (mut buffer, mut changes) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = inotify::Reader::new(&self.changes, &mut buffer);
        while let Ok(event) = reader.next() {
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            changes.push((self.folder.join(name), event.events()));
        }
        for (path, change) in changes {
            if change.contains(ReadFlags::MODIFY) {
                let _ = self.read_log(path);
            } else if let Some(opening) = self.openings.remove(&path) {
                end_context(nic, opening.number);
            }
        }
    }

    fn read_log(&mut self, path: PathBuf) -> io::Result<()> {
        if !self.openings.contains_key(&path) {
            let opening = Opening {
                file: File::options().read(true).write(true).open(&path)?,
                position: LOG,
                number: self.new_handle(),
                process: 0,
                accounts: Accounts::default(),
            };
            self.openings.insert(path.clone(), opening);
        }
        let (opening, mut bytes) = (self.openings.get_mut(&path).unwrap(), [0; Call::LENGTH]);
        loop {
            opening.file.read_exact_at(&mut bytes, opening.position)?;
            opening.position += Call::LENGTH as u64;
            let call = Call::decode(&bytes);
            // A thread that has been killed meanwhile waits for nothing.
            if let Ok(memory) = Memory::of(call.thread) {
                let command = memory.read(call.command, call.length as usize);
                self.waiting.push_back(Waiting {
                    path: path.clone(),
                    call,
                    memory,
                    command: command.and_then(|it| Command::parse(&it)),
                });
            }
        }
    }

    pub(crate) fn answer_calls(&mut self, nic: &mut Nic) {
        for mut it in std::mem::take(&mut self.waiting) {
            let verb = it.command.as_ref().map(|it| it.verb);
            if self.holds_rules && matches!(verb, Some(Verb::CreateFlow | Verb::DestroyFlow)) {
                self.waiting.push_back(it);
                continue;
            }
            let outcome = match &mut it.command {
                _ if self.is_removed => Err(Errno::IO),
                Some(command) => self.execute(nic, &it.path, it.call, command).map(|()| {
                    let answer = [&command.core_answer[..], &command.driver_answer].concat();
                    it.memory.write(command.answer_address, &answer);
                }),
                None => Err(Errno::OPNOTSUPP),
            };
            if outcome == Err(Errno::BUSY) {
                nic.violations.push(format!("{verb:?} of an object in use"));
            }
            // The word stays negative until its last byte is written.
            let errno = outcome.err().map_or(0, Errno::raw_os_error).to_le_bytes();
            it.memory.write(it.call.result, &errno[..3]);
            it.memory.write(it.call.result + 3, &errno[3..]);
        }
    }

    fn execute(
        &mut self,
        nic: &mut Nic,
        path: &Path,
        call: Call,
        command: &mut Command,
    ) -> Result<(), Errno> {
        let (caller, handle) = (Caller::new(call.thread), self.new_handle());
        let own = self
            .openings
            .values()
            .filter(|it| it.process == caller.process());
        let pinned = own.map(|it| it.accounts.pinned()).sum();
        let opening = self.openings.get_mut(path).ok_or(Errno::BADF)?;
        match command.verb {
            Verb::GetContext => {
                let context = new_context(&opening.file, call).or(Err(Errno::NOMEM))?;
                context.pages.start_clock_update();
                context.pages.finish_clock_update(&nic.clock);
                opening.accounts.keep(Arc::clone(&context.failures));
                nic.contexts.insert(opening.number, context);
                opening.process = caller.process();
                command.core_answer.put32(0, call.pipe as u32);
                command.core_answer.put32(4, 1);
                answers::context(command, self.model);
            }
            Verb::QueryDevice => answers::device(command, self.model),
            Verb::QueryPort => answers::port(command),
            _ => Request {
                call,
                caller: &caller,
                command,
                context: nic.contexts.get_mut(&opening.number).ok_or(Errno::INVAL)?,
                accounts: &mut opening.accounts,
                steering: &mut nic.steering,
                model: self.model,
                handle,
                room: caller.locking_limit().saturating_sub(pinned),
            }
            .execute()?,
        }
        Ok(())
    }

    fn new_handle(&mut self) -> u32 {
        self.handles += 1;
        self.handles
    }
}

fn new_context(file: &File, call: Call) -> io::Result<Context> {
    Ok(Context {
        memory: Memory::of(call.thread)?,
        pages: Pages::of(file)?,
        failures: Arc::new(Events::open(call.thread, call.pipe)?),
        completion_queues: HashMap::new(),
        queue_pairs: Default::default(),
    })
}

fn end_context(nic: &mut Nic, number: u32) {
    let pairs = nic.contexts.remove(&number).map(|it| it.queue_pairs);
    for pair in pairs.unwrap_or_default().into_keys() {
        let rules: Vec<_> = nic.steering.leading_to(pair).collect();
        rules.into_iter().for_each(|it| nic.steering.remove(it));
    }
}
