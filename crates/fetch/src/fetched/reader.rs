//! Reads an Arrow column of URLs, descriptors or bytes into the elements to fetch for each row.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_buffer::Buffer;
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, DataType, Field};
use blobflow_blob::takedown::trim_invisible;
use blobflow_blob::{BlobValue, Descriptor, arrays};
use blobflow_columns::batch::cast_strictly;
use bytes::Bytes;

use super::attachment;
use crate::queue::{Element, Location};

/// Reads one column's values.
#[derive(Clone, Debug)]
pub struct ColumnReader {
    /// The column is cast to this, whose elements are `Utf8`, `LargeBinary` or attachments.
    data_type: DataType,
    key_type: Option<Arc<DataType>>,
    inline: bool,
}

impl ColumnReader {
    /// Reads `source` into the layout and keys of `target`. With `inline` the elements are the
    /// bytes themselves. Otherwise text is a URL and binary is a descriptor: nothing is guessed.
    pub fn new(source: &Field, target: &Field, inline: bool) -> Result<Self, String> {
        let ((layout, _, element), (wanted, key_type, _)) =
            (arrays::shape(source), arrays::shape(target));
        let element = match element.data_type() {
            DataType::Dictionary(_, values) => values,
            plain => plain,
        };
        let is_text = element.is_string() || element.is_null();
        let is_attached = attachment::is_column(source.name());
        if !is_text && !element.is_binary() && !is_attached {
            let expected = if inline { "bytes" } else { "URLs or descriptors" };
            return Err(format!("it holds {}, not {expected}", source.data_type()));
        }
        if layout != wanted {
            return Err(format!(
                "its layout is {layout:?} and `{}`'s is {wanted:?}",
                target.name()
            ));
        }
        if let Some(key) = key_type.filter(|key| !arrays::is_key_type(key)) {
            return Err(format!("Paimon has no MAP of BLOBs with {key} keys"));
        }
        let element = match is_text && !inline {
            _ if is_attached => attachment::field("").data_type().clone(),
            true => DataType::Utf8,
            false => DataType::LargeBinary,
        };
        let data_type = arrays::with_elements(target, element);
        Ok(Self { data_type, key_type: key_type.cloned().map(Arc::new), inline })
    }

    /// Each row's value. A NULL or blank URL is NULL.
    pub fn read(&self, column: &ArrayRef) -> Result<Vec<BlobValue<Element>>, ArrowError> {
        let column = cast_strictly(column, &self.data_type)?;
        let elements = arrays::elements(&column);
        let read_row = |row| {
            let positions = arrays::positions(&column, row)?;
            let labels = self.labels(&positions)?;
            Ok(positions.filter_map(|nth, at| {
                let label = labels.get(nth).cloned();
                Some(Element::new(self.location(elements, at)?, label))
            }))
        };
        (0..column.len()).map(read_row).collect()
    }

    fn location(&self, elements: &ArrayRef, at: usize) -> Option<Location> {
        if let Some(urls) = elements.as_string_opt::<i32>() {
            let url = trim_invisible(urls.value(at));
            return (!url.is_empty()).then(|| Location::Url(url.to_owned()));
        }
        if let Some(attachments) = elements.as_struct_opt() {
            return attachment::location(attachments, at, shared);
        }
        Some(if self.inline {
            Location::Inline(shared(elements, at))
        } else {
            match Descriptor::from_bytes(elements.as_binary::<i64>().value(at)) {
                Ok(descriptor) => Location::Descriptor(descriptor),
                Err(error) => Location::Malformed(error.to_string()),
            }
        })
    }

    /// What the error column calls each element of a collection.
    fn labels(&self, value: &BlobValue<usize>) -> Result<Vec<Box<str>>, ArrowError> {
        let (entries, key_type) = match (value, &self.key_type) {
            (BlobValue::Map(entries), Some(key_type)) => (entries, key_type),
            (BlobValue::Array(all), _) => {
                return Ok((0..all.len()).map(|nth| nth.to_string().into()).collect());
            }
            _ => return Ok(Vec::new()),
        };
        let keys: Vec<_> = entries.iter().map(|it| it.0.as_deref().unwrap_or_default()).collect();
        let shown = arrays::decode_keys(&keys, key_type)?;
        let mut seen = std::collections::HashSet::new();
        let label = |nth| match array_value_to_string(&shown, nth)? {
            key if seen.insert(keys[nth]) => Ok(format!("{key:?}").into()),
            key => {
                Err(ArrowError::InvalidArgumentError(format!("a MAP has the key {key:?} twice")))
            }
        };
        (0..keys.len()).map(label).collect()
    }
}

/// One `LargeBinary` value, which is not copied.
fn shared(values: &ArrayRef, at: usize) -> Bytes {
    let binary = values.as_binary::<i64>();
    let start = binary.value_offsets()[at] as usize;
    Bytes::from_owner(ArrowBytes(binary.values().slice_with_length(start, binary.value(at).len())))
}

struct ArrowBytes(Buffer);

impl AsRef<[u8]> for ArrowBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
