//! Reads one list, in any format, as Arrow batches.
//!
//! To add a format, name it in [`Format`] and recognise it in `guess.rs`. A text format implements
//! `Parser` in `text/`, which decompresses, shards and resumes for it. Any other implements `Rows`
//! in a folder beside `parquet/`, and `list.rs` opens it.

mod columns;
mod derived;
mod guess;
mod list;
mod parquet;
mod rows;
mod samples;
mod shard;
mod text;

use std::str::FromStr;

use blobflow_columns::url_source::UrlSource;

pub(crate) use self::columns::{Arrangement, find, merge, shown_names, text_field, tidy};
pub(crate) use self::guess::{Kind, Sniffer, is_compressed};
pub(crate) use self::list::{List, Opener};
pub(crate) use self::parquet::of_files;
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
    /// An array of objects, objects one after another, one object with such an array under a key,
    /// or one object of equally long arrays.
    Json,
    /// One object a line.
    JsonLines,
    /// Apache Parquet. It may hold the bodies themselves, as Hugging Face's datasets do.
    Parquet,
    /// No list: each file is a row with its `path`, and is that row's body. A caption or a JSON file
    /// of the same name gives columns.
    ///
    /// A later run adds the files whose path or size is new. Outside of an `Ingest` or a `Download`,
    /// the fetcher must allow the folder.
    Files,
    /// Tar files of samples, each with its body, its JSON and its text. The Parquet files that
    /// img2dataset or a download has left beside them give the rows whose links were dead.
    WebDataset,
}

impl FromStr for Format {
    type Err = ListError;

    /// Parses `txt`, `csv`, `tsv`, `json`, `jsonl`, `parquet`, `files` or `webdataset`, in any letter case.
    fn from_str(name: &str) -> Result<Self, ListError> {
        let format = match name.trim().to_ascii_lowercase().as_str() {
            "files" => Some(Self::Files),
            "webdataset" => Some(Self::WebDataset),
            extension => Self::named(extension),
        };
        format.ok_or_else(|| ListError::Setting {
            problem: format!(
                "{name:?} is no format of a list; use txt, csv, tsv, json, jsonl, parquet, files or webdataset"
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
    /// Whether a required column stays as the list spells it.
    pub keeps_spelling: bool,
    /// Whether a table will parse the text of samples' JSON into its own types.
    pub has_target: bool,
    /// The types that such text gets here, for a target that parses none.
    pub types: Option<arrow_schema::SchemaRef>,
    /// Those of the required columns that the job fetches. Only for them can Parquet hold the bodies.
    pub fetched: Vec<String>,
    /// The columns that the job fills. Samples may have them from an earlier fetch.
    pub filled: Vec<String>,
}

impl Syntax {
    /// The columns of URLs, or the ways to make them.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.required.iter().map(String::as_str).chain(self.required.is_empty().then_some("url"))
    }

    /// The columns that identify a header.
    pub fn wanted(&self) -> impl Iterator<Item = &str> {
        self.sources().flat_map(|name| UrlSource::parse(name).map_or(vec![name], |it| it.paths()))
    }
}
