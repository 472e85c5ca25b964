//! Paimon's `.blob` files, its BLOB descriptors, the columns beside a BLOB, and takedowns.
//!
//! A [`BlobFileWriter`] appends a [`BlobValue`] for each row, and a [`BlobFileReader`] reads any row
//! back. Nothing here needs a running job.
//!
//! ```
//! use std::io::Cursor;
//! use blobflow_blob::{BlobFileReader, BlobFileWriter, BlobValue, Layout};
//!
//! let mut writer = BlobFileWriter::new(Vec::new());
//! writer.append(BlobValue::Scalar("first".into()))?;
//! writer.append(BlobValue::Null)?;
//! let file = writer.finish()?;
//!
//! let mut reader = BlobFileReader::open(Cursor::new(file))?;
//! assert_eq!(reader.read(0, Layout::Scalar)?, BlobValue::Scalar("first".into()));
//! assert_eq!(reader.read(1, Layout::Scalar)?, BlobValue::Null);
//! # Ok::<(), blobflow_blob::BlobError>(())
//! ```
//!
//! This is a part of `blobflow`. Only what that crate re-exports is stable.
//!
//! # Format
//!
//! Integers are little-endian. An *index* is a list of lengths, each stored as the zigzag varint of
//! its difference from the one before. A length of -1 is NULL, and -2 is a placeholder.
//!
//! | Thing | Bytes |
//! |---|---|
//! | File | records, index of their lengths, i32 index size, u8 version |
//! | Record | i32 magic, payload, i64 record length, u32 CRC-32 of the record's earlier bytes |
//! | ARRAY payload | i32 magic, u8 version, i32 count, elements, index, i32 index size |
//! | MAP payload | i32 magic, u8 version, i32 count, keys, values, both indexes, both i32 sizes |

pub mod arrays;
mod descriptor;
mod index;
mod place;
mod reader;
mod record_check;
pub mod side_column;
pub mod takedown;
#[cfg(test)]
mod tests;
mod value;
mod writer;

pub use descriptor::Descriptor;
pub use place::{Place, PlaceKind};
pub use reader::BlobFileReader;
pub use record_check::{RecordCheck, has_records};
pub use side_column::{ErrorLine, HASH_OPTION, SOURCE_OPTION, SideColumn, TRANSFORM_OPTION};
pub use takedown::Takedowns;
pub use value::{BlobValue, Layout};
pub use writer::BlobFileWriter;
pub use writer::{Record, file_ending};

/// The bytes that start a record.
pub const RECORD_MAGIC: [u8; 4] = 1_481_511_375_i32.to_le_bytes();
const ARRAY_MAGIC: [u8; 4] = 1_094_861_634_i32.to_le_bytes();
const MAP_MAGIC: [u8; 4] = 1_296_188_226_i32.to_le_bytes();
const VERSION: u8 = 1;
/// The size of a record's trailer, which holds its length (8 bytes) and its CRC (4).
pub const RECORD_TRAILER: u64 = 12;
/// The length that an index gives to a NULL.
pub const NULL: i64 = -1;
/// The length that an index gives to a row whose value is in an older file.
pub const PLACEHOLDER: i64 = -2;

/// Why a BLOB file or descriptor cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BlobError {
    /// The bytes are not what the format allows.
    #[error(
        "damaged BLOB data: {0}; restore the file, or erase the rows that `blobflow verify` lists"
    )]
    Corrupt(&'static str),
    /// The bytes are not a descriptor.
    #[error("not a Paimon BLOB descriptor: {0}")]
    NotADescriptor(&'static str),
    /// The file has fewer rows.
    #[error("row {0} is past the end of the BLOB file")]
    NoSuchRow(usize),
    /// The format cannot hold the value.
    #[error("a BLOB file cannot hold {0}")]
    Unrepresentable(&'static str),
    /// The file cannot be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
