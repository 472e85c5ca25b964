//! How records choose among the tasks of the next node.

use std::hash::Hash;

use crate::TaskError;

/// Deals the records of one task out to the tasks after an exchange.
///
/// Each sending task gets its own clone.
pub trait Route<T>: Clone + Send + Sync + 'static {
    /// Moves `records` of task `sender` into `targets`, which has an empty list for each receiving
    /// task.
    fn route(
        &mut self,
        sender: usize,
        records: Vec<T>,
        targets: &mut [Vec<T>],
    ) -> Result<(), TaskError>;
}

const KEY_HASHER: ahash::RandomState = ahash::RandomState::with_seeds(
    0x243f_6a88_85a3_08d3,
    0x1319_8a2e_0370_7344,
    0xa409_3822_299f_31d0,
    0x082e_fa98_ec4e_6c89,
);

/// The task, of `tasks`, that owns `key`.
///
/// The answer holds within one process. Save keys and not task numbers, and ask again on restore.
///
/// ```
/// use blobflow_runtime::task_for_key;
///
/// assert!(task_for_key(&"cat", 4) < 4);
/// assert_eq!(task_for_key(&"cat", 4), task_for_key(&"cat".to_owned(), 4));
/// ```
#[inline]
pub fn task_for_key(key: &impl Hash, tasks: usize) -> usize {
    // Scales the hash to the range without a division.
    ((u128::from(KEY_HASHER.hash_one(key)) * tasks as u128) >> 64) as usize
}
