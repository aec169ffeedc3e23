//! Follows a server from each look at its completion queue to the doorbell that it then rings.

use std::ops::Range;
use std::sync::mpsc;

use sidewire_connectx::protocol::CONTEXTS;
use sidewire_tests::TIME_LIMIT;

use super::scene::Scene;
use super::stepper::{Next, Stepper};
use super::symbols::Mappings;
use crate::Result;
use crate::server::executable;

/// How often the server finds nothing before each request, as it does while one is on its way.
const EMPTY_POLLS: usize = 8;
/// These meet what was left from running at full speed.
const UNCOUNTED: usize = 3;
const MOST_STEPS_TO_A_POLL: usize = 200_000;
const COMPLETION: u64 = 64;

/// The addresses of the instructions that one echo executed.
#[derive(Default)]
struct Echo {
    to_doorbell: Vec<u64>,
    system_calls: usize,
    /// From the doorbell to the first poll, and from each poll to the next.
    afterwards: Vec<Vec<u64>>,
}

pub(super) struct Counts {
    /// The median.
    pub(super) to_doorbell: usize,
    pub(super) system_calls: usize,
    /// The mean from one completion to the next, less what each empty poll usually costs.
    pub(super) cycle: f64,
    pub(super) empty_poll: usize,
    /// Of the median echo.
    pub(super) profile: String,
    pub(super) trace: String,
}

/// Another thread may have been stopped with a lock, so a second try may succeed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Stalled(String);

struct Follower {
    stepper: Stepper,
    completions: Vec<Range<u64>>,
    device: Vec<Range<u64>>,
    /// The echo server's own code, which is not counted.
    program: Vec<Range<u64>>,
}

fn is_in(ranges: &[Range<u64>], address: Option<u64>) -> bool {
    address.is_some_and(|address| ranges.iter().any(|it| it.contains(&address)))
}

impl Follower {
    /// A poll reads an entry's last byte, which says whose it is.
    fn polled(&self, next: Next) -> Option<u64> {
        let is_last = |it: &u64| it % COMPLETION == COMPLETION - 1;
        (next.touches.filter(is_last)).filter(|&it| is_in(&self.completions, Some(it)))
    }

    /// Steps at least once, and stops ahead of the instruction that `ends` the stretch.
    fn follow(&mut self, ends: impl Fn(&Self, Next) -> bool) -> Result<(Vec<u64>, usize)> {
        let (mut addresses, mut system_calls) = (Vec::new(), 0);
        for count in 0..MOST_STEPS_TO_A_POLL {
            let next = self.stepper.next()?;
            if count > 0 && ends(self, next) {
                return Ok((addresses, system_calls));
            }
            if next.system_call == Some(libc::SYS_futex) {
                return Err(Stalled("the server waits for a thread that is held".into()).into());
            }
            system_calls += usize::from(next.system_call.is_some());
            addresses.extend((!is_in(&self.program, Some(next.address))).then_some(next.address));
            self.stepper.step()?;
        }
        Err(Stalled("the server neither polls nor answers".into()).into())
    }

    /// Starts and ends just ahead of a poll.
    fn echo(&mut self, scene: &mut Scene) -> Result<Echo> {
        let next = self.stepper.next()?;
        let taken = self.polled(next);
        scene.hold_request()?;
        scene.card().admit();
        let (to_doorbell, system_calls) =
            self.follow(|it, next| is_in(&it.device, next.touches))?;
        let is_poll = |it: &Self, next| it.polled(next).is_some_and(|entry| Some(entry) != taken);
        let afterwards = (0..=EMPTY_POLLS).map(|_| Ok(self.follow(is_poll)?.0));
        let afterwards = afterwards.collect::<Result<_>>()?;
        scene.read_answer()?;
        Ok(Echo {
            to_doorbell,
            system_calls,
            afterwards,
        })
    }
}

fn catch_polling(scene: &Scene, mappings: &Mappings) -> Result<Follower> {
    let program = executable().to_string_lossy().into_owned();
    let mut follower = Follower {
        stepper: Stepper::attach(scene.server().process.id(), mappings)?,
        completions: (scene.card().receive_queues().into_iter().map(|it| it.1)).collect(),
        device: mappings.ranges(CONTEXTS).collect(),
        program: mappings.ranges(&program).collect(),
    };
    for _ in 0..EMPTY_POLLS {
        follower.follow(|it, next| it.polled(next).is_some())?;
    }
    Ok(follower)
}

/// A step into a call that blocks would never end. So the server is killed unless this is dropped in time.
fn watchdog(process: u32) -> mpsc::Sender<()> {
    let (sender, dropped) = mpsc::channel();
    std::thread::spawn(move || {
        if dropped.recv_timeout(TIME_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            // SAFETY: the call takes no pointer, and the process is our own child.
            unsafe { libc::kill(process as i32, libc::SIGKILL) };
        }
    });
    sender
}

pub(super) fn count(scene: &mut Scene, samples: usize) -> Result<Counts> {
    let mappings = Mappings::of(scene.server().process.id())?;
    let _watchdog = watchdog(scene.server().process.id());
    let mut follower = catch_polling(scene, &mappings).map_err(|it| Stalled(it.to_string()))?;
    let echoes = (0..UNCOUNTED + samples).map(|_| follower.echo(scene));
    let mut echoes = echoes.collect::<Result<Vec<_>>>()?.split_off(UNCOUNTED);
    scene.check_bypass()?;
    let polls = echoes.iter().flat_map(|it| &it.afterwards[1..]);
    let mut polls: Vec<_> = polls.map(Vec::len).collect();
    polls.sort_unstable();
    let empty_poll = polls[polls.len() / 2];
    let whole =
        |it: &Echo| it.to_doorbell.len() + it.afterwards.iter().map(Vec::len).sum::<usize>();
    let mean = echoes.iter().map(whole).sum::<usize>() as f64 / samples as f64;
    echoes.sort_by_key(|it| (it.to_doorbell.len(), whole(it)));
    let median = &echoes[samples / 2];
    let stretches = [&median.to_doorbell].into_iter().chain(&median.afterwards);
    Ok(Counts {
        to_doorbell: median.to_doorbell.len(),
        system_calls: median.system_calls,
        cycle: mean - (EMPTY_POLLS * empty_poll) as f64,
        empty_poll,
        profile: mappings.profile(&median.to_doorbell),
        trace: (stretches.map(|it| mappings.list(it)).collect::<Vec<_>>()).join("\n"),
    })
}
