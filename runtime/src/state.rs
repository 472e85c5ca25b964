//! What nodes put into a checkpoint and get back from one.

mod shape;
pub(crate) mod versioned;

use std::any::type_name;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{StateError, lock};

/// A value that a checkpoint can hold.
///
/// Values are stored with [postcard](https://docs.rs/postcard), which records no field names. To
/// change a type, give the new one a [version](crate::Versioned).
///
/// A checkpoint reads each value back before it is stored, so a type that postcard cannot restore,
/// such as `serde_json::Value`, fails the job then and leaves the last checkpoint in place.
#[diagnostic::on_unimplemented(
    message = "a checkpoint cannot save `{Self}`",
    note = "derive serde's `Serialize` and `Deserialize` for your own type; on a stream of Arrow batches, call `chunks` first"
)]
pub trait State: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> State for T {}

/// The encoded values of one task, in the order in which it saved them. Each is its [`shape`] as a
/// little-endian u64, and then its postcard bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Values {
    encoded: Vec<ByteBuf>,
    /// True for values from a version 1 checkpoint, which stored no shapes.
    #[serde(skip)]
    pub lack_shapes: bool,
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
        self.encoded.is_empty()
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

fn encode(value: &impl Serialize) -> Result<ByteBuf, String> {
    let shape = shape::of(value).map_err(explain)?.digest().to_le_bytes().to_vec();
    Ok(postcard::to_extend(value, shape).map_err(explain)?.into())
}

fn decode<T: State>(bytes: &[u8], has_shape: bool) -> Result<T, String> {
    let (saved_shape, bytes) = match bytes.split_first_chunk() {
        Some((shape, rest)) if has_shape => (Some(u64::from_le_bytes(*shape)), rest),
        _ => (None, bytes),
    };
    let misfit = |how| format!("{how} `{}`", type_name::<T>());
    let problem = match postcard::take_from_bytes(bytes) {
        Ok((value, []))
            if saved_shape.is_none_or(|it| shape::of(&value).is_ok_and(|new| new.fits(it))) =>
        {
            return Ok(value);
        }
        Ok((_, [])) => {
            misfit("the saved value has other names, another order or other kinds of number than")
                + "; undo the change to the type, or make it in a `Versioned` one"
        }
        Ok(_) => misfit("the saved value is longer than"),
        Err(cause) => explain(cause),
    };
    versioned::read_untagged(bytes).ok_or(problem)
}

fn explain(cause: postcard::Error) -> String {
    versioned::PROBLEM.take().unwrap_or_else(|| match cause {
        postcard::Error::WontImplement => "it needs a self-describing format".to_owned(),
        other => other.to_string(),
    })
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
}

impl Saved {
    pub(crate) fn new(tasks: Arc<Vec<Values>>, index: usize, parallelism: usize) -> Self {
        Self { tasks, index, parallelism, types: RestoredTypes::default(), withheld: None }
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
        lock(&self.types.0).push(Values::check_restorable::<T>);
        tasks.flat_map(Values::decode).collect()
    }
}
