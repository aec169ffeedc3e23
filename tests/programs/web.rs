//! nginx, curl and wrk.

use crate::scene::{Scene, listening, pattern};
use sidewire_tests::Program;
use std::fs;

crate::tests![
    nginx_under_wrk,
    nginx_serves_and_takes_files,
    nginx_as_a_proxy,
    curl,
    curl_reports_refusal,
    wrk,
    jemalloc
];

const NGINX: &str = "/usr/sbin/nginx -e stderr -p . -c nginx.conf";
const LARGE: usize = 20 << 20;

fn site() -> Scene {
    let scene = Scene::new();
    scene.write("nginx.conf", include_str!("nginx.conf"));
    scene.write("small", pattern(600));
    scene.write("large", pattern(LARGE));
    scene
}

fn curl_line(arguments: &str) -> String {
    format!("curl --disable --silent --show-error --fail {arguments}")
}

#[track_caller]
fn assert_copied(scene: &Scene, name: &str) {
    assert!(
        fs::read(scene.path(name)).unwrap() == pattern(LARGE),
        "{name} differs"
    );
    fs::remove_file(scene.path(name)).unwrap();
}

/// The number of requests in wrk's report, none of which may have failed.
#[track_caller]
fn requests(wrk: Program) -> u64 {
    let report = wrk.succeed();
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "{report}"
    );
    let before = report.split_once(" requests in").expect(&report).0;
    let count = before.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(count > 0, "{report}");
    count
}

const WRK: &str = "wrk --threads 2 --connections 50 --duration 2s --timeout 30s";

fn nginx_under_wrk() {
    let scene = site();
    let nginx = listening(scene.near(NGINX), 80);
    let kept_alive = requests(scene.far(&format!("{WRK} http://NEAR/small")));
    let one_each = requests(Program::start(
        &scene.lab.far,
        scene
            .plain(&format!("{WRK} http://[NEAR6]/small"))
            .args(["-H", "Connection: close"]),
    ));
    scene.assert_accelerated(kept_alive + one_each);
    nginx.process.signal(libc::SIGTERM).unwrap();
    let ended = nginx.finish();
    assert!(
        ended.status.success() && !ended.stderr.contains("[alert]"),
        "{ended:?}"
    );
}

fn nginx_serves_and_takes_files() {
    let scene = site();
    let _nginx = listening(scene.near(NGINX), 80);
    for host in ["NEAR", "[NEAR6]"] {
        scene
            .far(&curl_line(&format!("--output copy http://{host}/large")))
            .succeed();
        assert_copied(&scene, "copy");
        scene
            .far(&curl_line(&format!(
                "--upload-file large http://{host}/upload"
            )))
            .succeed();
        assert_copied(&scene, "upload");
    }
    scene.assert_accelerated(1000);
}

fn nginx_as_a_proxy() {
    let scene = site();
    let _both = [scene.near(NGINX), scene.far(NGINX)].map(|nginx| listening(nginx, 80));
    scene
        .far(&curl_line("--output copy http://NEAR/back/large"))
        .succeed();
    assert_copied(&scene, "copy");
    scene.assert_accelerated(500);
}

fn curl() {
    let scene = site();
    let _nginx = listening(scene.far(NGINX), 80);
    for host in ["FAR", "[FAR6]"] {
        scene
            .near(&curl_line(&format!("--output copy http://{host}/large")))
            .succeed();
        assert_copied(&scene, "copy");
        scene
            .near(&curl_line(&format!(
                "--upload-file large http://{host}/upload"
            )))
            .succeed();
        assert_copied(&scene, "upload");
    }
    scene.assert_accelerated(1000);
}

fn curl_reports_refusal() {
    const COULD_NOT_CONNECT: i32 = 7;
    let scene = Scene::new();
    assert_eq!(
        scene.near(&curl_line("http://FAR/")).finish().status.code(),
        Some(COULD_NOT_CONNECT)
    );
    scene.assert_accelerated(2);
}

fn wrk() {
    let scene = site();
    let _nginx = listening(scene.far(NGINX), 80);
    scene.assert_accelerated(requests(scene.near(&format!("{WRK} http://FAR/small"))));
}

/// jemalloc opens and reads files from inside the first `malloc`, which may be one of ours.
fn jemalloc() {
    let scene = site();
    let _nginx = listening(scene.far(NGINX), 80);
    let sidewire = sidewire_tests::product().library.display();
    for preloads in [
        format!("libjemalloc.so.2:{sidewire}"),
        format!("{sidewire}:libjemalloc.so.2"),
    ] {
        let mut curl = scene.plain(&curl_line("--output copy http://FAR/large"));
        sidewire_tests::clear_settings(&mut curl)
            .env("LD_PRELOAD", preloads)
            .env("MALLOC_CONF", "background_thread:true,stats_print:true");
        let ended = Program::start(&scene.lab.near, &mut curl).finish();
        assert!(
            ended.status.success() && ended.stderr.contains("jemalloc statistics"),
            "{ended:?}"
        );
        assert_copied(&scene, "copy");
    }
    scene.assert_accelerated(500);
}
