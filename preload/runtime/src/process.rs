//! Forks, `exec` and the exit. Nothing of ours outlives the process, so what it has written must
//! be delivered, or be the kernel's to deliver, before it goes.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;
use std::{mem, ptr};

use libc::{c_int, c_void};
use sidewire_stack::{Config, Stack, Token};
use sidewire_sys::kernel;

use crate::hand_over::{Impossible, heir, spawning};
use crate::network::{Lease, Network};
use crate::runtime::Runtime;
use crate::section::{self, Section};
use crate::socket::Role;
use crate::table::{Key, SocketKey};
use crate::thread::checkers;
use crate::{inline, log, start, strict};

/// A peer that takes nothing for this long is left to the kernel.
const STALL: Duration = Duration::from_millis(30);
/// So is one that is still taking data after this long.
const LONGEST_DELAY: Duration = Duration::from_millis(200);
/// Where the kernel cannot take over: how long we wait for a peer that takes nothing more.
const PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE_FOR_FINS: Duration = Duration::from_secs(1);

const LONGEST_EXEC: Duration = Duration::from_secs(2);

/// The process that the runtime belongs to.
static OWNER: AtomicI32 = AtomicI32::new(0);
/// The thread that holds the lock across a `fork`.
static FORKING: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    fn fcloseall() -> c_int;
    fn __cxa_atexit(
        run: extern "C" fn(*mut c_void, c_int),
        argument: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

pub(crate) fn follow() {
    OWNER.store(kernel::process_id(), Relaxed);
    // SAFETY: the handlers are plain functions of a library that is never unloaded. Registered
    // this early and for no library, `at_exit` runs after the program's handlers and destructors.
    unsafe {
        // The heap's lock must be taken after `before_fork`, which allocates.
        dlmalloc::enable_alloc_after_fork();
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        __cxa_atexit(at_exit, ptr::null_mut(), ptr::null_mut());
    }
}

/// False in the child of a `vfork`, which shares our memory and not our descriptors.
pub(crate) fn is_owner() -> bool {
    OWNER.load(Relaxed) == kernel::process_id()
}

fn this_thread() -> u64 {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() }
}

/// Wraps a way of forking that runs no fork handlers. `is_child` tells from its result.
pub fn fork_unannounced<T>(real: impl FnOnce() -> T, is_child: impl FnOnce(&T) -> bool) -> T {
    before_fork();
    let result = real();
    if is_child(&result) {
        in_child()
    } else {
        in_parent()
    }
    result
}

/// Nobody knows what the child will use, so everything is handed back. A connection that cannot be
/// stays with the parent, and the child says so if it tries to use it.
extern "C" fn before_fork() {
    let Some(mut section) = Section::enter() else {
        return;
    };
    spawning::note_birth();
    section.with_room(|section| {
        let keys = section.open_sockets();
        if !keys.is_empty() {
            section.stranded_by = section.hand_back(&keys).err();
        }
    });
    inline::hold_scans();
    FORKING.store(this_thread(), Relaxed);
    mem::forget(section);
}

fn after_fork(is_child: bool) -> Option<Section> {
    FORKING
        .compare_exchange(this_thread(), 0, Relaxed, Relaxed)
        .ok()?;
    inline::resume_scans(is_child);
    // SAFETY: `before_fork` forgot a section on this thread.
    Some(unsafe { Section::resume() })
}

extern "C" fn in_parent() {
    let _section = after_fork(false);
    spawning::note_birth();
}

/// For a child that [`fork_unannounced`] does not return to.
pub extern "C" fn in_child() {
    if let Some(mut section) = after_fork(true) {
        OWNER.store(kernel::process_id(), Relaxed);
        section.forget_other_threads();
        sidewire_sys::private::close_all_in_child();
        section.with_room(|section| section.start_afresh());
        strict::forget_parent();
        inline::strangers::note_inherited();
    }
}

/// The C library also passes the status.
extern "C" fn at_exit(_: *mut c_void, status: c_int) {
    if strict::exit_status(status) != status {
        // SAFETY: it is what `exit` would do next. Unlike `fflush`, it waits for no stream's lock.
        unsafe { fcloseall() };
    }
    exiting(status);
}

/// [`before_exit`], which ends the process itself if `--strict` has another status for it.
pub fn exiting(status: c_int) {
    before_exit();
    if strict::exit_status(status) != status && is_owner() {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { sidewire_sys::syscall!(SYS_exit_group, strict::exit_status(status)) };
    }
}

