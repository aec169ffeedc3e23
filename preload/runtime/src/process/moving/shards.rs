//! Giving threads their shards, and what the process does to all of those at once.

use sidewire_control::Reason;
use sidewire_engine::{Engine, SocketKey};
use sidewire_network::Changes;
use sidewire_stack::Stack;
use sidewire_sys::kernel;

use crate::placement;
use crate::process::Process;
use crate::shard::{self, Guard, Shard};
use crate::table::{HOME, MOST_SHARDS};
use crate::thread::Thread;

impl Process {
    /// Gives the thread a shard with a queue on every device, if it can, for the socket `mover`.
    pub(super) fn equip(&mut self, thread: &Thread, mover: SocketKey) -> Result<usize, Reason> {
        let number = match thread.shard() {
            Some(number) => number,
            None => self.choose_shard(thread.id(), mover)?,
        };
        let add = |interface: &_, queue| Guard::other(number).engine.links.add(interface, queue);
        self.slowly(Some(mover), |network, engine| {
            network.open_queues(engine, number, add)
        })?;
        thread.give_shard(number);
        let mut shard = Guard::other(number);
        shard.engine.links.follow(&self.engine.links);
        shard.engine.sleepers.wake(u64::MAX);
        sidewire_engine::service::nudge();
        Ok(number)
    }

    /// A shard whose thread has ended, or else a new one, or else that with the fewest sockets.
    fn choose_shard(&mut self, thread: u32, mover: SocketKey) -> Result<usize, Reason> {
        let threads = &mut self.others.threads;
        if let Some(free) = threads
            .iter()
            .position(|&it| it == thread || !kernel::has_thread(it as i32))
        {
            threads[free] = thread;
            return Ok(free + 1);
        }
        let (number, most) = (
            threads.len() + 1,
            placement::processors().min(MOST_SHARDS - 1),
        );
        if number > most {
            self.others.obstacle = Some(format!("the process may use only {most} processors"));
            let sockets =
                |&number: &usize| self.others.away().filter(|it| it.shard == number).count();
            return Ok((1..number).min_by_key(sockets).unwrap_or(HOME));
        }
        self.check_memory()?;
        let mut stack = Stack::new(self.engine.stack.config().clone(), self.engine.now);
        // It answers nothing that is not its own, such as the last frames of a socket that has left.
        stack.divert_strays(true);
        let mut links = self.network.further_links()?;
        let add = |interface: &_, queue| links.add(interface, queue);
        self.slowly(Some(mover), |network, engine| {
            network.open_queues(engine, number, add)
        })
        .inspect_err(|_| self.network.forget_queues(number))?;
        let shard = Shard::new(number, Engine::new(stack, links, shard::activity(number)));
        // SAFETY: a `Process` is reached only under the home lock, and the shard is never freed.
        unsafe { shard::install(number, Box::into_raw(Box::new(shard))) };
        self.others.threads.push(thread);
        Ok(number)
    }

    pub(in crate::process) fn tell_others(&mut self, changes: &Changes) {
        if changes.has_new_links() {
            self.bring_all_home();
            self.close_stale_queues();
        }
        if changes.concern_other_engines() {
            self.others.each(|shard| {
                shard.engine.links.follow(&self.home.engine.links);
                shard.engine.now = self.home.engine.now.max(shard.engine.now);
                changes.tell(&mut shard.engine);
                shard.engine.transmit();
                shard.dispatch();
            });
        }
    }

    /// Closes the other shards' queues on devices that have been closed. Every socket is at home.
    pub(in crate::process) fn close_stale_queues(&mut self) {
        self.others.each(|shard| {
            for interface in shard.engine.links.interfaces() {
                if !self.network.has_queue(shard.number(), interface) {
                    shard.engine.recall_sleepers();
                    shard.engine.links.remove(interface);
                }
            }
        });
    }

    /// Does `work` while no thread is using the numbers of our descriptors.
    pub(crate) fn while_all_are_still<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let mut others: Vec<Guard> = (1..self.shard_count()).map(Guard::other).collect();
        others
            .iter_mut()
            .for_each(|it| it.engine.sleepers.wake(u64::MAX));
        self.engine.recall_sleepers();
        others.iter_mut().for_each(|it| it.engine.recall_sleepers());
        work()
    }
}
