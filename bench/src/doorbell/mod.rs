//! From a completion to the doorbell of its answer, on the real libmlx5 and the emulated ConnectX.
//! That is the part of an echo which carries over to a NIC. A count that grows by a tenth fails.

mod counting;
mod scene;
mod stepper;
mod symbols;

use std::cell::RefCell;
use std::path::Path;
use std::process::Command;

use sidewire_connectx::protocol::SHARED_RINGS;
use sidewire_lab::Lab;
use sidewire_lab::echo::{Core, Protocol};
use sidewire_tests::{clear_settings, product};

use self::counting::{Counts, Stalled};
use self::scene::Scene;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "doorbell",
    title: "From completion to doorbell, on an emulated ConnectX",
    run,
};

const INSTRUCTIONS: Unit = Unit("instructions");
const ATTEMPTS: usize = 20;
const MOST_GROWTH: f64 = 1.1;
const CYCLE_TARGET: f64 = 3500.0;

struct Echo {
    name: &'static str,
    protocol: Protocol,
    role: &'static str,
    target: f64,
    /// What it cost the release build. Change a count in the commit that changes the cost.
    recorded: f64,
}

const ECHOES: [Echo; 4] = [
    Echo {
        name: "TCP",
        protocol: Protocol::Tcp,
        role: "echo",
        target: 1800.0,
        recorded: 1734.0,
    },
    Echo {
        name: "UDP",
        protocol: Protocol::Udp,
        role: "echo",
        target: 700.0,
        recorded: 686.0,
    },
    Echo {
        name: "TCP through epoll",
        protocol: Protocol::Tcp,
        role: "event-loop",
        target: 2200.0,
        recorded: 2072.0,
    },
    Echo {
        name: "UDP through epoll",
        protocol: Protocol::Udp,
        role: "event-loop",
        target: 1100.0,
        recorded: 1106.0,
    },
];

#[derive(Clone, Copy, PartialEq)]
enum Stack<'a> {
    Direct,
    Portable,
    Floor,
    Vma(&'a Path),
}

impl Stack<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Portable => "portable",
            Self::Floor => "floor",
            Self::Vma(_) => "VMA",
        }
    }

    /// Each stack has its own profile for latency.
    fn command(self, lab: &Lab, echo: &Echo) -> Command {
        let mut command = server::command(None);
        command.args([echo.role, &echo.protocol.to_string()]);
        if self == Self::Floor {
            command = Command::new(server::executable().with_file_name("verbs-floor"));
        }
        command.arg(lab.near.ipv4().to_string());
        match self {
            // `sidewire run` would put the library behind the adapter's, whose calls would be counted.
            Self::Direct | Self::Portable => clear_settings(&mut command)
                .env("LD_PRELOAD", &product().library)
                .envs([
                    ("SIDEWIRE_DRIVER", "verbs"),
                    ("SIDEWIRE_PROFILE", "latency"),
                ])
                .envs((self == Self::Portable).then_some(("SIDEWIRE_VERBS_PATH", "portable"))),
            // The emulated adapter has no contiguous pages to offer.
            Self::Vma(library) => (command.env("LD_PRELOAD", library))
                .envs([("VMA_SPEC", "latency"), ("VMA_MEM_ALLOC_TYPE", "0")]),
            Self::Floor => &mut command,
        };
        command
    }

    fn count(self, bench: &Bench, echo: &Echo) -> Result<Counts> {
        // A whole number of the batches in which buffers are reposted and sends are reaped.
        let (samples, mut attempts) = (bench.size(64, 5), 1..ATTEMPTS);
        loop {
            let command = |lab: &Lab| self.command(lab, echo);
            let mut scene = Scene::start(echo.protocol, bench.cores.server, command)?;
            let count = || match counting::count(&mut scene, samples) {
                Err(error) if error.is::<Stalled>() && attempts.next().is_some() => Ok(None),
                outcome => outcome.map(Some),
            };
            // A step is quickest when the program and its tracer share a core.
            if let Some(counts) = on_core(bench.cores.server, count)? {
                return Ok(counts);
            }
        }
    }
}

