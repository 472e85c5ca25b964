//! Sets malformed records aside, each once.
//!
//! Each entry is synced before the read position passes its record, so none is lost. After a
//! restart the same records are read again, and those already in the file are skipped.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::{Counter, TaskContext};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::ListError;
use crate::error::invalid;
use crate::formats::BadRecord;

const ENTRY_START: &[u8] = b"{\"file\":";

#[derive(Serialize, Deserialize)]
pub(super) struct BadEntry<'a> {
    file: Cow<'a, str>,
    #[serde(flatten)]
    place: BadPlace,
    problem: String,
    record: Cow<'a, str>,
    /// The exact bytes, where `record` cannot hold them.
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum BadPlace {
    /// `number` tells apart the records of a JSON array that share a line.
    InList {
        line: u64,
        number: u64,
    },
    InTopic {
        partition: i32,
        offset: i64,
    },
}

impl<'a> BadEntry<'a> {
    pub fn new(file: &'a str, place: BadPlace, problem: &str, bytes: &'a [u8]) -> Self {
        let hex = str::from_utf8(bytes).is_err().then(|| hex::encode(bytes));
        let (problem, record) = (problem.to_owned(), String::from_utf8_lossy(bytes));
        Self { file: file.into(), place, problem, record, hex }
    }

    /// A hash that identifies the record. It omits `problem`, which another release may word
    /// differently.
    fn identity(&self) -> u64 {
        let place = match self.place {
            BadPlace::InList { number, .. } => format!("{number} {}", self.file),
            BadPlace::InTopic { partition, offset } => {
                format!("{partition}:{offset} {}", self.file)
            }
        };
        xxh3_64_with_seed(self.record.as_bytes(), xxh3_64(place.as_bytes()))
    }
}

pub(crate) struct BadRecords {
    /// Without one, a bad record is an error.
    path: Option<PathBuf>,
    /// Sorted identities of the entries from earlier runs.
    earlier: Vec<u64>,
    count: Counter,
}

impl BadRecords {
    pub fn open(path: Option<&Path>, context: &TaskContext) -> Result<Self, ListError> {
        let earlier = path.map(|path| read_earlier(path).map_err(failed(path))).transpose()?;
        let (path, earlier) = (path.map(Path::to_owned), earlier.unwrap_or_default());
        Ok(Self { path, earlier, count: context.counter("bad_records") })
    }

    /// Appends and syncs the bad records of `file`. With no path to write to, fails with the first
    /// one.
    pub fn set_aside(&self, file: &str, records: Vec<BadRecord>) -> Result<(), ListError> {
        if let (None, Some(BadRecord { number, line, problem, .. })) = (&self.path, records.first())
        {
            let (file, problem) = (file.to_owned(), without_secrets(problem).into());
            return Err(match *line {
                Some(line) => ListError::BadRecord { file, line, problem },
                None => ListError::BadRow { file, row: *number, problem },
            });
        }
        let entries = records.iter().map(|BadRecord { number, line, bytes, problem }| {
            let place = BadPlace::InList { line: line.unwrap_or(*number), number: *number };
            BadEntry::new(file, place, problem, bytes)
        });
        self.append(entries)
    }

    pub fn append<'a>(
        &self,
        entries: impl ExactSizeIterator<Item = BadEntry<'a>>,
    ) -> Result<(), ListError> {
        let Some(path) = &self.path else { return Ok(()) };
        let (count, mut lines) = (entries.len(), Vec::new());
        for entry in entries {
            if self.earlier.binary_search(&entry.identity()).is_err() {
                serde_json::to_writer(&mut lines, &entry).map_err(|it| failed(path)(it.into()))?;
                lines.push(b'\n');
            }
        }
        if !lines.is_empty() {
            let write = |mut file: File| file.write_all(&lines).and_then(|()| file.sync_data());
            lock(path).and_then(write).map_err(failed(path))?;
        }
        self.count.add(count as u64);
        Ok(())
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> ListError {
    move |cause| ListError::BadRecordsFile { file: path.display().to_string(), cause }
}

/// Opens and locks the file, which shards may share. Cuts off a partial last line left by a killed
/// writer.
fn lock(path: &Path) -> io::Result<File> {
    // The records are kept whole, with any passwords in their URLs.
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    file.lock()?;
    let mut start = Vec::new();
    (&file).take(ENTRY_START.len() as u64).read_to_end(&mut start)?;
    if !ENTRY_START.starts_with(&start) {
        return Err(invalid("it holds something else; name a new file"));
    }
    let (size, mut tail) = (file.metadata()?.len(), [0; 4096]);
    let mut whole = size;
    while whole > 0 {
        let tail = &mut tail[..whole.min(4096) as usize];
        whole -= tail.len() as u64;
        file.read_exact_at(tail, whole)?;
        if let Some(end) = memchr::memrchr(b'\n', tail) {
            whole += end as u64 + 1;
            break;
        }
    }
    if whole < size {
        file.set_len(whole)?;
    }
    Ok(file)
}

fn read_earlier(path: &Path) -> io::Result<Vec<u64>> {
    let mut file = lock(path)?;
    // A killed run may have written lines that this one relies on and never synced them.
    file.sync_data()?;
    File::open(path.canonicalize()?.parent().unwrap_or(Path::new("/")))?.sync_all()?;
    io::Seek::rewind(&mut file)?;
    let (mut lines, mut line, mut hashes) = (BufReader::new(file), Vec::new(), Vec::new());
    while lines.read_until(b'\n', &mut line)? > 0 {
        hashes.extend(serde_json::from_slice(&line).ok().map(|entry: BadEntry| entry.identity()));
        line.clear();
    }
    hashes.sort_unstable();
    Ok(hashes)
}
