//! BLOBs in a primary-key table: rows hold descriptors that point into `.managed.blob` files, which
//! Paimon calls packs.
//!
//! The `paimon` crate would copy every BLOB into new packs. Ours are written already, so the crate
//! gets a schema in which descriptors are plain bytes, and the sink writes the sidecar file itself.

use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::arrays;
use blobflow_columns::batch::cast_strictly;
use blobflow_runtime::TaskError;
use blobflow_table::{Table, holds_blobs};
use bytes::BufMut;
use paimon::arrow::{arrow_to_paimon_type, build_target_arrow_schema};

/// The positions of the BLOB columns whose bytes lie in packs.
pub(super) fn packed_columns(table: &paimon::Table) -> Vec<usize> {
    let (fields, references) =
        (table.schema().fields(), table.schema().core_options().blob_descriptor_fields());
    let is_packed = |at: &usize| {
        holds_blobs(fields[*at].data_type()) && !references.contains(fields[*at].name())
    };
    (0..fields.len()).filter(is_packed).collect()
}

pub(super) fn plain_table(
    address: &Table,
    table: &paimon::Table,
) -> Result<paimon::Table, TaskError> {
    let stored = build_target_arrow_schema(table.schema().fields())?;
    let mut schema = serde_json::to_value(table.schema())?;
    for index in packed_columns(table) {
        let field = stored.field(index);
        let plain = arrays::with_elements(field, DataType::Binary);
        schema["fields"][index]["type"] =
            serde_json::to_value(arrow_to_paimon_type(&plain, true)?)?;
        schema["options"][format!("fields.{}.stats-mode", field.name())] = "none".into();
    }
    Ok(address.with_schema(serde_json::from_str(&schema.to_string())?)?)
}

/// `stored` has all of the table's columns.
pub(super) fn plain_rows(
    table: &paimon::Table,
    stored: &RecordBatch,
) -> Result<RecordBatch, TaskError> {
    let (mut fields, mut columns) = (stored.schema().fields().to_vec(), stored.columns().to_vec());
    for index in packed_columns(table) {
        let plain = arrays::with_elements(&fields[index], DataType::Binary);
        columns[index] = cast_strictly(&columns[index], &plain)?;
        fields[index] = Field::new(fields[index].name(), plain, true).into();
    }
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}

/// Encodes the sidecar that tells Paimon's clean-up which packs a data file needs. Big-endian: i32
/// magic, u8 version, i32 count, each pack's folder and name in order, and the CRC-32 of all after
/// the magic.
pub(super) fn sidecar(mut packs: Vec<&Path>) -> Vec<u8> {
    packs.sort();
    let mut bytes = Vec::from(*b"PBLR\x01");
    bytes.put_u32(packs.len() as u32);
    for pack in packs {
        put_java_text(&mut bytes, &pack.parent().unwrap_or(pack).to_string_lossy());
        put_java_text(&mut bytes, &pack.file_name().unwrap_or_default().to_string_lossy());
    }
    bytes.put_u32(crc32fast::hash(&bytes[4..]));
    bytes
}

/// Java's `writeUTF`, which encodes each UTF-16 unit by itself. A path has no NUL.
fn put_java_text(bytes: &mut Vec<u8>, text: &str) {
    let mut encoded = Vec::new();
    for unit in text.encode_utf16() {
        let six_bits = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            ..0x80 => encoded.push(unit as u8),
            0x80..0x800 => encoded.extend([0xc0 | (unit >> 6) as u8, six_bits(0)]),
            _ => encoded.extend([0xe0 | (unit >> 12) as u8, six_bits(6), six_bits(0)]),
        }
    }
    bytes.put_u16(encoded.len() as u16);
    bytes.extend(encoded);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_has_paimons_bytes() {
        let bytes = sidecar(vec![Path::new("/é😀/p")]);
        let body = b"\x01\0\0\0\x01\0\x09/\xc3\xa9\xed\xa0\xbd\xed\xb8\x80\0\x01p";
        let crc = crc32fast::hash(body).to_be_bytes();
        assert_eq!(bytes, [&0x5042_4C52_u32.to_be_bytes()[..], body, &crc].concat());
    }
}
