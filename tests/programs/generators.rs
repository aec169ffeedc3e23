//! Programs that generate code. Node and Java are among the `runtimes`.

use crate::scene::{PYTHON, Scene, ready};
use sidewire_tests::{Program, stat};

crate::tests![known, unknown, trusted, beside_an_allocator_and_forks];

fn generate(scene: &Scene, way: &str, trusts: &str) -> Program {
    scene.write("generators.py", include_str!("generators.py"));
    let mut command = scene.accelerated(&format!("{PYTHON} generators.py FAR 7000 {way}"));
    command.env("SIDEWIRE_TRUST_GENERATED_CODE", trusts);
    ready(Program::start(&scene.lab.near, &mut command))
}

fn known() {
    for way in ["callback", "pattern", "lua"] {
        let (scene, _server) = Scene::with_echo_server();
        let _program = generate(&scene, way, "0");
        scene.assert_accelerated(600);
    }
}

/// libffi is known for its own code, and not for what it is asked to call.
fn unknown() {
    for (way, culprit) in [
        ("module", "mmap.cpython"),
        ("foreign_call", "libffi"),
        ("system_call_after_a_callback", "generates code,"),
    ] {
        let (scene, _server) = Scene::with_echo_server();
        let program = generate(&scene, way, "0");
        scene.assert_on_the_kernel();
        let reason = stat(program.process.id())["sockets"][0]["reason"].to_string();
        for text in [reason, program.stderr()] {
            let advises = text.contains("--trust-generated-code");
            assert!(text.contains(culprit) && advises, "{text}");
        }
    }
}

fn trusted() {
    let (scene, _server) = Scene::with_echo_server();
    let _program = generate(&scene, "module", "1");
    scene.assert_accelerated(600);
}

fn beside_an_allocator_and_forks() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("mapping.c", include_str!("mapping.c"));
    for line in [
        "gcc -O2 -shared -fPIC -DALLOCATOR -o liballocator.so mapping.c",
        "gcc -O2 -o client mapping.c -L. -Wl,-rpath,. -lallocator -l:libffi.so.8",
    ] {
        scene.far(line).succeed();
    }
    scene.near("./client FAR").succeed();
    scene.assert_accelerated(400);
}