fn on_core<T: Send>(core: Core, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || {
        core.enter().map_err(|it| it.to_string())?;
        work().map_err(|it| it.to_string())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(pinned).join());
    Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let (vma, mut faults) = (bench.vma.as_deref().map(Stack::Vma), Vec::new());
    for (index, echo) in ECHOES.iter().enumerate() {
        let portable = (!bench.smoke || index == 0).then_some(Stack::Portable);
        for stack in [Some(Stack::Direct), portable, vma].into_iter().flatten() {
            let counts = stack.count(bench, echo)?;
            faults.extend(add(report, stack, echo, &counts));
        }
    }
    add(
        report,
        Stack::Floor,
        &ECHOES[1],
        &Stack::Floor.count(bench, &ECHOES[1])?,
    );
    if let Some(vma) = vma {
        ECHOES
            .iter()
            .try_for_each(|it| add_times(bench, report, it, vma))?;
    }
    match product().library.ends_with("release/libsidewire.so") && !faults.is_empty() {
        true => Err(faults.join("\n").into()),
        false => Ok(()),
    }
}

/// Says what is wrong, if the cost has grown.
fn add(report: &mut Report, stack: Stack<'_>, echo: &Echo, counts: &Counts) -> Option<String> {
    let (count, is_direct) = (counts.to_doorbell as f64, stack == Stack::Direct);
    let mut add = |measure: &str, figure: f64, target: Option<f64>| {
        let row = Row::new(measure, stack.name(), figure.round(), INSTRUCTIONS);
        report.add(match target.filter(|_| is_direct) {
            Some(target) => row.at_most(target),
            None => row,
        });
    };
    add(echo.name, count, Some(echo.target));
    if echo.name == ECHOES[0].name {
        add(
            "TCP's whole cycle, without empty polls",
            counts.cycle,
            Some(CYCLE_TARGET),
        );
        add(
            "an empty poll in TCP's `recv`",
            counts.empty_poll as f64,
            None,
        );
    }
    let name = format!("{}-{}", echo.name, stack.name())
        .to_lowercase()
        .replace(' ', "-");
    report.attach(&format!("{name}.txt"), counts.profile.clone());
    report.attach(&format!("{name}.trace"), counts.trace.clone());
    let (calls, before) = (counts.system_calls, echo.recorded);
    (is_direct && (count > before * MOST_GROWTH || calls > 0)).then(|| {
        format!(
            "{} takes {count} instructions and {calls} system calls, where {} records {before} and none:\n{}",
            echo.name,
            file!(),
            counts.profile
        )
    })
}

/// Only one server may spin at a time, so the others are stopped meanwhile.
fn add_times(bench: &Bench, report: &mut Report, echo: &Echo, vma: Stack<'_>) -> Result<()> {
    let floor = (echo.name == ECHOES[1].name).then_some(Stack::Floor);
    let stacks: Vec<_> = [vma, Stack::Direct].into_iter().chain(floor).collect();
    let start = |stack: &Stack<'_>| {
        // The adapter's thread stays on this core, and so never interrupts the server.
        let scene = on_core(bench.cores.peer, || {
            Scene::start(echo.protocol, bench.cores.server, |lab| {
                let mut command = stack.command(lab, echo);
                command.env(SHARED_RINGS, "1");
                command
            })
        })?;
        scene.server().process.signal(libc::SIGSTOP)?;
        Ok(RefCell::new(scene))
    };
    let scenes = stacks.iter().map(start).collect::<Result<Vec<_>>>()?;
    let take_turn = |scene: &RefCell<Scene>| {
        let scene = &mut *scene.borrow_mut();
        on_core(bench.cores.peer, || time(bench, scene))
    };
    let results = bench.in_turn(&scenes, take_turn)?;
    for (stack, rounds) in stacks.iter().zip(&results) {
        let (measure, name) = (format!("{}, p50", echo.name), stack.name());
        report.add(Row::new(
            &measure,
            name,
            rounds.median(|&it| it),
            Unit("ns"),
        ));
        if *stack == Stack::Direct {
            let ratio = rounds.ratio(&results[0], |&it| it);
            report.add(Row::new(
                format!("{measure} over VMA's"),
                name,
                ratio,
                Unit::RATIO,
            ));
        }
    }
    Ok(())
}

fn time(bench: &Bench, scene: &mut Scene) -> Result<f64> {
    scene.server().process.signal(libc::SIGCONT)?;
    let (start, mut times) = (std::time::Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < bench.turn {
        scene.hold_request()?;
        times.extend(scene.card().time_answer());
        scene.read_answer()?;
    }
    scene.check_bypass()?;
    scene.server().process.signal(libc::SIGSTOP)?;
    times.sort_unstable();
    Ok(times[times.len() / 2].as_nanos() as f64)
}
