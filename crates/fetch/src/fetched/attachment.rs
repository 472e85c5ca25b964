//! Bodies that come with their rows, as those of a folder or a tar do, so that no URL is asked.
//!
//! An input column named by [`field`] stands beside a column of URLs, or in its place. No dataset
//! stores it.

use std::sync::Arc;

use arrow_array::builder::{BinaryBuilder, LargeBinaryBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StringArray, StructArray, new_null_array};
use arrow_schema::{DataType, Field, Fields, Schema};
use blobflow_blob::{Descriptor, ErrorLine};
use bytes::Bytes;

use crate::base::{LinkError, Reason};
use crate::queue::Location;

const PREFIX: &str = "__body_for_";

/// What a row has in place of a fetch.
#[derive(Clone, Debug)]
pub enum Attachment {
    /// The body.
    Bytes(Bytes),
    /// Where the body lies among the job's inputs.
    Input(Descriptor),
    /// Why an earlier fetch gave none, as `CODE: detail`.
    Failed(String),
}

fn parts() -> Fields {
    let parts =
        [("bytes", DataType::LargeBinary), ("input", DataType::Binary), ("error", DataType::Utf8)];
    parts.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

/// The column of attachments that stands in for the column of URLs `source`.
pub fn field(source: &str) -> Field {
    Field::new(format!("{PREFIX}{}", source.to_lowercase()), DataType::Struct(parts()), true)
}

/// Whether the column of this name holds attachments.
pub fn is_column(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The source for which a column of attachments stands in.
pub fn source_of(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)
}

/// The indexes of such columns.
pub fn columns_in(schema: &Schema) -> impl Iterator<Item = usize> {
    (0..schema.fields().len()).filter(|at| is_column(schema.field(*at).name()))
}

/// Builds such a column.
pub fn column(all: &[Option<Attachment>]) -> ArrayRef {
    let size = |it: &Attachment| if let Attachment::Bytes(bytes) = it { bytes.len() } else { 0 };
    let mut bytes =
        LargeBinaryBuilder::with_capacity(all.len(), all.iter().flatten().map(size).sum());
    let (mut inputs, mut errors) = (BinaryBuilder::new(), StringBuilder::new());
    for one in all {
        let (body, input, error) = match one {
            Some(Attachment::Bytes(body)) => (Some(body), None, None),
            Some(Attachment::Input(place)) => (None, Some(place.to_bytes()), None),
            Some(Attachment::Failed(line)) => (None, None, Some(line)),
            None => (None, None, None),
        };
        bytes.append_option(body);
        inputs.append_option(input);
        errors.append_option(error);
    }
    let columns: Vec<ArrayRef> =
        vec![Arc::new(bytes.finish()), Arc::new(inputs.finish()), Arc::new(errors.finish())];
    Arc::new(StructArray::new(parts(), columns, Some(all.iter().map(Option::is_some).collect())))
}

/// Makes such a column of `LargeBinary` values, and copies none. `errors` say why others are NULL.
pub fn column_of_bytes(bytes: ArrayRef, errors: StringArray) -> ArrayRef {
    let is_present = (0..bytes.len()).map(|at| bytes.is_valid(at) || errors.is_valid(at)).collect();
    let inputs = new_null_array(&DataType::Binary, bytes.len());
    Arc::new(StructArray::new(parts(), vec![bytes, inputs, Arc::new(errors)], Some(is_present)))
}

/// `share` gives an element of an array of bytes.
pub(super) fn location(
    all: &StructArray,
    at: usize,
    share: impl Fn(&ArrayRef, usize) -> Bytes,
) -> Option<Location> {
    let [bytes, inputs, errors] = all.columns() else { return None };
    if bytes.is_valid(at) {
        return Some(Location::Attached(share(bytes, at)));
    }
    if inputs.is_valid(at) {
        return Some(match Descriptor::from_bytes(inputs.as_binary::<i32>().value(at)) {
            Ok(place) => Location::Input(place),
            Err(error) => Location::Malformed(error.to_string()),
        });
    }
    let line = ErrorLine::all_in(errors.as_string::<i32>().value(at)).next()?;
    let reason = Reason::ALL.iter().find(|reason| reason.as_str() == line.code);
    let detail = line.text.split_once(": ").map_or("", |(_, detail)| detail);
    Some(Location::Failed(LinkError::new(*reason.unwrap_or(&Reason::Unreadable), detail).into()))
}
