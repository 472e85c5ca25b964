//! The formats of lists.

use std::path::Path;
use std::str::FromStr;

use super::ListError;

/// The format of a list. gzip, bzip2 and zstd are recognised by content, whatever the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One URL a line.
    Txt,
    /// Cells separated by commas, semicolons, tabs or bars, with double quotes.
    Csv,
    /// Cells separated by tabs, with quotes or without.
    Tsv,
    /// An array of objects, or objects one after another.
    Json,
    /// One object a line.
    JsonLines,
    /// Apache Parquet.
    Parquet,
}

impl Format {
    fn named(name: &str) -> Option<Self> {
        Some(match name.trim().to_ascii_lowercase().as_str() {
            "txt" => Self::Txt,
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "json" => Self::Json,
            "jsonl" | "ndjson" => Self::JsonLines,
            "parquet" | "parq" | "pq" => Self::Parquet,
            _ => return None,
        })
    }

    /// Whether a file's name says that it is compressed.
    pub(super) fn is_compressed(path: &Path) -> bool {
        path.extension()
            .is_some_and(|it| is_compression(&it.to_string_lossy().to_ascii_lowercase()))
    }

    /// The format that a file's extension names, ignoring a compression suffix such as `.gz`.
    pub(super) fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let mut extensions = name.split_once('.')?.1.rsplit('.').map(str::trim);
        Self::named(extensions.find(|part| !is_compression(part))?)
    }

    /// Guesses the format from the first line, for a file whose name does not give it.
    pub(super) fn of_first_line(line: &[u8], has_column_names: bool) -> Self {
        let line = String::from_utf8_lossy(line);
        let scheme = line.trim().split_once("://").map(|(scheme, _)| scheme);
        let is_url = scheme.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric()));
        if line.trim_start().starts_with(['{', '[']) {
            Self::Json
        } else if line.trim().contains('\t') {
            Self::Tsv
        } else if is_url && !has_column_names {
            Self::Txt
        } else {
            Self::Csv
        }
    }
}

/// Those that cannot be read count too, so that such a list is refused and not passed over.
fn is_compression(extension: &str) -> bool {
    let unreadable = ["xz", "lzma", "zip", "7z", "lz4", "lzo", "br", "snappy", "deflate"];
    matches!(extension, "gz" | "gzip" | "zst" | "zstd" | "bz2") || unreadable.contains(&extension)
}

impl FromStr for Format {
    type Err = ListError;

    /// Parses `txt`, `csv`, `tsv`, `json`, `jsonl` or `parquet`, in any letter case.
    fn from_str(name: &str) -> Result<Self, ListError> {
        Self::named(name).ok_or_else(|| ListError::Setting {
            problem: format!("{name:?} is no format; use txt, csv, tsv, json, jsonl or parquet"),
        })
    }
}
