//! What nodes put into a checkpoint and get back from one.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::StateError;

/// A value that a checkpoint can hold.
///
/// Values are stored with [postcard](https://docs.rs/postcard), which records no field names. To
/// change a type later, make it an enum now and add a variant then.
pub trait State: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> State for T {}

/// The encoded values of one task, in the order in which it saved them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Values(Vec<ByteBuf>);

impl Values {
    pub(crate) fn push(&mut self, value: &impl Serialize) -> Result<(), StateError> {
        self.0.push(ByteBuf::from(postcard::to_stdvec(value).map_err(encoding)?));
        Ok(())
    }

    pub(crate) fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn decode<T: State>(&self) -> impl Iterator<Item = Result<T, StateError>> {
        self.0.iter().map(|bytes| match postcard::take_from_bytes(bytes).map_err(encoding)? {
            (value, []) => Ok(value),
            _ => Err(StateError::Encoding("the saved value is longer".to_owned())),
        })
    }
}

fn encoding(cause: postcard::Error) -> StateError {
    StateError::Encoding(cause.to_string())
}

/// One task's part of the checkpoint that is being taken.
#[derive(Debug)]
pub struct Snapshot {
    epoch: u64,
    pub(crate) values: Values,
}

impl Snapshot {
    pub(crate) fn new(epoch: u64) -> Self {
        Self { epoch, values: Values::default() }
    }

    /// The checkpoint's number. It starts at 1 and rises across restarts.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Adds a value. All values of one node must have the same type.
    pub fn put(&mut self, value: &impl Serialize) -> Result<(), StateError> {
        self.values.push(value)
    }
}

/// What a node's tasks saved in the last checkpoint. Empty for a new job.
///
/// The last run may have had another parallelism. Take [`Saved::share`] if any task may carry a
/// value on, and filter [`Saved::all`] with [`TaskContext::owns`](crate::TaskContext::owns) if
/// values belong to keys.
#[derive(Clone, Debug)]
pub struct Saved {
    tasks: Arc<Vec<Values>>,
    index: usize,
    parallelism: usize,
}

impl Saved {
    pub(crate) fn new(tasks: Arc<Vec<Values>>, index: usize, parallelism: usize) -> Self {
        Self { tasks, index, parallelism }
    }

    /// The values of every task.
    pub fn all<T: State>(&self) -> Result<Vec<T>, StateError> {
        self.tasks.iter().flat_map(Values::decode).collect()
    }

    /// This task's share. Every value goes to exactly one task, and the values of one earlier task
    /// stay together and in order.
    pub fn share<T: State>(&self) -> Result<Vec<T>, StateError> {
        let mine = self.tasks.iter().skip(self.index).step_by(self.parallelism);
        mine.flat_map(Values::decode).collect()
    }
}
