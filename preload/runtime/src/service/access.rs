//! Who may look: root, and the user whom the process runs as.

use std::fs;

use libc::uid_t;

use crate::capabilities;

const ROOT: uid_t = 0;
const USUAL_OVERFLOW_USER: uid_t = 65_534;

pub(super) struct Access {
    /// What every user from outside our user namespace is called, unless there can be none.
    stranger: Option<uid_t>,
}

impl Access {
    /// Reads `/proc` now, since a `chroot` may hide it later.
    pub(super) fn new() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let map = read("/proc/self/uid_map");
        let maps_everyone = map.split_whitespace().eq(["0", "0", "4294967295"]);
        let overflow = || read("/proc/sys/kernel/overflowuid").trim().parse();
        Self {
            stranger: (!maps_everyone).then(|| overflow().unwrap_or(USUAL_OVERFLOW_USER)),
        }
    }

    pub(super) fn admits(&self, user: uid_t) -> bool {
        self.admits_to(capabilities::users(), user)
    }

    /// A process that can still become another user is not yet this one's.
    fn admits_to(&self, owners: [uid_t; 3], user: uid_t) -> bool {
        self.stranger != Some(user) && (user == ROOT || owners == [user; 3])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_and_a_sole_owner_are_admitted() {
        let access = Access { stranger: None };
        assert!(access.admits_to([7, 7, 7], ROOT) && access.admits_to([7, 7, 7], 7));
        assert!(!access.admits_to([7, 7, 7], 8));
        assert!(!access.admits_to([ROOT, 7, ROOT], 7) && !access.admits_to([7, 7, ROOT], 7));
    }

    #[test]
    fn a_user_from_outside_the_namespace_is_never_the_owner() {
        let stranger = Some(USUAL_OVERFLOW_USER);
        assert!(!Access { stranger }.admits_to([65_534; 3], 65_534));
    }
}
