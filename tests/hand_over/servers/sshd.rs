//! OpenSSH's server, which forks for each connection, executes itself again with the socket as its
//! standard input, and forks twice more: into a sandbox, and as the user.

use crate::kit::pattern;
use sidewire_tests::{Program, Protocol, accelerated, clear_settings, drivers};
use std::fs;
use std::path::Path;
use std::process::Command;

const PORT: u16 = 2222;

/// The server gets accounts and a `/run` of its own, and so touches none of the machine's.
const PRIVATE_MOUNTS: &str = r#"mount --bind passwd /etc/passwd && mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && exec "$@""#;
const ACCOUNTS: &str = "root:*:0:0::/:/bin/false
sshd:*:65533:65534::/run/sshd:/bin/false
visitor:*:65534:65534::/:/bin/sh
";

fn configure(folder: &Path) {
    for key in ["host", "visitor"] {
        let mut generate = Command::new("ssh-keygen");
        generate.args(["-q", "-t", "ed25519", "-N", "", "-f", key]);
        Program::start_here(generate.current_dir(folder)).succeed();
    }
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    let write = |name, text: &str| fs::write(folder.join(name), text).unwrap();
    let path = folder.display();
    write("passwd", ACCOUNTS);
    write("known_hosts", &format!("lab {}", read("host.pub")));
    write(
        "sshd_config",
        &format!(
            "Port {PORT}\nHostKey {path}/host\nAuthorizedKeysFile {path}/visitor.pub\nPidFile none
            AllowUsers visitor\nAuthenticationMethods publickey\nStrictModes no\nUsePAM no\n"
        ),
    );
    write(
        "ssh_config",
        &format!(
            "Port {PORT}\nUser visitor\nIdentityFile {path}/visitor\nIdentitiesOnly yes\nIdentityAgent none
            HostKeyAlias lab\nUserKnownHostsFile {path}/known_hosts\nBatchMode yes\n"
        ),
    );
}

fn server(folder: &Path) -> Command {
    let sshd = accelerated(&drivers()[0], "/usr/sbin/sshd");
    let mut command = Command::new("unshare");
    clear_settings(&mut command)
        .args(["--mount", "sh", "-c", PRIVATE_MOUNTS, "sh"])
        .arg(sshd.get_program())
        .args(sshd.get_args())
        .args(["-D", "-e", "-f"])
        .arg(folder.join("sshd_config"))
        .current_dir(folder);
    command
}

pub(super) fn serves_sessions() {
    let (lab, folder) = super::lab_and_folder();
    let (folder, data) = (folder.path(), pattern(4 << 20));
    configure(folder);
    fs::write(folder.join("data"), &data).unwrap();
    let sshd = Program::start(&lab.near, &mut server(folder));
    sshd.wait_for_output("Server listening on ::");
    sshd.wait_for_port(Protocol::Tcp, PORT);

    let hosts = [lab.near.ipv4().to_string(), lab.near.ipv6().to_string()];
    let session = |(index, host): (usize, &String)| {
        let line = format!("exec ssh -F ssh_config {host} cat <data >copy{index}");
        Program::start(
            &lab.far,
            Command::new("sh").args(["-c", &line]).current_dir(folder),
        )
    };
    let sessions: Vec<_> = hosts
        .iter()
        .cycle()
        .take(4)
        .enumerate()
        .map(session)
        .collect();
    for (index, session) in sessions.into_iter().enumerate() {
        session.succeed();
        assert!(fs::read(folder.join(format!("copy{index}"))).unwrap() == data);
    }
    let passive_opens = super::tcp_statistic(&sshd, "PassiveOpens");
    sshd.process.signal(libc::SIGTERM).unwrap();
    let log = sshd.finish().stderr;
    assert_eq!(log.matches("Accepted publickey").count(), 4, "{log}");
    // The sessions run without privileges, on the kernel. The first one began in sidewire.
    assert!(passive_opens < 4, "the kernel answered every handshake");
}
