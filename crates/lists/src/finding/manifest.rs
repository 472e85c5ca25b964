//! A manifest lists some of a folder's files, and is read as any other list is. Datasets store them.
//!
//! It is one zstd frame with a checksum, of fields that each end with a NUL byte. The first is a
//! [`Header`] in JSON. Each file then has its path, its numbers, its notes' names, and an empty field.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::list_file::{ListFile, Stat};
use super::objects::Ranges;
use super::tree::Root;
use crate::error::invalid;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Header {
    V1 {
        /// Its place among the dataset's manifests, by which no two are the same list.
        number: u64,
        root: String,
        /// The job that wrote it, without the suffix of a shard.
        job: String,
        entries: u64,
    },
    /// It has no files, and says that those of the manifest `of` have been found below `root`.
    Moved { of: u64, root: String },
    /// It is never stored, and has the files that show which columns a folder gives.
    Examples,
}

/// A file that is to be a row.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    /// Relative to the root.
    pub path: Vec<u8>,
    pub size: u64,
    pub modified: i64,
    /// It stays the same when a folder above the file is moved. 0 for an object.
    pub stamp: u64,
    /// The files that describe it, each as what its path has after the file's stem.
    pub notes: Vec<Vec<u8>>,
}

impl Entry {
    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.path)?;
        write!(to, "\0{} {} {}\0", self.size, self.modified, self.stamp)?;
        self.notes
            .iter()
            .try_for_each(|note| to.write_all(note).and_then(|()| to.write_all(&[0])))?;
        to.write_all(&[0])
    }

    /// `None` at the end.
    pub fn read(from: &mut impl BufRead) -> io::Result<Option<Self>> {
        if from.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (path, numbers) = (read_field(from)?, read_field(from)?);
        let mut numbers = str::from_utf8(&numbers).unwrap_or_default().split(' ');
        let mut next = || numbers.next().unwrap_or_default();
        let numbers = (next().parse(), next().parse(), next().parse());
        let (Ok(size), Ok(modified), Ok(stamp)) = numbers else { return Err(damaged()) };
        let notes = std::iter::repeat_with(|| read_field(from));
        let notes = notes.take_while(|it| !it.as_ref().is_ok_and(Vec::is_empty));
        Ok(Some(Self { path, size, modified, stamp, notes: notes.collect::<Result<_, _>>()? }))
    }
}

fn damaged() -> io::Error {
    invalid("it is damaged; restore it")
}

fn read_field(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut field = Vec::new();
    from.read_until(0, &mut field)?;
    field.pop_if(|last| *last == 0).map(|_| field).ok_or_else(damaged)
}

pub(crate) type Entries = BufReader<Box<dyn Read + Send>>;

pub(crate) fn open(file: &ListFile) -> io::Result<(Header, Entries)> {
    let mut entries: Entries = BufReader::new(Box::new(zstd::Decoder::new(file.open_at(0)?)?));
    let header = serde_json::from_slice(&read_field(&mut entries)?);
    Ok((header.map_err(|_| invalid("it is damaged, or needs a later release"))?, entries))
}

/// `entries` have been written one after another.
pub(crate) fn encode(header: &Header, entries: &[u8]) -> io::Result<Bytes> {
    let mut manifest = zstd::Encoder::new(Vec::new(), 1)?;
    manifest.include_checksum(true)?;
    serde_json::to_writer(&mut manifest, header)?;
    manifest.write_all(&[0]).and_then(|()| manifest.write_all(entries))?;
    Ok(manifest.finish()?.into())
}

/// A manifest of `size` bytes as a list.
pub(crate) fn as_list(
    (path, size): (PathBuf, u64),
    content: impl Ranges + 'static,
    root: &Root,
    stop: &CancellationToken,
) -> ListFile {
    let file = ListFile::remote(path, Stat::of_object(size, "", None), content, stop);
    ListFile { root: Some(Arc::new(root.clone())), ..file }
}
