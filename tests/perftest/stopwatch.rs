//! Times a program from a receive completion to its next `post_send`, the device's own time left
//! out. It wraps a context's functions, so the program under it needs no hook.

use std::ffi::c_int;
use std::mem;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rdma_sys::{
    ibv_context, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_poll_cq_attr, ibv_qp, ibv_send_wr,
};

use crate::extended;

const MOST_LAPS: usize = 1 << 16;

type Create = unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex;
type Poll = unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int;
type Send = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

static CREATE: OnceLock<Create> = OnceLock::new();
static POLL: OnceLock<Poll> = OnceLock::new();
static SEND: OnceLock<Send> = OnceLock::new();
static WATCH: Mutex<Watch> = Mutex::new(Watch {
    lap: None,
    laps: Vec::new(),
});

struct Watch {
    /// The time so far, and when the program last had control back.
    lap: Option<(Duration, Instant)>,
    laps: Vec<Duration>,
}

fn watch() -> MutexGuard<'static, Watch> {
    WATCH.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watch {
    /// The lap's time up to `now`, less what reading the clock twice adds to it.
    fn stop(&mut self, now: Instant) -> Option<Duration> {
        let (so_far, since) = self.lap.take()?;
        let reading = Instant::now().elapsed();
        Some(so_far + (now - since).saturating_sub(reading))
    }
}

/// # Safety
/// The context is softnic's, and nothing has used it yet.
pub(crate) unsafe fn attach(context: *mut ibv_context) {
    watch().laps.reserve(MOST_LAPS);
    // SAFETY: softnic's contexts are extended ones, and nothing else uses this one's slots yet.
    unsafe {
        let create = (*extended(context)).create_cq_ex.replace(create_cq_ex);
        let send = (*context).ops.post_send.replace(post_send);
        CREATE.get_or_init(|| create.expect("softnic has this slot"));
        SEND.get_or_init(|| send.expect("softnic has this slot"));
    }
}

unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: softnic's own function gets its context and attributes, and gives null or a new queue.
    unsafe {
        let queue = CREATE.wait()(context, attributes);
        // sidewire gives only its receive queue a channel.
        if let Some(queue) = queue.as_mut().filter(|queue| !queue.channel.is_null()) {
            let poll = queue.start_poll.replace(start_poll);
            POLL.get_or_init(|| poll.expect("softnic has this slot"));
        }
        queue
    }
}

unsafe extern "C" fn start_poll(queue: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    let now = Instant::now();
    let mut watch = watch();
    let so_far = watch.stop(now);
    // SAFETY: `queue` is the softnic queue whose slot this was, and `attributes` is passed on as is.
    let code = unsafe { POLL.wait()(queue, attributes) };
    let so_far = if code == 0 {
        Some(Duration::ZERO)
    } else {
        so_far
    };
    watch.lap = so_far.map(|so_far| (so_far, Instant::now()));
    code
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    request: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let now = Instant::now();
    let mut watch = watch();
    let lap = watch.stop(now).filter(|_| watch.laps.len() < MOST_LAPS);
    watch.laps.extend(lap);
    // SAFETY: `pair` is of the softnic context whose slot this was, and the requests are unchanged.
    unsafe { SEND.wait()(pair, request, refused) }
}

/// The median of the laps since the last call, in nanoseconds, or 0 if there were none.
#[unsafe(no_mangle)]
extern "C" fn stopwatch_median() -> u64 {
    let mut laps = mem::replace(&mut watch().laps, Vec::with_capacity(MOST_LAPS));
    laps.sort_unstable();
    laps.get(laps.len() / 2)
        .map_or(0, |lap| lap.as_nanos() as u64)
}
