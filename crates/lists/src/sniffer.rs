//! Tells a folder's lists from its other files.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use tokio_util::sync::CancellationToken;

use super::Format;
use super::delimited::has_url_cell;
use super::list_file::ListFile;
use super::names::same_name;
use super::settings::Settings;
use super::text::{Text, is_line_end};

/// Where a zip file has the length of its first member's name, and that name.
const ZIP_NAME: (usize, usize) = (26, 30);
const SNIFFED_LINES: usize = 9;

/// Each file's stamp, and whether it is a list.
type Verdicts = HashMap<PathBuf, (u64, bool)>;

/// The verdicts of this listing and of the last. A followed folder is listed again and again.
#[derive(Clone, Debug, Default)]
pub(super) struct Sniffer(Arc<Mutex<[Verdicts; 2]>>);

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
        settings: &Settings,
        stop: &CancellationToken,
    ) -> io::Result<bool> {
        if settings.format.or(Format::of_path(&file.path)).is_some() {
            return Ok(true);
        }
        if has_extension(&file.path) {
            return Ok(false);
        }
        let known = lock(&self.0)[1].get(&file.path).copied();
        let is_list = match known {
            Some((stamp, is_list)) if stamp == file.stat.stamp => is_list,
            _ => starts_like_a_list(file, settings, stop)?,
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
        !(is_number || Format::is_compressed(path)) || has_extension(&path.with_extension(""))
    })
}

fn starts_like_a_list(
    file: &ListFile,
    settings: &Settings,
    stop: &CancellationToken,
) -> io::Result<bool> {
    let mut start = Vec::new();
    file.open_at(0)?.take(1024).read_to_end(&mut start)?;
    if start.starts_with(b"PK\x03\x04") && start.len() > ZIP_NAME.1 {
        let length = u16::from_le_bytes([start[ZIP_NAME.0], start[ZIP_NAME.0 + 1]]);
        let name = &start[ZIP_NAME.1..start.len().min(ZIP_NAME.1 + usize::from(length))];
        return Ok(Format::of_path(Path::new(&*String::from_utf8_lossy(name))).is_some());
    }
    let (line, text) = match Text::of_file(file, stop).and_then(|mut it| Ok((it.first_line()?, it)))
    {
        // It is Parquet, or packed in a way that reading it will name.
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Ok(true),
        found => found?,
    };
    let header = String::from_utf8_lossy(&line);
    let has = |name| header.split(['\t', ',', ';', '|', '"']).any(|cell| same_name(cell, name));
    Ok(settings.wanted().all(has) || (has_url_cell(&line) && has_mostly_urls(text.pending())))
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
