//! The files that a manifest lists. Only their notes are read here, and the fetcher reads the rest.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use blobflow_blob::Descriptor;
use blobflow_fetch::attachment::Attachment;
use blobflow_storage::{Object, io_error, wait};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use xxhash_rust::xxh3::xxh3_64;

use super::record::{Note, compose, too_large};
use super::{Reading, Sample, Samples};
use crate::error::{check_stop, invalid};
use crate::finding::manifest::{self, Entries, Entry, Header};
use crate::finding::siblings::{note_kind, split_extension};
use crate::finding::{Root, uri_of};
use crate::formats::rows::Cursor;
use crate::formats::text::buffer::Place;
use crate::setting::ALLOW_FILES;
use crate::{BATCH_BYTES, RECORD_LIMIT};

/// The notes of this many objects are asked for at once.
const AT_ONCE: usize = 64;
/// How many changed files the log names.
const CHANGES_NAMED: u64 = 10;

/// A note's bytes, `None` if it is gone, or what is wrong with it.
type NoteBytes = Result<Option<Bytes>, String>;

pub(super) struct FolderFiles {
    reading: Reading,
    root: Arc<Root>,
    entries: Entries,
    are_examples: bool,
    /// How many entries it has.
    total: u64,
    /// Its offset counts the entries of all shards.
    cursor: Cursor,
    changes: u64,
}

impl FolderFiles {
    pub fn open(reading: Reading) -> io::Result<Self> {
        let root = reading.file.root.clone().ok_or_else(|| invalid("it is no manifest"))?;
        let (header, entries) = manifest::open(&reading.file)?;
        let (are_examples, total) = match header {
            Header::V1 { entries, .. } => (false, entries),
            Header::Examples | Header::Moved { .. } => (true, 0),
        };
        Ok(Self {
            reading,
            root,
            entries,
            are_examples,
            total,
            cursor: Cursor::default(),
            changes: 0,
        })
    }

    fn path_of(&self, relative: &[u8]) -> PathBuf {
        self.root.path.join(OsStr::from_bytes(relative))
    }

    /// Whether a local file has another size than was listed. A later run lists it anew.
    fn has_changed(&mut self, entry: &Entry) -> bool {
        let path = self.path_of(&entry.path);
        let has_changed = fs::metadata(&path).is_ok_and(|found| found.len() != entry.size);
        self.changes += u64::from(has_changed);
        if has_changed && self.changes <= CHANGES_NAMED && !self.are_examples {
            tracing::warn!("{} has changed, and the next run adds it", path.display());
        }
        has_changed
    }

