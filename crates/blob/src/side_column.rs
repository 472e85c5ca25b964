//! The columns beside a BLOB column, and the table options that describe it.

use std::fmt::Display;

use arrow_schema::{DataType, Field};

/// The prefix of the table option that names the input column from which a BLOB column was fetched.
/// The BLOB column's name follows the prefix.
pub const SOURCE_OPTION: &str = "blobflow.source.";
/// The prefix of the table option that names a BLOB column's column of expected hashes. A retry
/// reads it to check the same hashes.
pub const HASH_OPTION: &str = "blobflow.hash.";
/// The prefix of the table option that holds the settings of a BLOB column's transform.
pub const TRANSFORM_OPTION: &str = "blobflow.transform.";
/// The prefix of the table option that records a computation. Its name follows, after which it has
/// the columns `NAME_error` and `NAME_version`.
pub const COMPUTED_OPTION: &str = "blobflow.computed.";

/// The facts that a fetch can note of a body: three of any, seven of an image, and then others.
pub const FACTS: [&str; 16] = [
    "size",
    "content_type",
    "sha256",
    "exif",
    "phash",
    "width",
    "height",
    "original_width",
    "original_height",
    "format",
    "final_url",
    "duration",
    "codec",
    "sample_rate",
    "channels",
    "pages",
];

/// Names the side column that holds `fact` about the BLOB column `blob`, such as `image_size`.
pub fn name(blob: &str, fact: &str) -> String {
    format!("{blob}_{fact}")
}

/// A column that describes a BLOB column, and that blobflow fills while it fetches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SideColumn {
    /// Why a value is NULL, as [`ErrorLine`]s.
    Error,
    /// The number of bytes stored.
    Size,
    /// The `Content-Type` that the server sent.
    ContentType,
    /// The hash of the bytes as served, in hex.
    Sha256,
    /// The URL that gave the bytes, after any redirects.
    FinalUrl,
}

impl SideColumn {
    /// Its name and type beside the BLOB column `blob`.
    pub fn field(self, blob: &str) -> Field {
        let (fact, data_type) = match self {
            Self::Error => ("error", DataType::Utf8),
            Self::Size => ("size", DataType::Int64),
            Self::ContentType => ("content_type", DataType::Utf8),
            Self::Sha256 => ("sha256", DataType::Utf8),
            Self::FinalUrl => ("final_url", DataType::Utf8),
        };
        Field::new(name(blob, fact), data_type, true)
    }
}

/// One line of an error column, which says why one element failed. Its form is `CODE: detail`, or
/// `[LABEL] CODE: detail` for an element of an ARRAY or MAP.
#[derive(Debug, PartialEq)]
pub struct ErrorLine<'a> {
    /// The element's position, or its key in quotes.
    pub label: Option<&'a str>,
    /// The reason's code.
    pub code: &'a str,
    /// The whole line.
    pub text: &'a str,
}

impl<'a> ErrorLine<'a> {
    /// Formats a line. `error` must display as `CODE: detail`.
    pub fn format(label: Option<&str>, error: impl Display) -> String {
        label.map_or_else(|| error.to_string(), |label| format!("[{label}] {error}"))
    }

    /// Parses an error column's value, skipping any line that is not in blobflow's form.
    pub fn all_in(value: &'a str) -> impl Iterator<Item = Self> {
        value.lines().filter_map(|text| {
            let (label, rest) = match text.strip_prefix('[') {
                Some(rest) => {
                    let (label, rest) = rest.split_at(label_length(rest)?);
                    (Some(label), rest.strip_prefix("] ")?)
                }
                None => (None, text),
            };
            let code = rest.split_once(':')?.0;
            let is_code = code.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            is_code.then_some(ErrorLine { label, code, text })
        })
    }
}

/// Returns the length of the label that starts `text`. A label is a position, or a key in quotes
/// with backslash escapes.
fn label_length(text: &str) -> Option<usize> {
    if !text.starts_with('"') {
        return text.find(']');
    }
    let mut bytes = text.bytes().enumerate().skip(1);
    loop {
        match bytes.next()? {
            (at, b'"') => return Some(at + 1),
            (_, b'\\') => _ = bytes.next(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_looks_like_a_reason_is_only_a_label() {
        let key = format!("{:?}", "a\"] dns: \\");
        let value =
            format!("timeout: 5 s\n[3] http_5xx: [x] y\n[{key}] tls: bad\nSomeone's note: x");
        let found: Vec<_> = ErrorLine::all_in(&value).map(|line| (line.label, line.code)).collect();
        assert_eq!(found, [(None, "timeout"), (Some("3"), "http_5xx"), (Some(&*key), "tls")]);
    }
}
