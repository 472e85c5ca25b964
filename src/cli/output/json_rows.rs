//! Rows as JSON Lines.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use blobflow::arrow::array::cast::AsArray;
use blobflow::arrow::array::{RecordBatch, StringArray};
use blobflow::runtime::TaskError;
use blobflow_blob::arrays;
use blobflow_shards::index;
use bytes::Bytes;

/// The bytes in the columns `blobs` become base64.
pub(crate) fn json_lines(rows: &RecordBatch, blobs: &[String]) -> Result<Bytes, TaskError> {
    let mut columns: Vec<_> = index::columns_of(rows).collect();
    for (field, values) in columns.iter_mut().filter(|it| blobs.contains(it.0.name())) {
        let all = arrays::elements(values).as_binary::<i64>().iter();
        let texts: StringArray = all.map(|bytes| Some(BASE64_STANDARD.encode(bytes?))).collect();
        *values = arrays::replace_elements(values, Arc::new(texts))?;
        *field = field.clone().with_data_type(values.data_type().clone());
    }
    index::json_lines(&columns)
}
