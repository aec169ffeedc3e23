//! The packages on the oldest glibc that they are for, which `tools/setup` installs.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, thread};

use elf::ElfBytes;
use elf::endian::NativeEndian;
use sidewire_tests::{
    Lab, Program, TIME_LIMIT, assert_bypassed, clear_settings, drivers, lab, target_folder,
};
use tempfile::TempDir;

const OLDEST: [u32; 2] = [2, 28];
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/old_glibc");
const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools");
const LOADER: &str = match cfg!(target_arch = "x86_64") {
    true => "ld-linux-x86-64.so.2",
    false => "ld-linux-aarch64.so.1",
};
const COMMAND: &str = "bin/sidewire";
const LIBRARY: &str = "lib/sidewire/libsidewire.so";

fn run(command: &mut Command) -> String {
    Program::start_here(command).succeed()
}

/// The folder of `make portable`, which is built first unless `TEST_PORTABLE_DIR` names it.
fn portable() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let build = || {
        let mut cargo = Command::new(format!("{TOOLS}/portable-cargo"));
        cargo.args(["build", "--quiet", "--release"]);
        assert!(
            cargo
                .current_dir(format!("{TOOLS}/.."))
                .status()
                .unwrap()
                .success()
        );
        target_folder().join("portable/release")
    };
    FOLDER.get_or_init(|| env::var_os("TEST_PORTABLE_DIR").map_or_else(build, PathBuf::from))
}

fn glibc() -> PathBuf {
    target_folder().join("runtimes/glibc")
}

/// The old glibc, and a libgcc_s for it.
fn library_path() -> String {
    format!("{0}/root/lib64:{0}/lib", glibc().display())
}

fn unpacked_tarball() -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut build = Command::new(format!("{TOOLS}/tarball/build"));
    let tarball = run(build.arg(portable()).arg(folder.path()));
    run(Command::new("tar")
        .args([
            "--extract",
            "--strip-components=1",
            "--file",
            tarball.trim(),
        ])
        .current_dir(&folder));
    folder
}

/// The highest version of glibc that any of the file's symbols needs.
fn needed_glibc(path: &Path) -> Vec<u32> {
    let bytes = fs::read(path).unwrap();
    let file = ElfBytes::<NativeEndian>::minimal_parse(&bytes).unwrap();
    let versions = file.symbol_version_table().unwrap().unwrap();
    let count = file.dynamic_symbol_table().unwrap().unwrap().0.len();
    let needs = (0..count).filter_map(|index| versions.get_requirement(index).unwrap());
    let numbers = needs.filter_map(|it| it.name.strip_prefix("GLIBC_"));
    let parse = |it: &str| it.split('.').map(|part| part.parse().expect(it)).collect();
    numbers.map(parse).max().unwrap()
}

#[test]
fn the_tarball_needs_no_later_glibc() {
    let folder = unpacked_tarball();
    for file in [COMMAND, LIBRARY] {
        let needed = needed_glibc(&folder.path().join(file));
        assert!(needed[..] <= OLDEST[..], "{file} needs glibc {needed:?}");
    }
}

#[test]
fn the_debian_package_asks_for_no_later_glibc() {
    let folder = TempDir::new().unwrap();
    run(Command::new(format!("{TOOLS}/debian/build")).args([portable(), folder.path()]));
    let package = fs::read_dir(&folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let needs = run(Command::new("dpkg-deb")
        .arg("--field")
        .arg(package)
        .arg("Depends"));
    let minor = needs.split_once("libc6 (>= 2.").expect(&needs).1;
    let minor = minor.split(|it: char| !it.is_ascii_digit()).next().unwrap();
    assert!(minor.parse::<u32>().unwrap() <= OLDEST[1], "{needs}");
}

/// Compiles a file for the old glibc, which it then loads wherever it is started.
fn compile(source: &str, output: &Path, flags: &[&str]) {
    let root = glibc().join("root").display().to_string();
    run(Command::new("gcc")
        .arg(format!("--sysroot={root}"))
        .args(["-B", "-L"].map(|flag| format!("{flag}{root}/usr/lib64")))
        .arg(format!("-Wl,--dynamic-linker={root}/lib64/{LOADER}"))
        .arg(format!("-Wl,--disable-new-dtags,-rpath={}", library_path()))
        .arg(format!("{HERE}/{source}"))
        .args(flags)
        .arg("-o")
        .arg(output));
}

/// `sidewire run` on the old glibc. The command finds its library from `/proc/self/exe`, which is
/// then the loader, so a copy of that stands beside it.
fn launcher(folder: &Path) -> Command {
    let loader = folder.join("bin").join(LOADER);
    run(Command::new("install").args([&glibc().join("root/lib64").join(LOADER), &loader]));
    let mut command = Command::new(loader);
    clear_settings(&mut command)
        .args(["--library-path", &library_path()])
        .arg(folder.join(COMMAND))
        .args(["run", "--strict", "--driver", &drivers()[0], "--"]);
    command
}

/// What the client prints. `check` runs before it kills itself, after which its peer must see a FIN.
fn converse(mut client: Command, folder: &Path, check: fn(&Lab)) -> String {
    let lab = lab();
    let listener = lab.far.run(|| TcpListener::bind("0.0.0.0:7000")).unwrap();
    let server = thread::spawn(move || {
        let (mut stream, mut room) = (listener.accept().unwrap().0, [0; 64]);
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        while let length @ 1.. = stream.read(&mut room).unwrap() {
            stream.write_all(&room[..length]).unwrap();
        }
    });
    client.args([&lab.far.ipv4().to_string(), "7000"]);
    client.args(["plug_in.so", "unknown"].map(|it| folder.join(it)));
    let client = Program::start(&lab.near, &mut client);
    client.wait_for_output("ready");
    check(&lab);
    client.tell("");
    let finished = client.finish();
    server.join().unwrap();
    assert_eq!(finished.stderr, "");
    finished.stdout
}

fn assert_accelerated_and_alike(libraries: &[&str]) {
    let folder = unpacked_tarball();
    let (folder, client) = (folder.path(), folder.path().join("client"));
    compile("client.c", &client, libraries);
    compile(
        "plug_in.c",
        &folder.join("plug_in.so"),
        &["-shared", "-fPIC", "-lrt"],
    );
    fs::write(folder.join("text"), "exit 7\n").unwrap();
    run(Command::new("install")
        .args(["text", "unknown"])
        .current_dir(folder));

    let on_linux = converse(Command::new(&client), folder, |_| ());
    for line in [
        "glibc 2.28\n",
        "posix_spawn: Exec format error",
        "aio_read: 4\n",
    ] {
        assert!(on_linux.contains(line), "{on_linux}");
    }
    let mut accelerated = launcher(folder);
    accelerated.arg(&client);
    let is_bypassed = |lab: &Lab| assert_bypassed(&lab.near, 800);
    assert_eq!(converse(accelerated, folder, is_bypassed), on_linux);
}

/// libpthread then comes after the C library, and only for sidewire's sake.
#[test]
fn a_program_without_threads_is_accelerated() {
    assert_accelerated_and_alike(&["-ldl"]);
}

/// libpthread then comes first, with its own `send` and `recv`.
#[test]
fn a_program_with_threads_is_accelerated() {
    assert_accelerated_and_alike(&["-Wl,--no-as-needed", "-lpthread", "-ldl"]);
}
