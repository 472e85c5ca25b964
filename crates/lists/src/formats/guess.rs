//! The one place where a format is guessed: from a file's name, then its first bytes, then its first
//! line. The same signs tell a folder's lists from its other files.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use tokio_util::sync::CancellationToken;

use super::text::buffer::{Text, is_line_end};
use super::text::decode::decode;
use super::text::delimited::has_url_cell;
use super::{Format, Syntax};
use crate::error::invalid;
use crate::finding::{ListFile, is_web};
use crate::names::same_name;
use crate::setting::FORMAT;

/// Where a zip file has the length of its first member's name, and that name.
const ZIP_NAME: (usize, usize) = (26, 30);
const SNIFFED_LINES: usize = 9;

const TAR_MAGIC: (usize, &[u8]) = (257, b"ustar");

/// Which reader a file needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Parquet,
    Tar,
    /// Parquet beside tars, of which only the failed rows are wanted.
    Failures,
    Manifest,
}

impl Format {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name.trim().to_ascii_lowercase().as_str() {
            "txt" => Self::Txt,
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "json" => Self::Json,
            "jsonl" | "ndjson" => Self::JsonLines,
            "parquet" | "parq" | "pq" => Self::Parquet,
            "tar" | "tgz" => Self::WebDataset,
            _ => return None,
        })
    }

    /// The format that a file's extension names, ignoring a compression suffix such as `.gz`.
    #[doc(hidden)]
    pub fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let name = name.split_once('?').filter(|_| is_web(path)).map_or(&*name, |it| it.0);
        let mut extensions = name.split_once('.')?.1.rsplit('.').map(str::trim);
        Self::named(extensions.find(|part| !is_compression(part))?)
    }
}

/// Whether a file's name says that it is compressed.
pub(crate) fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|it| is_compression(&it.to_string_lossy().to_ascii_lowercase()))
}

/// Those that cannot be read count too, so that such a list is refused and not passed over.
fn is_compression(extension: &str) -> bool {
    let unreadable = ["xz", "lzma", "zip", "7z", "lz4", "lzo", "br", "snappy", "deflate"];
    matches!(extension, "gz" | "gzip" | "zst" | "zstd" | "bz2") || unreadable.contains(&extension)
}

impl Syntax {
    /// The format that the user has given, or else the file's name.
    pub fn named_format(&self, path: &Path) -> Option<Format> {
        self.format.or(Format::of_path(path))
    }

    /// Whether a file is empty although its format always has a header, so it must have been
    /// truncated.
    pub fn is_cut_to_nothing(&self, file: &ListFile) -> bool {
        file.stat.size == 0
            && (matches!(self.named_format(&file.path), Some(Format::Parquet | Format::WebDataset))
                || is_compressed(&file.path))
    }

    pub fn kind(&self, file: &ListFile) -> io::Result<Kind> {
        if self.is_cut_to_nothing(file) {
            return Err(invalid("it has 0 bytes, so it was cut short; replace or remove it"));
        }
        Ok(match (self.named_format(&file.path), Format::of_path(&file.path)) {
            _ if file.root.is_some() => Kind::Manifest,
            (Some(Format::WebDataset), Some(Format::Parquet)) => Kind::Failures,
            (Some(Format::WebDataset), _) => Kind::Tar,
            (Some(Format::Parquet), _) => Kind::Parquet,
            (Some(_), _) => Kind::Text,
            (None, _) => kind_by_content(file)?,
        })
    }

    /// The format of the text that comes from `path`. Consumes nothing.
    pub(super) fn text_format(&self, path: &Path, text: &mut Text) -> io::Result<Format> {
        let named = self.named_format(path);
        if let Some(format) = self.format.or(named.filter(|it| *it != Format::Txt)) {
            return Ok(format);
        }
        let line = String::from_utf8_lossy(&text.first_line()?).into_owned();
        let scheme = line.trim().split_once("://").map(|(scheme, _)| scheme);
        let is_url = scheme.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric()));
        let cells: Vec<_> = line.split(['\t', ',', ';', '|']).collect();
        let has = |name| cells.iter().any(|cell| same_name(cell.trim_matches('"'), name));
        let is_header = cells.len() > 1 && scheme.is_none() && self.wanted().all(has);
        Ok(match named {
            // Spreadsheets save a table as `.txt`. Its header shows that, or the named columns do.
            Some(_) if !is_header && self.columns.len() <= 1 => Format::Txt,
            Some(_) if line.contains('\t') => Format::Tsv,
            None if line.trim_start().starts_with(['{', '[']) => Format::Json,
            None if line.trim().contains('\t') => Format::Tsv,
            None if is_url && self.columns.len() <= 1 => Format::Txt,
            _ => Format::Csv,
        })
    }
}

