//! The BPF programs on an interface's tcx hooks, among which softnic has its own.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::io::Errno;

use super::bpf::{MOST_PROGRAMS, describe, open_program, programs};

/// The name of every program that sidewire loads.
pub const PROGRAM_NAME: [u8; 16] = *b"sidewire\0\0\0\0\0\0\0\0";

const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;

/// The latest programs of this process, and of those that it was forked from.
static OWN: [AtomicU32; 32] = [const { AtomicU32::new(0) }; _];

/// Records that a program is ours. Asking the kernel for its name would take `CAP_SYS_ADMIN`.
pub fn note_own_program(program: BorrowedFd<'_>) {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if let Ok((id, _)) = describe(program) {
        OWN[COUNT.fetch_add(1, Relaxed) % OWN.len()].store(id, Relaxed);
    }
}

/// Who owns a program. The later ones are worse for us, and a hook counts as its worst program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// Or there is none.
    Sidewire,
    /// We may not ask its name, and it may well be another process's softnic.
    Unknown,
    Host,
}

/// One interface's hooks, as they were last seen.
#[derive(Debug)]
pub(super) struct Hooks {
    interface: u32,
    ingress: Vec<(u32, Owner)>,
    has_egress: bool,
}

impl Hooks {
    /// `None` before Linux 6.6, and in a user namespace.
    pub(super) fn read(interface: u32) -> Option<Self> {
        let mut hooks = Self {
            interface,
            ingress: Vec::new(),
            has_egress: false,
        };
        hooks.refresh().ok().map(|()| hooks)
    }

    /// Of the inbound programs and of the outbound ones.
    pub(super) fn owners(&self) -> [Owner; 2] {
        let ingress = self.ingress.iter().map(|&(_, owner)| owner).max();
        let egress = self.has_egress.then_some(Owner::Host);
        [ingress, egress].map(|owner| owner.unwrap_or(Owner::Sidewire))
    }

    /// Looks again, and says whether [`Hooks::owners`] has changed.
    pub(super) fn have_changed(&mut self) -> bool {
        let before = self.owners();
        self.refresh().is_ok() && self.owners() != before
    }

    fn refresh(&mut self) -> Result<(), Errno> {
        let mut room = [0; MOST_PROGRAMS];
        self.has_egress = !programs(self.interface, BPF_TCX_EGRESS, &mut room)?.is_empty();
        let present = programs(self.interface, BPF_TCX_INGRESS, &mut room)?;
        self.ingress.retain(|(id, _)| present.contains(id));
        for &id in present {
            if self.ingress.iter().all(|known| known.0 != id) {
                self.ingress.push((id, owner_of(id)));
            }
        }
        Ok(())
    }
}

fn owner_of(id: u32) -> Owner {
    if OWN.iter().any(|own| own.load(Relaxed) == id) {
        return Owner::Sidewire;
    }
    match open_program(id).and_then(|program| describe(program.as_fd())) {
        // One that has gone meanwhile filters nothing.
        Ok((_, PROGRAM_NAME)) | Err(Errno::NOENT) => Owner::Sidewire,
        Ok(_) => Owner::Host,
        Err(_) => Owner::Unknown,
    }
}