/// Closes every connection. The lock is then kept, so that other threads stop at their next call
/// rather than see their sockets fail.
pub fn before_exit() {
    if let Some(mut section) = is_owner().then(Section::enter).flatten()
        && section.network.has_links()
    {
        section.with_room(wind_up);
        checkers::note_lock(false);
        mem::forget(section);
    }
}

fn wind_up(section: &mut Section) {
    let frozen = section.close_everything();
    match start::settings().linger() {
        Some(limit) => section.await_closes(limit),
        None => section.flush(STALL, LONGEST_DELAY),
    }
    section.keep_shelters(frozen);
    let listeners = section.hand_back_orphans();
    if section.stack.is_flushed() {
        section.refuse_clients();
    } else {
        for listener in listeners {
            section.give_up_port(listener);
        }
    }
    if let Some(capture) = section.network.capture.take() {
        capture.finish();
    }
    // Its ring ends with this process, which the heir outlives.
    mem::forget(mem::take(&mut section.network.doorbell));
    // SAFETY: the lock is kept, and the caller exits.
    if section.stack.is_flushed() || !unsafe { section.leave_the_rest_to_an_heir() } {
        section.deliver_the_rest();
    }
}

/// Wraps an `exec`, or another call that ends the program unseen unless it fails.
pub fn exec<T>(real: impl FnOnce() -> T) -> T {
    before_exec();
    let result = real();
    if is_owner() {
        spawning::finish();
    }
    result
}

/// For `execl` and its relatives, whose failure we do not see.
pub fn before_exec_by_list() {
    before_exec();
    if let Some(mut section) = is_owner().then(Section::enter).flatten() {
        section.sharing.spawning = section.sharing.spawning.saturating_sub(1);
        section.sharing.postpone_review(LONGEST_EXEC);
    }
}

/// Nothing is adopted again until the call is known to have failed.
fn before_exec() {
    section::visit(prepare_for_exec);
}

fn prepare_for_exec(section: &mut Section) {
    if !is_owner() {
        return section.exec_in_vfork_child();
    }
    section.sharing.spawning += 1;
    section.warn_of_stranded();
    if section.network.has_links() {
        let mut keys = section.hand_back_orphans();
        keys.extend(section.open_sockets());
        if let Err(errno) = section.hand_back(&keys) {
            let why = Impossible(errno);
            log::say(format_args!(
                "accelerated connections end with this program: {why}"
            ));
        }
        section.deliver_the_rest();
        for key in section.open_sockets() {
            section.return_leftovers(key);
        }
    }
    if section.descriptors().into_iter().any(kernel::survives_exec) {
        section.sharing.note_change();
    }
}

impl Runtime {
    /// The process is about to lose its capabilities, and its new flows are the kernel's. It can no
    /// longer read the firewall, so only if it skips that does it keep its connections and UDP sockets.
    pub(crate) fn before_dropping_privileges(&mut self) {
        self.sharing.privileges_dropped = true;
        let mut keys = self.hand_back_orphans();
        keys.extend(self.open_sockets().into_iter().filter(|&key| {
            let socket = &self.sockets[key];
            matches!(socket.role, Role::Listener(_))
                || socket.is_ours() && start::settings().obeys_firewall()
        }));
        let _ = self.hand_back(&keys);
        self.network.retire_free_ports();
        if self.stack.is_flushed() && !self.sockets.iter().any(|(_, socket)| socket.is_ours()) {
            self.recall_sleepers();
            self.endpoints.clear();
            self.stack = Stack::new(Config::default(), self.now);
            self.network = Network::default();
        }
    }

    /// The new program would see only that they are not connected.
    fn warn_of_stranded(&mut self) {
        for fd in self
            .descriptors()
            .into_iter()
            .filter(|&fd| kernel::survives_exec(fd))
        {
            let _ = self.socket_at(fd);
        }
    }

    pub(crate) fn open_sockets(&self) -> Vec<SocketKey> {
        let open = self
            .sockets
            .iter()
            .filter(|(_, socket)| socket.file.fd() >= 0);
        open.map(|(key, _)| key).collect()
    }

