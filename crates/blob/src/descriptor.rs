//! Paimon's reference to a range of bytes somewhere else.

use bytes::{Buf, BufMut};

use super::BlobError;

const MAGIC: i64 = 0x424C_4F42_4445_5343;

/// A URI with an offset and a length, in the form that Paimon stores.
///
/// ```
/// use blobflow_blob::Descriptor;
///
/// let descriptor = Descriptor::new("/data/images.blob", 4, Some(2048));
/// assert_eq!(Descriptor::from_bytes(&descriptor.to_bytes())?, descriptor);
/// # Ok::<(), blobflow_blob::BlobError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Descriptor {
    uri: String,
    offset: u64,
    length: Option<u64>,
}

impl Descriptor {
    /// Describes `length` bytes from `offset`. Without a length, all bytes to the end.
    pub fn new(uri: impl Into<String>, offset: u64, length: Option<u64>) -> Self {
        Self { uri: uri.into(), offset, length }
    }

    /// The file or object.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Where the bytes start.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// How many bytes there are, or `None` for all to the end.
    pub fn length(&self) -> Option<u64> {
        self.length
    }

    /// Encodes version 2: u8 version, i64 magic, i32 URI size, URI, i64 offset, i64 length or -1.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.uri.len() + 29);
        bytes.put_u8(2);
        bytes.put_i64_le(MAGIC);
        bytes.put_u32_le(self.uri.len() as u32);
        bytes.put_slice(self.uri.as_bytes());
        bytes.put_u64_le(self.offset);
        bytes.put_i64_le(self.length.map_or(-1, u64::cast_signed));
        bytes
    }

    /// Decodes version 2, or version 1, which has no magic.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BlobError> {
        Self::parts_of(bytes).map(|(uri, offset, length)| Self::new(uri, offset, length))
    }

    /// Decodes the URI, the offset and the length, and allocates nothing.
    #[doc(hidden)]
    pub fn parts_of(mut bytes: &[u8]) -> Result<(&str, u64, Option<u64>), BlobError> {
        let refuse = BlobError::NotADescriptor;
        match bytes.try_get_u8() {
            Ok(1) => {}
            Ok(2) if bytes.try_get_i64_le() == Ok(MAGIC) => {}
            _ => return Err(refuse("it does not start like version 1 or 2")),
        }
        let size = bytes.try_get_u32_le().ok();
        let parts = size.and_then(|size| bytes.split_at_checked(size as usize));
        let (uri, mut range) =
            parts.filter(|it| it.1.len() == 16).ok_or(refuse("its size is wrong"))?;
        let uri = str::from_utf8(uri).map_err(|_| refuse("its URI is not UTF-8"))?;
        let (offset, length) = (range.get_i64_le(), range.get_i64_le());
        if offset < 0 || length < -1 || offset.checked_add(length).is_none() {
            return Err(refuse("its range is impossible"));
        }
        Ok((uri, offset.cast_unsigned(), length.try_into().ok()))
    }
}