fn kind_by_content(file: &ListFile) -> io::Result<Kind> {
    let mut start = Vec::new();
    file.open_at(0)?.take(512).read_to_end(&mut start)?;
    if start.starts_with(b"PAR1") {
        return Ok(Kind::Parquet);
    }
    if start.get(TAR_MAGIC.0..).is_some_and(|rest| rest.starts_with(TAR_MAGIC.1))
        && start.contains(&0)
    {
        return Ok(Kind::Tar);
    }
    let is_media = start.iter().any(|byte| matches!(byte, 0..=8))
        || [&b"%PDF-"[..], b"<svg", b"<?xml"].iter().any(|magic| start.starts_with(magic));
    if is_media && decode(io::Cursor::new(start))?.1.is_some() {
        return Err(invalid(format!(
            "it is no list in UTF-8; to store such files themselves, set {FORMAT} to files"
        )));
    }
    Ok(Kind::Text)
}

/// Each file's stamp, and whether it is a list.
type Verdicts = HashMap<PathBuf, (u64, bool)>;

/// The verdicts of this listing and of the last. A followed folder is listed again and again.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sniffer(Arc<Mutex<[Verdicts; 2]>>);

impl Sniffer {
    pub fn begin_listing(&self) {
        let [current, last] = &mut *lock(&self.0);
        *last = std::mem::take(current);
    }

    /// The name decides if it has an extension. Otherwise, as for Spark's `part-00000`, the first
    /// lines do.
    pub fn is_list(
        &self,
        file: &ListFile,
        syntax: &Syntax,
        stop: &CancellationToken,
    ) -> io::Result<bool> {
        match (syntax.format, Format::of_path(&file.path)) {
            (Some(Format::WebDataset), own) => {
                return Ok(matches!(own, Some(Format::WebDataset | Format::Parquet)));
            }
            // The Parquet files beside tars are lists in their own right.
            (None, Some(Format::WebDataset)) => return Ok(false),
            (None, None) => {}
            _ => return Ok(true),
        }
        if has_extension(&file.path) {
            return Ok(false);
        }
        let known = lock(&self.0)[1].get(&file.path).copied();
        let is_list = match known {
            Some((stamp, is_list)) if stamp == file.stat.stamp => is_list,
            _ => starts_like_a_list(file, syntax, stop)?,
        };
        lock(&self.0)[0].insert(file.path.clone(), (file.stat.stamp, is_list));
        Ok(is_list)
    }
}

/// Neither a compression nor a number counts. `a.csv.1` has one, and is a copy that `wget` or a
/// rotation has left.
fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|it| {
        let is_number = it.as_encoded_bytes().iter().all(u8::is_ascii_digit);
        !(is_number || is_compressed(path)) || has_extension(&path.with_extension(""))
    })
}

fn starts_like_a_list(
    file: &ListFile,
    syntax: &Syntax,
    stop: &CancellationToken,
) -> io::Result<bool> {
    let mut start = Vec::new();
    file.open_at(0)?.take(1024).read_to_end(&mut start)?;
    if start.starts_with(b"PK\x03\x04") && start.len() > ZIP_NAME.1 {
        let length = u16::from_le_bytes([start[ZIP_NAME.0], start[ZIP_NAME.0 + 1]]);
        let name = &start[ZIP_NAME.1..start.len().min(ZIP_NAME.1 + usize::from(length))];
        return Ok(Format::of_path(Path::new(&*String::from_utf8_lossy(name))).is_some());
    }
    let (line, text) =
        match Text::of_file(file, u64::MAX, stop).and_then(|mut it| Ok((it.first_line()?, it))) {
            // It is Parquet, or packed in a way that reading it will name.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Ok(true),
            found => found?,
        };
    let header = String::from_utf8_lossy(&line);
    let has = |name| header.split(['\t', ',', ';', '|', '"']).any(|cell| same_name(cell, name));
    Ok(syntax.wanted().all(has) || (has_url_cell(&line) && has_mostly_urls(text.pending())))
}

/// A URL that several words follow is prose.
fn has_mostly_urls(start: &[u8]) -> bool {
    let is_url =
        |cell: &[u8]| has_url_cell(cell) && cell.trim_ascii().split(|it| *it == b' ').count() < 3;
    let has_url = |line: &&[u8]| line.split(|byte| b"\t,;|".contains(byte)).any(is_url);
    let lines = start.split(|byte| is_line_end(*byte)).filter(|it| !it.trim_ascii().is_empty());
    let (urls, others): (Vec<_>, Vec<_>) = lines.take(SNIFFED_LINES).partition(has_url);
    urls.len() > others.len()
}
