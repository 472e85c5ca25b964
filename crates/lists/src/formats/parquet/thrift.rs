//! Hides a private field that Dremio put into Parquet footers.
//!
//! It wrote a list as field 15 of `ColumnMetaData`, which the format later gave to an integer.
//! Thrift readers skip a field of the wrong type, but the `parquet` crate loses its place.
//! A footer is in Thrift's compact protocol.

/// The field ids from `FileMetaData` down: `row_groups`, `columns`, `meta_data`, and the field.
const PRIVATE_FIELD: [u64; 4] = [4, 1, 3, 15];
/// An id that the format does not use, so that readers skip the field.
const UNUSED_ID: u8 = 63;
const DEPTH_LIMIT: usize = 16;

const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;

/// The footer with that field under an unused id, or `None` if it is malformed.
pub(super) fn hide_private_field(footer: &[u8]) -> Option<Vec<u8>> {
    let mut copier = Copier { rest: footer, copy: Vec::new(), path: Vec::new() };
    copier.value(STRUCT, 0)?;
    Some(copier.copy)
}

struct Copier<'a> {
    rest: &'a [u8],
    copy: Vec<u8>,
    /// The ids of the fields that are being copied.
    path: Vec<u64>,
}

impl Copier<'_> {
    fn bytes(&mut self, count: usize) -> Option<()> {
        self.copy.extend(self.rest.split_off(..count)?);
        Some(())
    }

    fn byte(&mut self) -> Option<u8> {
        self.bytes(1).and(self.copy.last().copied())
    }

    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn value(&mut self, kind: u8, depth: usize) -> Option<()> {
        match kind {
            _ if depth > DEPTH_LIMIT => None,
            TRUE | FALSE | BYTE => self.bytes(1),
            I16..=I64 => self.varint().map(drop),
            DOUBLE => self.bytes(8),
            BINARY => self.varint().and_then(|length| self.bytes(length as usize)),
            LIST => {
                let header = self.byte()?;
                let count = if header >> 4 == 15 { self.varint()? } else { u64::from(header >> 4) };
                (0..count).try_for_each(|_| self.value(header & 15, depth + 1))
            }
            STRUCT => self.fields(depth),
            _ => None,
        }
    }

    fn fields(&mut self, depth: usize) -> Option<()> {
        let mut id = 0_u64;
        loop {
            // A header is the step from the last id, and the type. After a step of 0 comes the id
            // itself, doubled.
            let (start, header) = (self.copy.len(), self.byte()?);
            let (step, kind) = (header >> 4, header & 15);
            id = match step {
                _ if header == 0 => return Some(()),
                0 => self.varint()? / 2,
                step => id.checked_add(step.into())?,
            };
            self.path.push(id);
            if self.path == PRIVATE_FIELD && kind == LIST {
                self.copy.splice(start.., [kind, UNUSED_ID * 2]);
            }
            // A boolean field's type is its value.
            if !matches!(kind, TRUE | FALSE) {
                self.value(kind, depth + 1)?;
            }
            self.path.pop();
        }
    }
}
