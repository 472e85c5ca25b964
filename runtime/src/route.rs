//! How records choose among the tasks of the next node.

use std::hash::{Hash, Hasher};

use crate::TaskError;

/// Decides which task of the next node receives each record.
///
/// Each sending task gets its own clone. `Router` has the usual ones.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot route a stream of `{T}`",
    note = "routers of rows need Arrow batches, which `into_batches` makes of structs; `Router::hash` and `Router::round_robin` take any record"
)]
pub trait Route<T>: Clone + Send + Sync + 'static {
    /// Moves `records` of task `sender` into `targets`, which has an empty list for each receiving
    /// task.
    fn route(
        &mut self,
        sender: usize,
        records: Vec<T>,
        targets: &mut [Vec<T>],
    ) -> Result<(), TaskError>;

    /// Which keys the receiving tasks may ask [`TaskContext::owns`](crate::TaskContext::owns) about.
    fn keys(&self) -> Keys {
        Keys::Any
    }
}

/// The kinds of key for which [`task_for_key`] agrees with a [`Route`]'s choice of task.
///
/// On restore, a task uses [`task_for_key`] to pick the keys whose state it keeps. If the route
/// disagreed, the task would keep state for records that go to another task.
///
/// [`task_for_key`]: crate::task_for_key
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keys {
    /// Any key. The program supplied the key function, so it knows the key's type.
    Any,
    /// Only byte strings, such as `[u8]` or `Vec<u8>`: the route hashes an encoding of the key.
    Bytes,
    /// No key: records with equal keys may go to different tasks.
    None,
}

impl Keys {
    /// Explains why `key` is not of this kind, or returns `None` if it is.
    pub(crate) fn mismatch(self, key: &impl Hash) -> Option<&'static str> {
        match self {
            Self::Bytes if Calls::of(key) != Calls::of(&[0_u8].as_slice()) => {
                Some("hashes its columns in another way")
            }
            Self::None => Some("does not route by key"),
            _ => None,
        }
    }
}

/// Records which `Hasher` methods a key calls. That tells a byte string from text or a number.
#[derive(Default, PartialEq)]
struct Calls(Vec<&'static str>);

impl Calls {
    fn of(key: &impl Hash) -> Self {
        let mut calls = Self::default();
        key.hash(&mut calls);
        calls
    }
}

impl Hasher for Calls {
    fn write(&mut self, _: &[u8]) {
        self.0.push("bytes");
    }

    fn write_usize(&mut self, _: usize) {
        self.0.push("length");
    }

    fn finish(&self) -> u64 {
        0
    }
}
