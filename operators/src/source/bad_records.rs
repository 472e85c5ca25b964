//! Sets malformed records aside, each once.
//!
//! An entry is on disk before the position moves past its record, so none is lost. A replay
//! would write the very same line, so lines that the file already has are left out.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use blobflow_runtime::Counter;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::ListError;
use super::error::invalid;
use super::text::Record;

const ENTRY_START: &[u8] = b"{\"file\":";

#[derive(Serialize)]
struct Entry<'a> {
    file: &'a str,
    line: u64,
    /// Tells apart the records of a JSON array that share a line.
    number: u64,
    problem: &'a str,
    record: &'a str,
    /// The exact bytes, where `record` cannot hold them.
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

pub(super) struct BadRecords {
    /// Without one, a bad record is an error.
    path: Option<PathBuf>,
    /// Sorted hashes of the lines from earlier runs.
    earlier: Vec<u64>,
    unwritten: Vec<u8>,
    count: Counter,
}

impl BadRecords {
    pub fn open(path: Option<&Path>, count: Counter) -> Result<Self, ListError> {
        let earlier = path.map(|path| read_earlier(path).map_err(failed(path))).transpose()?;
        let (path, earlier) = (path.map(Path::to_owned), earlier.unwrap_or_default());
        Ok(Self { path, earlier, unwritten: Vec::new(), count })
    }

    pub fn add(
        &mut self,
        file: &str,
        number: u64,
        record: &Record,
        problem: String,
    ) -> Result<(), ListError> {
        let line = record.line;
        let Some(path) = &self.path else {
            return Err(ListError::BadRecord { file: file.to_owned(), line, problem });
        };
        let hex = str::from_utf8(&record.bytes).is_err().then(|| hex::encode(&record.bytes));
        let record = &String::from_utf8_lossy(&record.bytes);
        let entry = Entry { file, line, number, problem: &problem, record, hex };
        let mut entry = serde_json::to_vec(&entry).map_err(|cause| failed(path)(cause.into()))?;
        entry.push(b'\n');
        if self.earlier.binary_search(&xxh3_64(&entry)).is_err() {
            self.unwritten.append(&mut entry);
        }
        self.count.add(1);
        Ok(())
    }

    /// Makes what was added durable.
    pub fn sync(&mut self) -> Result<(), ListError> {
        let Some(path) = self.path.as_ref().filter(|_| !self.unwritten.is_empty()) else {
            return Ok(());
        };
        let write =
            |mut file: File| file.write_all(&self.unwritten).and_then(|()| file.sync_data());
        lock(path).and_then(write).map_err(failed(path))?;
        self.unwritten.clear();
        Ok(())
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> ListError {
    move |cause| ListError::BadRecordsFile { file: path.display().to_string(), cause }
}

/// Shards may share the file, so each takes a lock, and drops what a killed writer left unfinished.
fn lock(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::FileExt;

    let file = File::options().read(true).append(true).create(true).open(path)?;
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
        hashes.push(xxh3_64(&line));
        line.clear();
    }
    hashes.sort_unstable();
    Ok(hashes)
}
