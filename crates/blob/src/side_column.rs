//! The columns beside a BLOB column, and the table options that describe it.

use std::fmt::Display;

use arrow_schema::{DataType, Field};

/// A table records under this prefix, for each BLOB column, the column that it came from.
pub const SOURCE_OPTION: &str = "blobflow.source.";
/// Likewise the column of expected hashes, so that a retry checks them too.
pub const HASH_OPTION: &str = "blobflow.hash.";
/// Likewise the recipe of its transform.
pub const TRANSFORM_OPTION: &str = "blobflow.transform.";

/// The name of a column that tells `fact` about the BLOB column `blob`.
pub fn name(blob: &str, fact: &str) -> String {
    format!("{blob}_{fact}")
}

/// A column that blobflow itself fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SideColumn {
    /// Why a value is NULL, as [`ErrorLine`]s.
    Error,
    /// The bytes stored.
    Size,
    /// What the server declared.
    ContentType,
    /// The hash of the bytes as served, in hex.
    Sha256,
}

impl SideColumn {
    /// Its name and type beside the BLOB column `blob`.
    pub fn field(self, blob: &str) -> Field {
        let (fact, data_type) = match self {
            Self::Error => ("error", DataType::Utf8),
            Self::Size => ("size", DataType::Int64),
            Self::ContentType => ("content_type", DataType::Utf8),
            Self::Sha256 => ("sha256", DataType::Utf8),
        };
        Field::new(name(blob, fact), data_type, true)
    }
}

/// One failed element in an error column: `CODE: detail`, after `[LABEL] ` in a collection.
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
    /// The line for an `error` that displays as `CODE: detail`.
    pub fn format(label: Option<&str>, error: impl Display) -> String {
        label.map_or_else(|| error.to_string(), |label| format!("[{label}] {error}"))
    }

    /// The lines of an error column's value. It leaves out those that blobflow did not write.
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

/// A label is a position, or a key in quotes with backslash escapes.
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
