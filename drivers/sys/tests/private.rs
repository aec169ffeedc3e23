//! Descriptors kept out of the program's way. The tests share the process's
//! descriptor table, so they take turns.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, FdFlags, fcntl_getfd, read, write};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidewire_sys::{PinnedFd, PrivateFd, private};

/// One test's use of the table, under a limit of its choice.
struct Turn {
    limit: Rlimit,
    _lock: MutexGuard<'static, ()>,
}

impl Turn {
    fn with_limit(current: u64) -> Self {
        static TABLE: Mutex<()> = Mutex::new(());
        let _lock = TABLE.lock().unwrap_or_else(PoisonError::into_inner);
        let (limit, current) = (getrlimit(Resource::Nofile), Some(current));
        setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
        Self { limit, _lock }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        setrlimit(Resource::Nofile, self.limit).unwrap();
    }
}

fn counter() -> OwnedFd {
    eventfd(0, EventfdFlags::NONBLOCK).unwrap()
}

fn is_open(fd: RawFd) -> bool {
    std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok()
}

#[test]
fn the_program_still_gets_the_lowest_number() {
    for (limit, floor) in [(8192, 4096), (1024, 960), (256, 192), (48, 36)] {
        let _turn = Turn::with_limit(limit);
        let low = counter();
        let lowest = low.as_raw_fd();
        let ours = PrivateFd::new(low).unwrap();
        assert_eq!(ours.as_raw_fd(), floor);
        assert_eq!(fcntl_getfd(&ours), Ok(FdFlags::CLOEXEC));
        assert_eq!(counter().as_raw_fd(), lowest);
        assert!(private::contains(floor) && !private::contains(lowest));
        drop(ours);
        assert!(!private::contains(floor) && !is_open(floor));
    }
}

#[test]
fn every_number_under_the_limit_can_be_used() {
    let _turn = Turn::with_limit(200);
    let free = (0..200).filter(|&fd| !is_open(fd)).count();
    let open = || PrivateFd::new(eventfd(0, EventfdFlags::empty()).ok()?).ok();
    let ours: Vec<_> = std::iter::from_fn(open).collect();
    assert_eq!(ours.len(), free);
    assert!(
        ours.iter()
            .all(|fd| fcntl_getfd(fd) == Ok(FdFlags::CLOEXEC))
    );
    let stuck = ours[0].as_raw_fd();
    assert_eq!(private::relocate(stuck), Err(Errno::MFILE));
    assert!(private::contains(stuck) && is_open(stuck));
}

#[test]
fn a_relocated_descriptor_is_the_same_file_under_another_number() {
    let _turn = Turn::with_limit(1024);
    let ours = PrivateFd::new(counter()).unwrap();
    write(&ours, &7u64.to_ne_bytes()).unwrap();
    let old = ours.as_raw_fd();
    private::relocate(old).unwrap();
    assert!(!private::contains(old) && !is_open(old));
    assert!(private::contains(ours.as_raw_fd()));
    assert_eq!(fcntl_getfd(&ours), Ok(FdFlags::CLOEXEC));
    let mut count = [0; 8];
    read(&ours, &mut count).unwrap();
    assert_eq!(u64::from_ne_bytes(count), 7);
}

#[test]
fn pinned_descriptors_and_the_programs_do_not_move() {
    let _turn = Turn::with_limit(1024);
    let file = File::open("/dev/null").unwrap();
    let fd = file.as_raw_fd();
    let pinned = PinnedFd::new(fd);
    assert_eq!(private::relocate(fd), Err(Errno::BUSY));
    drop(pinned);
    assert_eq!(private::relocate(fd), Ok(()));
    assert!(is_open(fd));
}

#[test]
fn ours_are_found_in_order_and_wild_numbers_are_not_ours() {
    let _turn = Turn::with_limit(1024);
    let _pinned = [63, 64, 700].map(PinnedFd::new);
    let found = [RawFd::MIN, 63, 64, 65, 701, RawFd::MAX].map(private::first_at_or_after);
    assert_eq!(found, [Some(63), Some(63), Some(64), Some(700), None, None]);
    assert!(
        ![-1, RawFd::MIN, RawFd::MAX]
            .into_iter()
            .any(private::contains)
    );
}

#[test]
fn an_orphaned_owner_never_closes_the_numbers_next_user() {
    let _turn = Turn::with_limit(1024);
    let orphan = PrivateFd::new(counter()).unwrap();
    let number = orphan.as_raw_fd();
    private::close_all_in_child(&[]);
    assert!(!is_open(number));
    assert_eq!(fcntl_getfd(&orphan), Err(Errno::BADF));
    let next = PrivateFd::new(counter()).unwrap();
    assert_eq!(next.as_raw_fd(), number);
    drop(orphan);
    assert!(is_open(number) && private::contains(number));
}
