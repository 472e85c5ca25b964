//! A saved value: the digest of its shape as a little-endian u64, and then its postcard bytes.

mod shape;
pub(crate) mod versioned;

use std::any::type_name;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::Error;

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

/// The error says what is wrong with the value.
pub fn encode(value: &impl Serialize) -> Result<ByteBuf, String> {
    let shape = shape::of(value).map_err(explain)?.digest().to_le_bytes().to_vec();
    Ok(postcard::to_extend(value, shape).map_err(explain)?.into())
}

/// Checkpoints of version 1 stored no shapes. The error says how the bytes do not fit.
pub fn decode<T: State>(bytes: &[u8], has_shape: bool) -> Result<T, String> {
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

/// Encodes a `Vec` as one saved value, an element at a time.
#[derive(Clone, Default)]
pub(crate) struct ListEncoder {
    len: usize,
    shape: shape::Shape,
    elements: Vec<u8>,
}

fn fault(cause: postcard::Error) -> Error {
    Error::Encoding(explain(cause))
}

impl ListEncoder {
    /// Returns the element's size.
    pub(crate) fn push(&mut self, element: &impl Serialize) -> Result<usize, Error> {
        let before = self.elements.len();
        shape::add(&mut self.shape, element).map_err(fault)?;
        postcard::to_io(element, &mut self.elements).map_err(fault)?;
        self.len += 1;
        Ok(self.elements.len() - before)
    }

    /// Gives nothing for an empty list, and fails if a restore as `Vec<T>` would.
    pub(crate) fn finish<T: State>(self) -> Result<Option<ByteBuf>, Error> {
        if self.len == 0 {
            return Ok(None);
        }
        let head = postcard::to_extend(&self.len, self.shape.digest().to_le_bytes().to_vec());
        let bytes = [head.map_err(fault)?, self.elements].concat();
        decode::<Vec<T>>(&bytes, true).map_err(|it| Error::Unrestorable(type_name::<T>(), it))?;
        Ok(Some(bytes.into()))
    }
}
