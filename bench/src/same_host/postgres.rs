//! A PostgreSQL cluster in a scratch folder, with pgbench's tables. PostgreSQL refuses to run as
//! root, so all its programs run as `nobody`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use sidewire_tests::{Program, TIME_LIMIT, clear_settings, product};
use tempfile::TempDir;

use super::contender::{Contender, LOOPBACK, start};
use crate::{Bench, Result, application};

const NOBODY: u32 = 65534;
/// Debian has a folder here for each major version, and none of them on the path.
const VERSIONS: &str = "/usr/lib/postgresql";
/// It is reached only through its network namespace, and writes only to its folder.
const SERVER: &str = "postgres -c unix_socket_directories= -c dynamic_shared_memory_type=mmap \
    -c fsync=off -c autovacuum=off";

pub(super) struct Cluster<'a> {
    bench: &'a Bench,
    programs: PathBuf,
    /// Holds the data, and a copy of the product, whose own folder `nobody` may be unable to reach.
    scratch: TempDir,
}

/// A running server. Dropping it shuts it down.
pub(super) struct Server(Program);

impl<'a> Cluster<'a> {
    pub(super) fn create(bench: &'a Bench) -> Result<Self> {
        let cluster = Self {
            bench,
            programs: newest_programs().ok_or(
                "PostgreSQL is not in /usr/lib/postgresql; `tools/setup bench` installs it",
            )?,
            scratch: TempDir::with_prefix("sidewire-bench")?,
        };
        let folder = cluster.scratch.path();
        let open_to_all = |path| fs::set_permissions(path, Permissions::from_mode(0o755));
        open_to_all(folder.to_owned())?;
        for file in [&product().command, &product().library] {
            let copy = folder.join(file.file_name().unwrap_or_default());
            fs::copy(file, &copy).and_then(|_| open_to_all(copy))?;
        }
        fs::create_dir(cluster.data())?;
        chown(cluster.data(), Some(NOBODY), Some(NOBODY))?;

        cluster.run("initdb --no-sync --auth=trust --username=postgres");
        let server = cluster.start(Contender::Kernel);
        cluster.run("pgbench --initialize --quiet");
        drop(server);
        Ok(cluster)
    }

    /// A fresh server, which has read the accounts into its buffers.
    pub(super) fn serve(&self, contender: Contender) -> Server {
        let server = self.start(contender);
        let mut psql = self.command(Contender::Kernel, "psql --no-psqlrc --command");
        psql.arg("select sum(abalance) from pgbench_accounts");
        Program::start(&self.bench.lab.near, &mut psql).succeed();
        server
    }

    /// One of PostgreSQL's programs, for this cluster.
    pub(super) fn command(&self, contender: Contender, line: &str) -> Command {
        let launcher = || Command::new(self.scratch.path().join("sidewire"));
        let new = |program: &str| contender.command_with(launcher, self.programs.join(program));
        let mut command = application::command(line, new);
        clear_settings(&mut command)
            .uid(NOBODY)
            .gid(NOBODY)
            .current_dir(self.scratch.path())
            .env("LC_ALL", "C")
            .env("PGDATA", self.data())
            .env("PGHOST", LOOPBACK.to_string())
            .envs([("PGUSER", "postgres"), ("PGDATABASE", "postgres")]);
        command
    }

    fn start(&self, contender: Contender) -> Server {
        let mut command = self.command(contender, SERVER);
        let server = Server(start(self.bench, self.bench.cores.server, &mut command));
        server.0.wait_for_output("ready to accept connections");
        server
    }

    fn run(&self, line: &str) {
        let mut command = self.command(Contender::Kernel, line);
        Program::start(&self.bench.lab.near, &mut command).succeed();
    }

    fn data(&self) -> PathBuf {
        self.scratch.path().join("data")
    }
}

/// Killing it would leave its System V segment behind, and the next server a log to replay.
impl Drop for Server {
    fn drop(&mut self) {
        if self.0.process.signal(libc::SIGINT).is_ok() {
            let _ = self.0.process.wait(TIME_LIMIT);
        }
    }
}

fn newest_programs() -> Option<PathBuf> {
    let versions = fs::read_dir(VERSIONS).ok()?.flatten();
    let numbered = versions.filter_map(|entry| {
        let version: u32 = entry.file_name().to_str()?.parse().ok()?;
        Some((version, entry.path().join("bin")))
    });
    let servers = numbered.filter(|(_, programs)| programs.join("postgres").exists());
    servers.max().map(|(_, programs)| programs)
}
