//! What nodes put into a checkpoint and get back from one.

use std::any::type_name;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use blobflow_state::Log;
use blobflow_state::encoding::{decode, encode};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{State, StateError, lock};

/// The encoded values of one task, in the order in which it saved them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Values {
    encoded: Vec<ByteBuf>,
    /// True for values from a version 1 checkpoint, which stored no shapes.
    #[serde(skip)]
    pub lack_shapes: bool,
    /// The task's keyed state, which a checkpoint stores after all values.
    #[serde(skip)]
    pub log: Option<Log>,
}

impl Values {
    pub(crate) fn push(&mut self, value: &impl Serialize) -> Result<(), StateError> {
        self.encoded.push(encode(value).map_err(StateError::Encoding)?);
        Ok(())
    }

    pub(crate) fn extend(&mut self, more: Self) {
        self.encoded.extend(more.encoded);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.encoded.is_empty() && self.log.is_none()
    }

    pub(crate) fn size(&self) -> u64 {
        let values = self.encoded.iter().map(|it| it.len() as u64);
        values.chain(self.log.as_ref().map(Log::size)).sum()
    }

    pub(crate) fn decode<T: State>(&self) -> impl Iterator<Item = Result<T, StateError>> {
        self.encoded.iter().map(|it| decode(it, !self.lack_shapes).map_err(StateError::Encoding))
    }

    /// Fails if a restore as `T` would.
    pub(crate) fn check_restorable<T: State>(&self) -> Result<(), StateError> {
        self.decode::<T>().try_for_each(|value| value.map(drop)).map_err(|error| {
            let StateError::Encoding(cause) = error else { return error };
            StateError::Unrestorable { type_name: type_name::<T>(), cause }
        })
    }
}

type Check = fn(&Values) -> Result<(), StateError>;

/// The types that a node has used to read its saved state. [`Snapshot::put`] accepts anything that
/// serializes, so each new value is test-decoded as these types before it is stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct RestoredTypes(Arc<Mutex<Vec<Check>>>);

impl RestoredTypes {
    /// Passes if `values` decode as any one of the types. A node that migrates its state reads
    /// several.
    pub(crate) fn check(&self, values: &Values) -> Result<(), StateError> {
        let checks = lock(&self.0).clone();
        let mut first_error = None;
        for check in checks {
            let Err(error) = check(values) else { return Ok(()) };
            first_error.get_or_insert(error);
        }
        first_error.map_or(Ok(()), Err)
    }
}

/// One task's part of the checkpoint that is being taken.
#[derive(Debug)]
pub struct Snapshot {
    epoch: u64,
    pub(crate) is_savepoint: bool,
    pub(crate) values: Values,
}

impl Snapshot {
    pub(crate) fn new(epoch: u64) -> Self {
        Self { epoch, is_savepoint: false, values: Values::default() }
    }

    /// The checkpoint's number. It starts at 1 and rises across restarts.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Tells a sink's writer that the checkpoint is for a savepoint. It should then complete any
    /// output that it keeps open, which another job could not go on with.
    pub fn is_savepoint(&self) -> bool {
        self.is_savepoint
    }

    /// Adds a value. All values of one node must have the same type. A node that puts none can be
    /// removed from the job.
    pub fn put(&mut self, value: &impl Serialize) -> Result<(), StateError> {
        self.values.push(value)
    }
}

/// What a node's tasks saved in the last checkpoint. Empty for a new job.
///
/// The last run may have had a different parallelism. Use [`Saved::share`] if any task can take
/// over any value. If values belong to keys, filter [`Saved::all`] with
/// [`TaskContext::owns`](crate::TaskContext::owns).
#[derive(Clone, Debug)]
pub struct Saved {
    pub(crate) tasks: Arc<Vec<Values>>,
    pub(crate) index: usize,
    pub(crate) parallelism: usize,
    pub(crate) types: RestoredTypes,
    /// The checkpoint, if this user may not read it.
    pub(crate) withheld: Option<PathBuf>,
    /// Whether keyed state is among it that the node has not restored.
    has_logs: bool,
}

impl Saved {
    pub(crate) fn new(tasks: Arc<Vec<Values>>, index: usize, parallelism: usize) -> Self {
        let (has_logs, types) = (tasks.iter().any(|it| it.log.is_some()), RestoredTypes::default());
        Self { tasks, index, parallelism, types, withheld: None, has_logs }
    }

    pub(crate) fn without_logs(&self) -> Self {
        Self { has_logs: false, ..self.clone() }
    }

    /// Moves the values out, so that their memory is freed once every task has opened.
    pub(crate) fn take(&mut self) -> Self {
        Self { tasks: std::mem::take(&mut self.tasks), ..self.clone() }
    }

    /// The values of every task.
    pub fn all<T: State>(&self) -> Result<Vec<T>, StateError> {
        self.decode(self.tasks.iter())
    }

    /// This task's share. Every value goes to exactly one task, and the values of one earlier task
    /// stay together and in order.
    pub fn share<T: State>(&self) -> Result<Vec<T>, StateError> {
        self.decode(self.tasks.iter().skip(self.index).step_by(self.parallelism))
    }

    fn decode<'a, T: State>(
        &self,
        tasks: impl Iterator<Item = &'a Values>,
    ) -> Result<Vec<T>, StateError> {
        if let Some(path) = &self.withheld {
            return Err(StateError::io(path)(ErrorKind::PermissionDenied.into()));
        }
        if self.has_logs {
            return Err(StateError::Encoding("it was saved as keyed state".to_owned()));
        }
        lock(&self.types.0).push(Values::check_restorable::<T>);
        tasks.flat_map(Values::decode).collect()
    }
}
