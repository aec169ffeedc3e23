//! A queue whose first entry has a fixed place. A program that keeps up never has a second.

use crate::footprint::{self, Visit};
use std::collections::VecDeque;

pub(super) struct Queue<T> {
    /// `None` only if the rest is empty too.
    first: Option<T>,
    rest: VecDeque<T>,
}

impl<T: Copy> Queue<T> {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self {
            first: None,
            rest: VecDeque::with_capacity(capacity),
        }
    }

    pub(super) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<&T> {
        self.first.as_ref()
    }

    /// The value is made where it belongs.
    #[inline(always)]
    pub(super) fn push_back(&mut self, make: impl FnOnce() -> T) {
        match self.first {
            None => self.first = Some(make()),
            Some(_) => self.rest.push_back(make()),
        }
    }

    #[inline(always)]
    pub(super) fn drop_front(&mut self) {
        match self.rest.is_empty() {
            true => self.first = None,
            false => self.move_up(),
        }
    }

    #[inline(never)]
    fn move_up(&mut self) {
        self.first = self.rest.pop_front();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.first.iter().chain(&self.rest)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.first.iter_mut().chain(&mut self.rest)
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.first = self.first.filter(&mut keep);
        self.rest.retain(keep);
        if self.first.is_none() {
            self.drop_front();
        }
    }

    pub(super) fn visit(&self, visit: Visit) {
        footprint::queue(&self.rest, visit);
    }
}
