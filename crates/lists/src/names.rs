//! Column names as lists spell them.

use blobflow_columns::column;

/// A name without its padding. Joined files leave byte-order marks in front of their headers.
pub(crate) fn trim(name: &str) -> &str {
    name.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}

/// Whether two names differ only in letter case and padding.
pub(crate) fn same_name(left: &str, right: &str) -> bool {
    column::is_same(trim(left), trim(right))
}
