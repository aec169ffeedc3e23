//! Functions that a program finds by `dlsym` or `dlvsym`. Each client must print what it does on Linux.

use crate::scene::Scene;
use sidewire_tests::Program;

crate::tests![
    by_version,
    by_version_before_constructors,
    by_a_version_that_is_missing,
    from_inside_malloc_and_strlen,
    next_from_a_linked_library,
    next_from_an_opened_library,
    next_from_what_an_opened_library_needs,
    next_from_behind_the_c_library,
    next_is_another_librarys,
    next_is_an_interposer,
    interposers_get_the_real_function,
    past_an_interposer,
    past_an_interposer_before_constructors,
    next_from_behind_an_interposer,
    past_an_interposer_of_no_socket_call,
    next_beside_the_loaders_lock
];

const VERSIONED: &str = "-DVERSION=FIRST_VERSION";

struct Case {
    scene: Scene,
    _server: Program,
}

impl Case {
    fn new() -> Self {
        let (scene, _server) = Scene::with_echo_server();
        scene.write("finder.c", include_str!("finder.c"));
        scene.write("interposer.c", include_str!("interposer.c"));
        scene.write("lazy_interposer.c", include_str!("lazy_interposer.c"));
        scene.write("look_up_client.c", include_str!("look_up_client.c"));
        scene.write("empty.c", "");
        Self { scene, _server }
    }

    fn compile(self, words: &str) -> Self {
        let line = format!("gcc -w -fno-builtin -L. -Wl,--no-as-needed,-rpath,$ORIGIN {words}");
        self.scene.far(&line).succeed();
        self
    }

    fn library(self, name: &str, words: &str) -> Self {
        self.compile(&format!("-shared -fPIC -o lib{name}.so {words}"))
    }

    fn finder(self, words: &str) -> Self {
        self.library("finder", &format!("-DFINDER=find finder.c {words}"))
    }

    fn client(self, words: &str) -> Self {
        self.compile(&format!("-o client -DFINDER=find look_up_client.c {words}"))
    }

    /// Gives what sidewire has printed.
    fn compare(&self, arguments: &str) -> String {
        let (scene, line) = (&self.scene, format!("./client {arguments}"));
        let on_linux = scene.far(&line).succeed();
        let mut command = sidewire_tests::lingering(scene.lenient(&line));
        let finished = Program::start(&scene.lab.near, &mut command).finish();
        assert!(finished.status.success(), "{finished:?}");
        assert_eq!(finished.stdout, on_linux);
        finished.stderr
    }

    fn is_accelerated(&self, arguments: &str) {
        assert_eq!(self.compare(arguments), "");
        self.scene.assert_accelerated(600);
    }

    fn is_left_to_the_kernel(&self, arguments: &str) {
        let warning = self.compare(arguments);
        assert!(warning.contains("past an interposer"), "{warning}");
        self.scene.assert_on_the_kernel();
    }
}

fn with_interposer() -> Case {
    Case::new().library("interposer", "interposer.c")
}

fn by_version() {
    for place in ["LIBC", "RTLD_DEFAULT", "RTLD_NEXT"] {
        let words = format!("finder.c {VERSIONED} -DWHERE={place}");
        Case::new().client(&words).is_accelerated("FAR");
    }
}

fn by_version_before_constructors() {
    for more in ["-O0", "-fsanitize=address", "-fsanitize=leak"] {
        let case = Case::new().client(&format!("finder.c {VERSIONED} -DEARLY {more}"));
        // AddressSanitizer has a `send` of its own, which `dlvsym` passes over.
        match more.ends_with("address") {
            true => case.is_left_to_the_kernel("FAR"),
            false => case.is_accelerated("FAR"),
        }
    }
}

fn by_a_version_that_is_missing() {
    let case = Case::new().client("finder.c -DVERSION=\"NONE\"");
    case.is_accelerated("FAR");
}

fn from_inside_malloc_and_strlen() {
    for words in ["-O0", VERSIONED] {
        (Case::new().library("lazy", &format!("lazy_interposer.c {words}")))
            .client(&format!("finder.c {VERSIONED} -llazy"))
            .is_accelerated("FAR");
    }
}

fn next_from_a_linked_library() {
    for words in ["-O0", VERSIONED] {
        let case = Case::new().finder(words).client("-lfinder");
        case.is_accelerated("FAR");
    }
}

fn next_from_an_opened_library() {
    for words in ["-O0", VERSIONED] {
        let case = Case::new().finder(words).client("-O0");
        case.is_accelerated("FAR ./libfinder.so");
    }
}

fn with_outer_library() -> Case {
    (Case::new().finder("-O0")).library("outer", "empty.c -lfinder")
}

fn next_from_what_an_opened_library_needs() {
    let case = with_outer_library().client("-O0");
    case.is_accelerated("FAR ./libouter.so");
}

/// There it finds nothing.
fn next_from_behind_the_c_library() {
    with_outer_library().client("-louter").is_accelerated("FAR");
    (with_outer_library().library("outmost", "empty.c -louter"))
        .client("-O0")
        .is_accelerated("FAR ./liboutmost.so");
}

/// That one is outside the program's own scope, so its next function can be ours.
fn next_is_another_librarys() {
    for style in ["gnu", "sysv"] {
        (Case::new().library(
            "interposer",
            &format!("interposer.c -Wl,--hash-style={style}"),
        ))
        .finder("-linterposer")
        .client("-O0")
        .is_accelerated("FAR ./libfinder.so");
    }
}

fn next_is_an_interposer() {
    let case = with_interposer().finder("-O0");
    case.client("-lfinder -linterposer").is_accelerated("FAR");
}

fn interposers_get_the_real_function() {
    for words in ["-O0", VERSIONED, "-DWHERE=LIBC"] {
        (with_interposer().library("second", &format!("interposer.c {words}")))
            .client("finder.c -linterposer -lsecond")
            .is_accelerated("FAR");
    }
}

fn past_an_interposer() {
    for words in ["-DWHERE=LIBC", VERSIONED] {
        let case = with_interposer().client(&format!("finder.c {words} -linterposer"));
        case.is_left_to_the_kernel("FAR");
    }
}

fn past_an_interposer_before_constructors() {
    let case = with_interposer().client(&format!("finder.c {VERSIONED} -DEARLY -linterposer"));
    case.is_left_to_the_kernel("FAR");
}

fn next_from_behind_an_interposer() {
    let linked = with_interposer().finder("-O0");
    (linked.client("-linterposer -lfinder")).is_left_to_the_kernel("FAR");
    let opened = with_interposer().finder("-O0");
    (opened.client("-linterposer")).is_left_to_the_kernel("FAR ./libfinder.so");
}

fn past_an_interposer_of_no_socket_call() {
    let case = Case::new();
    case.scene.write("opener.c", "int creat() { return -1; }");
    case.scene.write(
        "asker.c",
        "void *find(); __attribute__((constructor)) void ask() { find(\"creat\"); }",
    );
    (case.library("opener", "opener.c"))
        .client("asker.c finder.c -DWHERE=LIBC -lopener")
        .is_accelerated("FAR");
}

fn next_beside_the_loaders_lock() {
    let case = Case::new().finder("-O0");
    (case.scene).write("crowded.c", include_str!("crowded_look_up.c"));
    assert_eq!(
        case.compile("-o client crowded.c")
            .compare("./libfinder.so"),
        ""
    );
}
