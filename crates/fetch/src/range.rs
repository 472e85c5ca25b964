//! A part of an object.

use blobflow_blob::Descriptor;

/// The part of an object that a descriptor names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ByteRange {
    /// The first byte's position.
    pub offset: u64,
    /// The number of bytes, or `None` for all that follow.
    pub length: Option<u64>,
}

impl ByteRange {
    pub(super) fn of(descriptor: &Descriptor) -> Self {
        Self { offset: descriptor.offset(), length: descriptor.length() }
    }
}
