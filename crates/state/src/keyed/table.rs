//! The keys and values that a task has in memory. Each key keeps its slot until it is removed.

use std::hash::{BuildHasher, Hash};

use hashbrown::HashTable;

/// The changelog has the slot's present value.
pub(super) const LOGGED: u8 = 1;
/// The disk has the slot's present value.
pub(super) const STORED: u8 = 2;
/// The changelog has some value of the key, so removing it must be logged too.
pub(super) const KNOWN: u8 = 4;
/// Tells whether the key was logged before or since the last sweep began.
pub(super) const GENERATION: u8 = 8;

/// Separate arrays need no padding, and a hash table of slots has small gaps.
pub(super) struct Table<K, V> {
    index: HashTable<u32>,
    hasher: foldhash::fast::RandomState,
    keys: Vec<Option<K>>,
    values: Vec<Option<V>>,
    pub flags: Vec<u8>,
    free: Vec<u32>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        let (index, hasher, keys, values, flags, free) = Default::default();
        Self { index, hasher, keys, values, flags, free }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    pub(super) fn len(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub(super) fn find(&self, key: &K) -> Option<usize> {
        self.find_hashed(self.hasher.hash_one(key), key)
    }

    #[inline]
    fn find_hashed(&self, hash: u64, key: &K) -> Option<usize> {
        let is_key = |slot: &u32| self.keys[*slot as usize].as_ref() == Some(key);
        self.index.find(hash, is_key).map(|slot| *slot as usize)
    }

    /// The key's slot. A new key gets one with no value.
    #[inline]
    pub(super) fn slot(&mut self, key: K) -> usize {
        let hash = self.hasher.hash_one(&key);
        self.find_hashed(hash, &key).unwrap_or_else(|| self.add(hash, key))
    }

    #[inline(never)]
    fn add(&mut self, hash: u64, key: K) -> usize {
        if self.index.len() == self.index.capacity() {
            self.grow();
        }
        let slot = self.free.pop().unwrap_or_else(|| {
            self.keys.push(None);
            self.values.push(None);
            self.flags.push(0);
            u32::try_from(self.keys.len() - 1).expect("memory ends before the slots do")
        });
        (self.keys[slot as usize], self.flags[slot as usize]) = (Some(key), 0);
        self.index.insert_unique(hash, slot, |_| unreachable!("the index has room"));
        slot as usize
    }

    /// The index would grow by itself, but in its own order, with a cache miss for each key.
    fn grow(&mut self) {
        // Removed keys fill it too. Room for every slot keeps this pass over them rare.
        let capacity = self.keys.len().max(self.index.len() * 3 / 2 + 8);
        self.index = HashTable::new();
        self.index = HashTable::with_capacity(capacity);
        for (slot, key) in (0..).zip(&self.keys) {
            let Some(key) = key else { continue };
            let hash = self.hasher.hash_one(key);
            self.index.insert_unique(hash, slot, |_| unreachable!("the index has room"));
        }
    }

    pub(super) fn get(&self, slot: usize) -> Option<(&K, &V)> {
        self.keys.get(slot)?.as_ref().zip(self.values[slot].as_ref())
    }

    /// Marks the slot as changed.
    #[inline]
    pub(super) fn get_mut(&mut self, slot: usize) -> (&K, &mut Option<V>) {
        self.flags[slot] &= !(LOGGED | STORED);
        (self.keys[slot].as_ref().expect("the slot is taken"), &mut self.values[slot])
    }

    pub(super) fn remove(&mut self, slot: usize) -> (K, Option<V>) {
        let key = self.keys[slot].take().expect("the slot is taken");
        let found = self.index.find_entry(self.hasher.hash_one(&key), |it| *it as usize == slot);
        self.free.extend(found.map(|entry| entry.remove().0));
        self.flags[slot] = LOGGED | STORED;
        (key, self.values[slot].take())
    }

    pub(super) fn clear(&mut self) {
        self.index.clear();
        self.keys.clear();
        self.values.clear();
        self.flags.clear();
        self.free.clear();
    }
}