    /// The devices are the parent's. Their memory is left untouched.
    fn start_afresh(&mut self) {
        mem::forget(mem::take(&mut self.network));
        mem::forget(mem::take(&mut self.endpoints));
        mem::forget(mem::replace(
            &mut self.stack,
            Stack::new(Config::default(), self.now),
        ));
        self.sleepers.forget_all();
        self.service.forget();
        self.rings.forget_parents();
        self.reasons.publish_anew();
        self.sharing.forget_other_threads();
        let any_stranded = self.sockets.iter().any(|(_, socket)| socket.is_ours());
        if any_stranded {
            self.sharing.note_change();
        }
        self.senders = Default::default();
        self.frozen = Default::default();
        self.mixed = Default::default();
        let mut keys = Vec::new();
        for (key, socket) in &mut self.sockets {
            socket.lent = 0;
            socket.unaccepted.clear();
            socket.file.forget_other_threads(any_stranded);
            if any_stranded {
                socket.role = if socket.is_ours() {
                    Role::Stranded
                } else {
                    Role::Kernel
                };
            }
            keys.push(Key::Socket(key));
        }
        for (key, set) in &mut self.sets {
            set.forget_other_threads(any_stranded);
            keys.push(Key::Set(key));
        }
        keys.into_iter().for_each(|key| self.end_if_unused(key));
    }

    /// Gives the frozen kernel sockets, which stay open, by their connections.
    fn close_everything(&mut self) -> HashMap<Token, RawFd> {
        self.drive();
        let mut frozen = HashMap::new();
        for key in self.socket_keys() {
            match &self.sockets[key].role {
                &Role::Connection(connection) => {
                    if connection.frozen {
                        frozen.insert(connection.token, self.sockets[key].file.fd());
                    }
                    self.drop_memberships(Key::Socket(key));
                    self.end_socket(key);
                }
                // Its flow rule stays, for the connections that it accepted.
                Role::Listener(listener) => self.stack.close_listener(self.now, listener.id),
                _ => {}
            }
        }
        frozen
    }

    /// A listener's flow rule and its kernel socket's filter would swallow SYNs while the devices
    /// close, and cost each client a second.
    fn refuse_clients(&mut self) {
        for key in self.open_sockets() {
            if matches!(self.sockets[key].role, Role::Listener(_)) {
                let _ = kernel::shut_down(self.sockets[key].file.fd());
                self.give_up_port(key);
            }
        }
        self.drive();
    }

    /// For a listener that [`Runtime::close_everything`] has closed.
    fn give_up_port(&mut self, key: SocketKey) {
        if let Role::Listener(listener) = &self.sockets[key].role {
            let lease = mem::replace(
                &mut self.endpoints[listener.token.0 as usize].lease,
                Lease::None,
            );
            self.surrender(lease);
        }
    }

    /// Runs the stack until peers have acknowledged everything, or have stalled, or time is up.
    fn flush(&mut self, stall: Duration, limit: Duration) {
        let end = self.now + limit;
        while !self.stack.is_flushed() && self.now < end {
            let left = self.stack.unflushed();
            if !self.idle_until((self.now + stall).min(end), |runtime| {
                runtime.stack.unflushed() != left
            }) {
                return;
            }
        }
    }

    /// Runs the stack until peers have closed their ends too, or time is up.
    fn await_closes(&mut self, limit: Duration) {
        self.idle_until(self.now + limit, |runtime| {
            runtime.stack.is_flushed() && runtime.stack.orphans().is_empty()
        });
    }

    /// Written bytes that peers have yet to acknowledge.
    fn undelivered(&self) -> usize {
        let orphans = self.stack.orphans().into_iter();
        let fins = orphans.filter(|&(id, _)| self.stack.unacknowledged(id) > 0);
        self.stack.unflushed().saturating_sub(fins.count())
    }

    /// The heir gets no UDP socket, whose port the program's successor may want.
    ///
    /// # Safety
    /// As for [`heir::appoint`].
    unsafe fn leave_the_rest_to_an_heir(&mut self) -> bool {
        let mut keys = self.open_sockets();
        keys.retain(|&key| matches!(self.sockets[key].role, Role::Datagram(_)));
        let _ = self.hand_back(&keys);
        // SAFETY: the caller's contract.
        unsafe { heir::appoint(self, Self::deliver_the_rest) }
    }

    /// Waits for the peers of the connections that the kernel could not take.
    fn deliver_the_rest(&mut self) {
        self.drive();
        let patience = if self.undelivered() == 0 {
            PATIENCE_FOR_FINS
        } else {
            PATIENCE
        };
        self.flush(patience, Duration::MAX);
        for (id, token) in self.stack.orphans() {
            if self.stack.unacknowledged(id) == 0 {
                self.write_off(token);
            }
        }
        if let left @ 1.. = self.undelivered() {
            log::say(format_args!(
                "gave up on {left} written bytes, which peers did not take"
            ));
        }
    }
}
