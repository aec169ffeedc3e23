//! Values under the keys of a slot map that is kept elsewhere.
//!
//! It does the job of `slotmap::SecondaryMap` where every packet looks something up. That one's
//! look-up compiles to nineteen instructions, and an echo through epoll makes seven.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use slotmap::{Key, KeyData};

struct Slot<V> {
    /// The key, or 0, which none is. It is 0 just when there is no value.
    key: u64,
    value: Option<V>,
}

pub struct Keyed<K, V> {
    slots: Vec<Slot<V>>,
    length: usize,
    keys: PhantomData<K>,
}

impl<K, V> Default for Keyed<K, V> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            length: 0,
            keys: PhantomData,
        }
    }
}

/// A key's number has its index in the lower half, and an odd generation in the upper.
#[inline(always)]
fn number_and_index(key: impl Key) -> (u64, usize) {
    let number = key.data().as_ffi() | 1 << 32;
    (number, number as u32 as usize)
}

impl<K: Key, V> Keyed<K, V> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn capacity(&self) -> usize {
        self.slots.capacity()
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline(always)]
    pub fn contains_key(&self, key: K) -> bool {
        self.get(key).is_some()
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        let (number, index) = number_and_index(key);
        if index >= self.slots.len() || self.slots[index].key != number {
            return None;
        }
        // SAFETY: the number is not 0, so there is a value.
        Some(unsafe { self.slots[index].value.as_ref().unwrap_unchecked() })
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        let (number, index) = number_and_index(key);
        if index >= self.slots.len() || self.slots[index].key != number {
            return None;
        }
        // SAFETY: as in `get`.
        Some(unsafe { self.slots[index].value.as_mut().unwrap_unchecked() })
    }

    /// Replaces what an earlier key of the same index has left, but not a later one. The null key takes
    /// no value.
    pub fn insert(&mut self, key: K, value: V) {
        if key.is_null() {
            return;
        }
        let (key, index) = number_and_index(key);
        if self.slots.len() <= index {
            (self.slots).resize_with(index + 1, || Slot {
                key: 0,
                value: None,
            });
        }
        let (there, value) = (self.slots[index].key, Some(value));
        if there != 0 && (key.wrapping_sub(there) as i64) < 0 {
            return;
        }
        self.length += usize::from(there == 0);
        self.slots[index] = Slot { key, value };
    }

    pub fn remove(&mut self, key: K) -> Option<V> {
        self.get(key)?;
        let slot = &mut self.slots[number_and_index(key).1];
        (slot.key, self.length) = (0, self.length - 1);
        slot.value.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        let slots = self.slots.iter();
        slots.filter_map(|it| Some((KeyData::from_ffi(it.key).into(), it.value.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (K, &mut V)> {
        let slots = self.slots.iter_mut();
        slots.filter_map(|it| Some((KeyData::from_ffi(it.key).into(), it.value.as_mut()?)))
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.iter().map(|it| it.0)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|it| it.1)
    }
}

impl<K: Key, V> Index<K> for Keyed<K, V> {
    type Output = V;

    #[inline(always)]
    fn index(&self, key: K) -> &V {
        self.get(key).expect("the key has a value")
    }
}

impl<K: Key, V> IndexMut<K> for Keyed<K, V> {
    #[inline(always)]
    fn index_mut(&mut self, key: K) -> &mut V {
        self.get_mut(key).expect("the key has a value")
    }
}

#[cfg(test)]
mod tests {
    use slotmap::{DefaultKey, SlotMap};

    use super::*;

    #[test]
    fn a_stale_key_names_nothing() {
        let (mut keys, mut values) = (SlotMap::new(), Keyed::default());
        let (old, other) = (keys.insert(()), keys.insert(()));
        values.insert(old, 'a');
        values.insert(other, 'b');
        keys.remove(old);
        let new = keys.insert(());
        assert_eq!(values.get(new), None);
        values.insert(new, 'c');
        values.insert(DefaultKey::null(), 'd');
        values.insert(old, 'e');
        assert_eq!((values.remove(old), values.len()), (None, 2));
        assert_eq!(Vec::from_iter(values.iter()), [(new, &'c'), (other, &'b')]);
        assert_eq!((values.remove(new), values.len()), (Some('c'), 1));
        assert_eq!(values.get_mut(new), None);
    }
}
