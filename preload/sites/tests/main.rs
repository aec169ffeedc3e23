//! Finding and redirecting the sites of `shapes.s`, built as a library.
#![cfg(target_arch = "x86_64")]

mod vectors;

use std::ffi::{CStr, CString, c_long, c_void};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::{fs, thread};

use libc::{SYS_getpid, SYS_getppid};
use rustix::io::Errno;
use sidewire_sites::{Handler, Image, Obstacle, Rewriter, find};

const SHAPES: [&CStr; 9] = [
    c"padded",
    c"relative",
    c"branching",
    c"crowded",
    c"short_neighbour",
    c"across_pages",
    c"preserving",
    c"last",
    c"either",
];
const ANSWER: c_long = 1 << 40;

/// Answers `getppid` itself, and spoils the vector registers meanwhile.
struct Parent;

impl Handler for Parent {
    fn matters(number: c_long) -> bool {
        number == SYS_getppid
    }

    unsafe fn handle(number: c_long, _: [usize; 6]) -> Option<Result<usize, Errno>> {
        vectors::spoil();
        Self::matters(number).then_some(Ok(ANSWER as usize))
    }
}

static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("shapes.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/shapes.s");
    let built = Command::new("gcc")
        .args(["-shared", "-nostdlib", source, "-o"])
        .arg(&path)
        .status();
    assert!(built.unwrap().success());
    path
});

/// The process has one list of objects.
static LOADER: Mutex<()> = Mutex::new(());

struct Library(*mut c_void);

impl Library {
    fn open() -> Self {
        let path = CString::new(PATH.to_str().unwrap()).unwrap();
        // SAFETY: it has no constructor.
        Self(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) })
    }

    fn function(&self, name: &CStr) -> extern "C" fn(c_long) -> c_long {
        // SAFETY: all its functions have that type.
        unsafe { std::mem::transmute::<*mut c_void, Option<_>>(libc::dlsym(self.0, name.as_ptr())) }
            .unwrap()
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: none of its functions is running.
        unsafe { libc::dlclose(self.0) };
    }
}

#[test]
fn only_the_sites_that_matter_are_found() {
    let file = fs::read(&*PATH).unwrap();
    let image = Image::of_file(&file).unwrap();
    assert_eq!(find(&image, Parent::matters).len(), SHAPES.len());
    assert_eq!(find(&image, |_| true).len(), SHAPES.len() + 1);
}

#[test]
fn each_shape_is_redirected_under_a_running_thread_and_again_after_a_reload() {
    let (_alone, rewriter) = (LOADER.lock(), Rewriter::new());
    let pid = c_long::from(std::process::id());
    let mappings = || {
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .matches("r-xp")
            .count()
    };
    let mut counts = Vec::new();
    for _ in 0..50 {
        let (library, is_done) = (Library::open(), AtomicBool::new(false));
        let functions = SHAPES.map(|name| library.function(name));
        assert!(
            functions
                .iter()
                .all(|function| function(SYS_getppid) != ANSWER)
        );
        let redirected = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    assert!(
                        functions[..8]
                            .iter()
                            .all(|function| function(SYS_getpid) == pid)
                    );
                }
            });
            (
                rewriter.catch_up::<Parent>(true),
                is_done.store(true, Relaxed),
            )
                .0
        });
        assert_eq!(redirected.map(|it| it.sites().len()), Ok(SHAPES.len()));
        assert_eq!(functions.map(|function| function(SYS_getppid)), [ANSWER; 9]);
        assert_eq!(
            library.function(c"padded")(9999),
            -c_long::from(libc::ENOSYS)
        );
        assert_eq!(library.function(c"harmless_loop")(0), pid);
        assert_eq!(library.function(c"constant")(0), 0x050f);
        assert_eq!(library.function(c"unlisted")(0), 7);
        assert_eq!(rewriter.catch_up::<Parent>(true), Ok(Default::default()));
        counts.push(mappings());
    }
    assert!(
        counts[49] < counts[0] + SHAPES.len(),
        "stubs are left behind: {counts:?}"
    );
}

#[test]
fn without_rewriting_the_object_is_named_and_unchanged() {
    let (_alone, library) = (LOADER.lock(), Library::open());
    let failure = Rewriter::new().catch_up::<Parent>(false).unwrap_err();
    assert_eq!((&failure.object, failure.obstacle), (&*PATH, Obstacle::Off));
    assert_ne!(library.function(c"padded")(SYS_getppid), ANSWER);
    drop(library);
}

/// Writes a byte as a debugger does, and gives the one that was there.
fn poke(address: usize, byte: u8) -> u8 {
    let memory = fs::File::options()
        .read(true)
        .write(true)
        .open("/proc/self/mem")
        .unwrap();
    let mut old = [0];
    memory.read_exact_at(&mut old, address as u64).unwrap();
    memory.write_all_at(&[byte], address as u64).unwrap();
    old[0]
}

#[test]
fn a_breakpoint_is_left_alone_and_hides_no_site() {
    let _alone = LOADER.lock();
    // `branching` starts with two instructions of 2 bytes, and `padded` has its site after one.
    let breaking_at = |name, offset| {
        let (library, rewriter) = (Library::open(), Rewriter::new());
        let function = library.function(name);
        let old = poke(function as usize + offset, 0xcc);
        let outcome = rewriter.catch_up::<Parent>(true);
        assert_eq!(poke(function as usize + offset, old), 0xcc);
        outcome
            .map(|_| function(SYS_getppid))
            .map_err(|it| it.obstacle)
    };
    assert_eq!(breaking_at(c"branching", 0), Ok(ANSWER));
    assert_eq!(breaking_at(c"branching", 2), Ok(ANSWER));
    assert_eq!(breaking_at(c"padded", 2), Err(Obstacle::Breakpoint));
}

#[cfg(feature = "fuzzing")]
#[test]
fn damaged_files_are_withstood() {
    let (file, mut random) = (fs::read(&*PATH).unwrap(), fastrand::Rng::with_seed(1));
    let telling: Vec<usize> = (0..file.len())
        .filter(|&index| ![0, 0x90, 0xc3].contains(&file[index]))
        .collect();
    for _ in 0..1000 {
        let mut damaged = file.clone();
        for _ in 0..random.usize(1..20) {
            damaged[*random.choice(&telling).unwrap()] = random.u8(..);
        }
        sidewire_sites::fuzzing::withstand(&damaged);
    }
}
