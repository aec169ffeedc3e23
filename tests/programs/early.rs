//! A library's constructor runs before ours, and may use a connection that the program has inherited.

use crate::scene::Scene;

crate::tests![in_a_constructor];

fn in_a_constructor() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("early_client.c", include_str!("early_client.c"));
    (scene.far("gcc -shared -fPIC -DLIBRARY -o libearly.so early_client.c")).succeed();
    for more in ["-O0", "-fsanitize=address"] {
        let linked = "-L. -Wl,--no-as-needed,-rpath,$ORIGIN -learly";
        (scene.far(&format!("gcc {more} -o client early_client.c {linked}"))).succeed();
        assert_eq!(scene.near("./client FAR").succeed(), "early");
    }
}
