//! Which task owns a key.

use std::hash::Hash;

const KEY_HASHER: ahash::RandomState = ahash::RandomState::with_seeds(
    0x243f_6a88_85a3_08d3,
    0x1319_8a2e_0370_7344,
    0xa409_3822_299f_31d0,
    0x082e_fa98_ec4e_6c89,
);

/// The task, of `tasks`, that owns `key`.
///
/// The result is stable only within one process. So save keys, not task numbers, and call this
/// again on restore.
///
/// ```
/// use blobflow_runtime::task_for_key;
///
/// assert!(task_for_key(&"cat", 4) < 4);
/// assert_eq!(task_for_key(&"cat", 4), task_for_key(&"cat".to_owned(), 4));
/// ```
#[inline]
pub fn task_for_key(key: &impl Hash, tasks: usize) -> usize {
    task_for_hash(hash_of(key), tasks)
}

#[inline]
pub(crate) fn hash_of(key: &impl Hash) -> u64 {
    KEY_HASHER.hash_one(key)
}

/// Scales the hash to the range without a division, so each task has one span of hashes.
#[inline]
pub(crate) fn task_for_hash(hash: u64, tasks: usize) -> usize {
    ((u128::from(hash) * tasks as u128) >> 64) as usize
}
