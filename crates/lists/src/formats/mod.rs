//! Reads one list, in any format, as Arrow batches.
//!
//! To add a format, name it in [`Format`] and recognise it in `guess.rs`. A text format implements
//! `Parser` in `text/`, which decompresses, shards and resumes for it. Any other implements `Rows`
//! in a folder beside `parquet/`, and `list.rs` opens it.

mod columns;
mod guess;
mod list;
mod parquet;
mod rows;
mod shard;
mod text;

use std::str::FromStr;

pub(crate) use self::columns::{Arrangement, find, merge, shown_names, text_field, tidy};
pub(crate) use self::guess::{Sniffer, is_compressed};
pub(crate) use self::list::{List, Opener};
pub(crate) use self::rows::{BadRecord, Cursor};
pub(crate) use self::shard::{Part, Shard};
pub(crate) use self::text::Parser;
pub(crate) use self::text::decode::{decoded, is_plain};
pub(crate) use self::text::json::values::{Key, Members, parse, standardised, text_of};
pub(crate) use self::text::json::{Json, Shapes};
pub(crate) use self::text::outline::{DENSE_MARKS, Outline, Outliner};
pub(crate) use self::text::pipe::Pipe;
use crate::ListError;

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

impl FromStr for Format {
    type Err = ListError;

    /// Parses `txt`, `csv`, `tsv`, `json`, `jsonl` or `parquet`, in any letter case.
    fn from_str(name: &str) -> Result<Self, ListError> {
        Self::named(name).ok_or_else(|| ListError::Setting {
            problem: format!(
                "{name:?} is no format of a list; use txt, csv, tsv, json, jsonl or parquet"
            ),
        })
    }
}

/// What the user has said about how the lists are written.
#[derive(Clone, Debug, Default)]
pub(crate) struct Syntax {
    pub format: Option<Format>,
    pub columns: Vec<String>,
    pub required: Vec<String>,
    /// `None` judges each record by its looks.
    pub tsv_quotes: Option<bool>,
    pub escape: Option<char>,
}

impl Syntax {
    /// The columns that identify a header.
    pub fn wanted(&self) -> impl Iterator<Item = &str> {
        self.required.iter().map(String::as_str).chain(self.required.is_empty().then_some("url"))
    }
}
