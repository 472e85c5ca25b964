//! Looks at a table and its jobs: what it holds, whether it is intact, and what can go.

use paimon::spec::DataFileMeta;

use crate::lookup::ReadError;
use crate::table::Table;

/// Refuses a step that works on the local file system alone.
pub(crate) fn expect_local(table: &Table, step: &str) -> Result<(), ReadError> {
    if table.location().starts_with('/') {
        return Ok(());
    }
    Err(ReadError::Invalid(format!(
        "`{step}` works only on a warehouse in a folder, and {} is on an object store",
        table.location()
    )))
}

pub(crate) fn is_blob_file(file: &DataFileMeta) -> bool {
    file.file_name.ends_with(".blob")
}

/// One failed element in an error column: `CODE: detail`, after `[LABEL] ` in a collection.
#[derive(Debug, PartialEq)]
pub(crate) struct ErrorLine<'a> {
    pub label: Option<&'a str>,
    pub code: &'a str,
    pub text: &'a str,
}

/// Leaves out lines that blobflow did not write.
pub(crate) fn error_lines(value: &str) -> impl Iterator<Item = ErrorLine<'_>> {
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
        let found: Vec<_> = error_lines(&value).map(|line| (line.label, line.code)).collect();
        assert_eq!(found, [(None, "timeout"), (Some("3"), "http_5xx"), (Some(&*key), "tls")]);
    }
}
