//! EXIF as a JSON object.

use exif::{Field, In, Reader, Value};

/// Longer values are makers' private data or tables of offsets.
const LONGEST_VALUE: usize = 1024;

/// The main image's known tags by name, with their values as text. `None` if none can be read.
pub(crate) fn to_json(raw: &[u8]) -> Option<String> {
    let read = Reader::new().continue_on_error(true).read_raw(raw.to_vec());
    let exif = read.or_else(|error| error.distill_partial_result(drop)).ok()?;
    let is_known = |it: &&Field| it.ifd_num == In::PRIMARY && it.tag.description().is_some();
    let entries = exif.fields().filter(is_known).filter_map(|field| {
        let text = match &field.value {
            Value::Ascii(parts) => {
                String::from_utf8_lossy(&parts.join(&b' ')).trim_end().to_owned()
            }
            Value::Undefined(bytes, _) if bytes.len() > LONGEST_VALUE => return None,
            _ => field.display_value().to_string(),
        };
        (text.len() <= LONGEST_VALUE).then(|| (field.tag.to_string(), text.into()))
    });
    let object: serde_json::Map<_, _> = entries.collect();
    (!object.is_empty()).then(|| serde_json::Value::Object(object).to_string())
}
