//! Where a BLOB's bytes lie, in a form that is small enough to keep for every row of a dataset.

use std::sync::Arc;

use arrow_array::builder::LargeBinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::ArrowError;
use bytes::Buf;

use crate::arrays;

/// The bytes of a place without its name.
const FIXED: usize = 25;

/// A range of one of a dataset's files, which the dataset numbers. It is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place<'a> {
    /// The file's number.
    pub file: u32,
    /// Where the bytes start.
    pub offset: u64,
    /// How many there are.
    pub size: u64,
    /// How to read and check them.
    pub kind: PlaceKind,
    /// If `file` is a folder, the name of the file in it.
    pub name: &'a [u8],
}

/// How to read and check the bytes at a [`Place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlaceKind {
    /// They have this CRC-32, if it is known.
    Range(Option<u32>),
    /// They are the whole payload of a record in a `.blob` file.
    Record,
    /// The name is a descriptor, and only the size means anything besides.
    Described,
    /// Nobody has looked for them, so only the size means anything.
    Unlocated,
}

impl<'a> Place<'a> {
    /// Adds it to a column of places.
    pub fn append_to(&self, column: &mut LargeBinaryBuilder) {
        let (kind, crc) = match self.kind {
            PlaceKind::Range(crc) => (u8::from(crc.is_some()), crc.unwrap_or(0)),
            PlaceKind::Record => (2, 0),
            PlaceKind::Described => (3, 0),
            PlaceKind::Unlocated => (4, 0),
        };
        let mut fixed = [kind; FIXED];
        fixed[1..5].copy_from_slice(&crc.to_le_bytes());
        fixed[5..9].copy_from_slice(&self.file.to_le_bytes());
        fixed[9..17].copy_from_slice(&self.offset.to_le_bytes());
        fixed[17..].copy_from_slice(&self.size.to_le_bytes());
        match self.name {
            [] => column.append_value(fixed),
            name => column.append_value([&fixed, name].concat()),
        }
    }

    /// The place at `at` among the [elements](arrays::elements) of a column of places. It must not
    /// be NULL.
    pub fn at(column: &'a ArrayRef, at: usize) -> Self {
        let mut bytes = arrays::elements(column).as_binary::<i64>().value(at);
        let kind = match (bytes.get_u8(), bytes.get_u32_le()) {
            (0, _) => PlaceKind::Range(None),
            (1, crc) => PlaceKind::Range(Some(crc)),
            (2, _) => PlaceKind::Record,
            (3, _) => PlaceKind::Described,
            _ => PlaceKind::Unlocated,
        };
        let (file, offset, size) = (bytes.get_u32_le(), bytes.get_u64_le(), bytes.get_u64_le());
        Self { file, offset, size, kind, name: bytes }
    }

    /// The places of a row's elements that are not NULL.
    pub fn all_in(column: &'a ArrayRef, row: usize) -> impl Iterator<Item = Self> {
        arrays::present(column, row).map(|at| Self::at(column, at))
    }

    /// A column of the same shape, with each element's size in place of its place.
    pub fn sizes(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let all = arrays::elements(column);
        let size = |at| all.is_valid(at).then(|| Place::at(column, at).size.cast_signed());
        let sizes: arrow_array::Int64Array = (0..all.len()).map(size).collect();
        arrays::replace_elements(column, Arc::new(sizes))
    }

    /// A builder for about this many places.
    pub fn column(places: usize) -> LargeBinaryBuilder {
        LargeBinaryBuilder::with_capacity(places, places * FIXED)
    }
}
