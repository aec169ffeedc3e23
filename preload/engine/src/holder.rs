//! Slow work in the middle of an engine's lock.

use std::ops::{Deref, DerefMut};

use crate::Engine;

/// An engine whose lock is held, and can be *lent*: given up while the holder does slow work.
pub trait Holder {
    fn engine(&self) -> &Engine;

    fn engine_mut(&mut self) -> &mut Engine;

    /// Calls `work` once.
    fn lend_during(&mut self, work: &mut dyn FnMut());
}

/// For work that has to keep the lock.
impl Holder for Engine {
    fn engine(&self) -> &Engine {
        self
    }

    fn engine_mut(&mut self) -> &mut Engine {
        self
    }

    fn lend_during(&mut self, work: &mut dyn FnMut()) {
        work();
    }
}

impl dyn Holder + '_ {
    /// Meanwhile other threads may drive the engine, and read and write its open connections and UDP
    /// sockets. They can make, change or end none.
    pub fn lend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.lend_during(&mut || result = work.take().map(|work| work()));
        result.expect("a holder does the work")
    }
}

impl Deref for dyn Holder + '_ {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine()
    }
}

impl DerefMut for dyn Holder + '_ {
    fn deref_mut(&mut self) -> &mut Engine {
        self.engine_mut()
    }
}
