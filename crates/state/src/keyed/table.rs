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

/// The entries lie side by side, so the hash table's gaps take 5 bytes each and not a whole entry.
pub(super) struct Table<K, V> {
    index: HashTable<u32>,
    hasher: foldhash::fast::RandomState,
    pub entries: Vec<Option<(K, V)>>,
    pub flags: Vec<u8>,
    free: Vec<u32>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        let (index, hasher, entries, flags, free) = Default::default();
        Self { index, hasher, entries, flags, free }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    pub(super) fn len(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub(super) fn find(&self, key: &K) -> Option<usize> {
        let is_key = |slot: &u32| self.get(*slot as usize).is_some_and(|(it, _)| it == key);
        self.index.find(self.hasher.hash_one(key), is_key).map(|slot| *slot as usize)
    }

    #[inline]
    pub(super) fn get(&self, slot: usize) -> Option<&(K, V)> {
        self.entries.get(slot)?.as_ref()
    }

    /// The key must be new. Returns its slot.
    #[inline(never)]
    pub(super) fn add(&mut self, key: K, value: V) -> usize {
        if self.index.len() == self.index.capacity() {
            self.grow();
        }
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.flags.push(0);
            u32::try_from(self.flags.len() - 1).expect("memory ends before the slots do")
        });
        let hash = self.hasher.hash_one(&key);
        self.index.insert_unique(hash, slot, |_| unreachable!("the index has room"));
        (self.entries[slot as usize], self.flags[slot as usize]) = (Some((key, value)), 0);
        slot as usize
    }

    /// The index would grow by itself, but in its own order, with a cache miss for each key.
    fn grow(&mut self) {
        // Removed keys fill it too. Room for every slot keeps this pass over them rare.
        let capacity = self.entries.len().max(self.index.len() * 3 / 2 + 8);
        // Freed first, so that both are never in memory at once.
        self.index = HashTable::new();
        self.index = HashTable::with_capacity(capacity);
        for (slot, entry) in (0..).zip(&self.entries) {
            let Some((key, _)) = entry else { continue };
            let hash = self.hasher.hash_one(key);
            self.index.insert_unique(hash, slot, |_| unreachable!("the index has room"));
        }
    }

    /// Frees a slot whose entry has been taken.
    pub(super) fn release(&mut self, slot: usize, key: &K) {
        let found = self.index.find_entry(self.hasher.hash_one(key), |it| *it as usize == slot);
        self.free.extend(found.map(|entry| entry.remove().0));
        self.flags[slot] = LOGGED | STORED;
    }

    pub(super) fn clear(&mut self) {
        self.index.clear();
        self.entries.clear();
        self.flags.clear();
        self.free.clear();
    }
}
