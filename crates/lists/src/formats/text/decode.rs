//! Decompresses a list's bytes, and decodes them to UTF-8.

use std::io::{self, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::invalid;
use crate::finding::ListFile;
use crate::setting::FORMAT;

pub(super) const CHUNK: usize = 1 << 16;

/// The text of a file as it was listed.
pub(crate) fn decoded(file: &ListFile) -> io::Result<Box<dyn Read + Send>> {
    Ok(decode(file.open_at(0)?.take(file.stat.size))?.0)
}

/// Whether a file with these first bytes is surely its own text.
pub(crate) fn is_plain(magic: &[u8]) -> bool {
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    magic.iter().all(is_text) && !magic.starts_with(b"BZh")
}

/// Returns the text, and its offset in `stored` if it can be found there by seeking.
pub(crate) fn decode(
    mut stored: impl Read + Send + 'static,
) -> io::Result<(Box<dyn Read + Send>, Option<u64>)> {
    let mut magic = Vec::new();
    stored.by_ref().take(4).read_to_end(&mut magic)?;
    let stored = io::Cursor::new(magic.clone()).chain(stored);
    let (bytes, plain_from): (Box<dyn Read + Send>, _) = match magic[..] {
        [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(stored)), None),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            (Box::new(zstd::Decoder::new(stored)?), None)
        }
        [b'B', b'Z', b'h', b'1'..=b'9'] => {
            (Box::new(bzip2::read::MultiBzDecoder::new(stored)), None)
        }
        [b'P', b'A', b'R', b'1'] => {
            return Err(invalid(format!(
                "it is Parquet, which must be a file; give its path, with {FORMAT} set to parquet"
            )));
        }
        [b'P', b'K', 3, 4]
        | [0xfd, b'7', b'z', b'X']
        | [b'7', b'z', 0xbc, 0xaf]
        | [4, 0x22, 0x4d, 0x18] => {
            return Err(invalid("it is a workbook or a zip, xz, 7z or lz4 file; save it as text"));
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => (Box::new(stored), None),
        [0xef, 0xbb, 0xbf, ..] => (Box::new(stored), Some(3)),
        _ => (Box::new(stored), Some(0)),
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok((Box::new(text), plain_from))
}
