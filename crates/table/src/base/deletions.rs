//! Deletion vectors, which hide rows of an append table.
//!
//! A part's vector belongs to its [anchor](super::parts::anchor), and counts rows from that file's
//! first. In an index file it is an i32 size, a magic number, a Roaring bitmap and the CRC-32 of
//! those two.

use blobflow_runtime::BoxError;
use bytes::{Buf, BufMut};
use paimon::DataSplit;
use paimon::io::{FileIO, FileRead};
use roaring::{RoaringBitmap, RoaringTreemap};

use super::fault::damaged;
use super::parts;

/// The table option without which other engines show deleted rows.
pub(crate) const ENABLED: &str = "deletion-vectors.enabled";
const MAGIC: [u8; 4] = 1_581_511_376_u32.to_be_bytes();
/// That of a 64-bit bitmap, which Java writes under `deletion-vectors.bitmap64`.
const WIDE_MAGIC: [u8; 4] = 1_681_511_377_u32.to_le_bytes();

/// The positions of the part's deleted rows.
pub(crate) async fn of_part(io: &FileIO, part: &DataSplit) -> Result<RoaringBitmap, BoxError> {
    let anchor = parts::anchor(part).filter(|file| file.first_row_id.is_some());
    match anchor.and_then(|file| part.deletion_file_for_data_file(file)) {
        Some(vector) => read(io, vector.path(), vector.offset()).await,
        None => Ok(RoaringBitmap::new()),
    }
}

/// The vector at `offset` in an index file.
pub(crate) async fn read(io: &FileIO, path: &str, offset: i64) -> Result<RoaringBitmap, BoxError> {
    let input = io.new_input(path)?;
    let (file, start) = (input.reader().await?, offset.cast_unsigned().saturating_add(4));
    let size = file.read(start - 4..start).await?.try_get_u32()?;
    let end = start.saturating_add(u64::from(size) + 4);
    if end > input.metadata().await?.size {
        return Err(damaged(path));
    }
    decode(&file.read(start..end).await?).ok_or_else(|| damaged(path))
}

fn decode(bytes: &[u8]) -> Option<RoaringBitmap> {
    let (body, crc) = bytes.split_last_chunk()?;
    match body.split_first_chunk().filter(|_| crc32fast::hash(body).to_be_bytes() == *crc)? {
        (&MAGIC, bitmap) => RoaringBitmap::deserialize_from(bitmap).ok(),
        (&WIDE_MAGIC, bitmaps) => {
            let wide = RoaringTreemap::deserialize_from(bitmaps).ok()?;
            wide.iter().map(|position| u32::try_from(position).ok()).collect()
        }
        _ => None,
    }
}

/// Adds a vector to an index file's bytes, and gives its size as a manifest records it.
pub(crate) fn append(file: &mut Vec<u8>, mut positions: RoaringBitmap) -> Result<i32, BoxError> {
    positions.optimize();
    let mut body = MAGIC.to_vec();
    positions.serialize_into(&mut body)?;
    let size = i32::try_from(body.len())?;
    file.put_i32(size);
    file.put_slice(&body);
    file.put_u32(crc32fast::hash(&body));
    Ok(size)
}