    fn read_local(&self, note: &[u8]) -> NoteBytes {
        let path = self.path_of(note);
        let read = |real: PathBuf| {
            if !self.root.allows(&real) {
                return Err(io::Error::other(format!(
                    "it is a link out of the input; allow its folder with {ALLOW_FILES}"
                )));
            }
            let mut bytes = Vec::new();
            File::open(real)?.take(RECORD_LIMIT as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
        };
        match path.canonicalize().and_then(read) {
            Ok(bytes) if bytes.len() > RECORD_LIMIT => Err(too_large(&path.to_string_lossy())),
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(format!("cannot read {}: {cause}", path.display())),
        }
    }

    fn sample(&self, entry: &Entry, end: Cursor, notes: impl Iterator<Item = NoteBytes>) -> Sample {
        let (own, path) = (Path::new(OsStr::from_bytes(&entry.path)), self.path_of(&entry.path));
        let name = path.strip_prefix(&self.root.base).unwrap_or(own).to_string_lossy();
        let note = |(path, bytes): (Vec<u8>, NoteBytes)| {
            let (name, column) = (
                String::from_utf8_lossy(&path).into(),
                note_kind(&path).unwrap_or_default().into(),
            );
            bytes.map(|bytes| bytes.map(|bytes| Note { name, column, bytes })).transpose()
        };
        let notes: Vec<_> = note_paths(entry).zip(notes).filter_map(note).collect();
        let is_plain = |part| matches!(part, Component::Normal(_));
        let record = match notes.into_iter().collect::<Result<Vec<_>, _>>() {
            _ if !self.root.allows(&path) || !own.components().all(is_plain) => Err(format!(
                "an unfinished job has listed it in {}; name that folder as an input too",
                self.root.path.display()
            )),
            // No later run would list it again, if it came back.
            _ if self.root.object.is_none() && matches!(path.try_exists(), Ok(false)) => {
                Err("it has gone since it was listed; restore it".to_owned())
            }
            notes => notes.and_then(|notes| compose(Some(&name), &notes, &self.reading.filled)),
        };
        // A bad example still shows its kinds of note.
        let record = record.or_else(|problem| {
            let blank = |path| note((path, Ok(Some(Bytes::new()))))?.ok();
            let blanks: Vec<_> = note_paths(entry).filter_map(blank).collect();
            if self.are_examples { compose(Some(&name), &blanks, &[]) } else { Err(problem) }
        });
        let body = Attachment::Input(Descriptor::new(uri_of(&path), 0, None));
        Sample {
            name: name.into(),
            record,
            bodies: vec![(0, body)],
            deal: xxh3_64(&entry.path),
            end,
        }
    }

    /// The shard's next entry that is unchanged, and the cursor after it.
    fn next_entry(&mut self) -> io::Result<Option<(Entry, Cursor)>> {
        while let Some(entry) = Entry::read(&mut self.entries)? {
            check_stop(&self.reading.stop)?;
            let offset = self.cursor.place.offset + 1;
            self.cursor.place = Place::after(0, offset);
            let is_own = self.are_examples || self.reading.shard.owns(xxh3_64(&entry.path));
            if is_own && (self.root.object.is_some() || !self.has_changed(&entry)) {
                self.cursor.records += 1;
                return Ok(Some((entry, self.cursor)));
            }
        }
        Ok(None)
    }

    fn next_local(&mut self) -> io::Result<Vec<Sample>> {
        let entry = self.next_entry()?.into_iter();
        let notes =
            |entry: &Entry| note_paths(entry).map(|it| self.read_local(&it)).collect::<Vec<_>>();
        Ok(entry.map(|(entry, end)| self.sample(&entry, end, notes(&entry).into_iter())).collect())
    }

    fn next_objects(&mut self, folder: &Object) -> io::Result<Vec<Sample>> {
        let entries = std::iter::from_fn(|| self.next_entry().transpose()).take(AT_ONCE);
        let entries = entries.collect::<io::Result<Vec<_>>>()?;
        let is_allowed = |entry: &&(Entry, Cursor)| self.root.allows(&self.path_of(&entry.0.path));
        let keys = entries.iter().filter(is_allowed).flat_map(|it| note_paths(&it.0));
        let objects: Vec<_> = keys.map(|key| folder.join(&String::from_utf8_lossy(&key))).collect();
        let notes =
            stream::iter(objects).map(read_object).buffered(AT_ONCE).try_collect::<Vec<_>>();
        let mut notes = wait(&self.reading.stop, notes)??.into_iter();
        let sample = |it: &(Entry, Cursor)| {
            let count = if is_allowed(&it) { it.0.notes.len() } else { 0 };
            self.sample(&it.0, it.1, notes.by_ref().take(count))
        };
        Ok(entries.iter().map(sample).collect())
    }
}

fn note_paths(entry: &Entry) -> impl Iterator<Item = Vec<u8>> {
    entry.notes.iter().map(|end| [split_extension(&entry.path).0, end].concat())
}

async fn read_object(object: Object) -> io::Result<NoteBytes> {
    let read = async {
        let mut chunks = object.operator().reader(&object.key).await?.into_stream(..).await?;
        let mut bytes = Vec::new();
        while bytes.len() <= RECORD_LIMIT
            && let Some(chunk) = chunks.try_next().await?
        {
            bytes.extend(chunk.to_vec());
        }
        Ok(bytes)
    };
    match read.await.map_err(io_error) {
        Ok(bytes) if bytes.len() > RECORD_LIMIT => Ok(Err(too_large(&object.url()))),
        Ok(bytes) => Ok(Ok(Some(bytes.into()))),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Ok(None)),
        Err(cause) => Err(cause),
    }
}

impl Samples for FolderFiles {
    fn examples(&mut self) -> io::Result<Vec<Sample>> {
        let (mut all, mut bytes) = (Vec::new(), 0);
        while self.are_examples
            && let Some(mut more) = self.next()?
        {
            // The last few show the kinds of text, so only large ones are passed over.
            more.retain(|it| bytes < 32 * BATCH_BYTES || it.weight() < 4096);
            bytes += more.iter().map(Sample::weight).sum::<usize>();
            all.append(&mut more);
        }
        Ok(all)
    }

    fn seek(&mut self, cursor: Cursor) -> io::Result<()> {
        self.cursor = cursor;
        (0..cursor.place.offset).try_for_each(|_| Entry::read(&mut self.entries).map(drop))
    }

    fn next(&mut self) -> io::Result<Option<Vec<Sample>>> {
        let samples = match self.root.object.clone() {
            Some(folder) => self.next_objects(&folder)?,
            None => self.next_local()?,
        };
        Ok(Some(samples).filter(|all| !all.is_empty()))
    }

    fn stored_bytes_read(&self) -> u64 {
        self.reading.file.stat.size * self.cursor.place.offset / self.total.max(1)
    }
}
