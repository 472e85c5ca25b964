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
use blobflow_runtime::Counter;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::error::invalid;
use super::{ListError, Message, MessageError};

const ENTRY_START: &[u8] = b"{\"file\":";

/// A record that gives no row.
pub(super) struct BadRecord {
    /// Counts the file's records from 1.
    pub number: u64,
    /// Parquet has no lines.
    pub line: Option<u64>,
    pub bytes: Vec<u8>,
    pub problem: String,
}

#[derive(Serialize, Deserialize)]
struct Entry<'a> {
    file: Cow<'a, str>,
    #[serde(flatten)]
    place: Place,
    problem: String,
    record: Cow<'a, str>,
    /// The exact bytes, where `record` cannot hold them.
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Place {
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

impl<'a> Entry<'a> {
    fn new(file: &'a str, place: Place, problem: &str, bytes: &'a [u8]) -> Self {
        let hex = str::from_utf8(bytes).is_err().then(|| hex::encode(bytes));
        let (problem, record) = (problem.to_owned(), String::from_utf8_lossy(bytes));
        Self { file: file.into(), place, problem, record, hex }
    }

    /// A hash that identifies the record. It omits `problem`, which another release may word
    /// differently.
    fn identity(&self) -> u64 {
        let place = match self.place {
            Place::InList { number, .. } => format!("{number} {}", self.file),
            Place::InTopic { partition, offset } => format!("{partition}:{offset} {}", self.file),
        };
        xxh3_64_with_seed(self.record.as_bytes(), xxh3_64(place.as_bytes()))
    }
}

pub(super) struct BadRecords {
    /// Without one, a bad record is an error.
    path: Option<PathBuf>,
    /// Sorted identities of the entries from earlier runs.
    earlier: Vec<u64>,
    count: Counter,
}

impl BadRecords {
    pub fn open(path: Option<&Path>, count: Counter) -> Result<Self, ListError> {
        let earlier = path.map(|path| read_earlier(path).map_err(failed(path))).transpose()?;
        let (path, earlier) = (path.map(Path::to_owned), earlier.unwrap_or_default());
        Ok(Self { path, earlier, count })
    }

    /// Appends and syncs the bad records of `file`. With no path to write to, fails with the first
    /// one.
    pub fn set_aside(&mut self, file: &str, records: Vec<BadRecord>) -> Result<(), ListError> {
        let Some(path) = &self.path else {
            let file = file.to_owned();
            return match records.into_iter().next() {
                Some(BadRecord { line: Some(line), problem, .. }) => Err(ListError::BadRecord {
                    file,
                    line,
                    problem: without_secrets(&problem).into(),
                }),
                Some(BadRecord { number: row, problem, .. }) => {
                    Err(ListError::BadRow { file, row, problem: without_secrets(&problem).into() })
                }
                None => Ok(()),
            };
        };
        let entries = records.iter().map(|BadRecord { number, line, bytes, problem }| {
            let place = Place::InList { line: line.unwrap_or(*number), number: *number };
            Entry::new(file, place, problem, bytes)
        });
        self.append(path, entries)
    }

    /// Does the same for messages of `topic`, each with its problem.
    pub fn set_aside_messages(
        &mut self,
        topic: &str,
        messages: Vec<(Message, String)>,
    ) -> Result<(), MessageError> {
        let Some(path) = &self.path else {
            return messages.into_iter().next().map_or(Ok(()), |(message, problem)| {
                let (topic, Message { partition, offset, .. }) = (topic.to_owned(), message);
                let problem = without_secrets(&problem).into();
                Err(MessageError::BadRecord { topic, partition, offset, problem })
            });
        };
        let entries =
            messages.iter().map(|&(Message { partition, offset, value }, ref problem)| {
                Entry::new(topic, Place::InTopic { partition, offset }, problem, value)
            });
        Ok(self.append(path, entries)?)
    }

    fn append<'a>(
        &self,
        path: &Path,
        entries: impl ExactSizeIterator<Item = Entry<'a>>,
    ) -> Result<(), ListError> {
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
        hashes.extend(serde_json::from_slice(&line).ok().map(|entry: Entry| entry.identity()));
        line.clear();
    }
    hashes.sort_unstable();
    Ok(hashes)
}
