//! The samples of a WebDataset tar: runs of files whose names agree up to the first dot.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use blobflow_fetch::attachment::Attachment;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::members::{Content, Member, Members};
use super::record::{Note, compose, too_large};
use super::{Reading, Sample, Samples};
use crate::error::invalid;
use crate::finding::siblings::{names_of_media, note_kind, subject_of};
use crate::formats::Format;
use crate::formats::rows::Cursor;
use crate::formats::text::buffer::Place;
use crate::names::same_name;
use crate::setting::{FETCH, FORMAT};

/// The first samples show the columns: this many, or those in this many bytes.
const EXAMPLES: (usize, u64) = (1000, 4 << 20);
/// A larger tar goes to one shard whole, so that the others need not read it.
const LARGEST_SHARED: u64 = 64 << 20;
const MOST_MEMBERS: usize = 100_000;

/// The bytes by which a tar is recognised. Hashing all would read it twice, in every shard.
pub(crate) fn identifying_ranges(size: u64) -> Vec<Range<u64>> {
    const END: u64 = 1 << 20;
    if size <= 4 * END {
        return std::iter::once(0..size).collect();
    }
    let between = (1..8).map(|eighth| size / 8 * eighth).map(|start| start..start + (16 << 10));
    std::iter::once(0..END).chain(between).chain(std::iter::once(size - END..size)).collect()
}

pub(super) struct Tar {
    reading: Reading,
    members: Members,
    /// Whether the user has said that it holds samples.
    is_declared: bool,
    /// The number by which all its samples are dealt, if it is large.
    deal: Option<u64>,
    /// Of this shard, up to the next sample.
    records: u64,
    /// The rows up to this one were read by an earlier run.
    resumed_at: u64,
}

impl Tar {
    pub fn open(reading: Reading, is_declared: bool) -> io::Result<Self> {
        let members = Members::open(&reading.file, 0, &reading.stop)?;
        members.check_end()?;
        Ok(Self { reading, members, is_declared, deal: None, records: 0, resumed_at: 0 })
    }

    /// The files of the next sample, which are none at the end. `is_own` judges its key.
    fn next_group(&mut self, is_own: impl Fn(&str) -> bool) -> io::Result<Option<Vec<Member>>> {
        let Some(key) = self.members.peek()?.map(|name| split_key(name).0.to_owned()) else {
            return Ok(None);
        };
        let (mut group, mut held, is_own) = (Vec::new(), 0, is_own(&key));
        while self.members.peek()?.is_some_and(|name| split_key(name).0 == key) {
            group.extend(self.members.take(is_own, &mut held)?);
            if group.len() > MOST_MEMBERS {
                return Err(invalid(format!(
                    "over {MOST_MEMBERS} of its files start with {key:?} and a dot, which makes them one sample; \
                     unpack it, and set {FORMAT} to files"
                )));
            }
        }
        Ok(Some(group))
    }

    /// One row if the sources name the sample's files by their extensions, and otherwise one for each
    /// media file.
    fn rows_of(&self, group: Vec<Member>) -> Vec<Sample> {
        let Reading { sources, filled, .. } = &self.reading;
        let source_of = |it: &Member| {
            sources.iter().position(|source| same_name(source, split_key(&it.name).1))
        };
        let (bodies, notes): (Vec<_>, Vec<_>) = group
            .into_iter()
            .partition(|it| source_of(it).is_some() || note_kind(it.name.as_bytes()).is_none());
        let rows: Vec<Vec<_>> = match bodies.iter().any(|it| source_of(it).is_some()) {
            true => vec![bodies.into_iter().filter_map(|it| Some((source_of(&it)?, it))).collect()],
            false => bodies.into_iter().map(|it| vec![(0, it)]).collect(),
        };
        // A note with the name of one of the media files belongs to that alone.
        let (mut shared, mut own) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        if let (2.., false) = (rows.len(), notes.is_empty()) {
            own.extend(
                rows.iter()
                    .flat_map(|row| names_of_media(row[0].1.name.as_bytes()))
                    .map(|it| (it.to_vec(), Vec::new())),
            );
        }
        for note in &notes {
            let subject = subject_of(note.name.as_bytes());
            let is_for_all = subject == split_key(&note.name).0.as_bytes();
            match own.get_mut(subject).filter(|_| !is_for_all) {
                Some(own) => own.push(note),
                None => shared.push(note),
            }
        }
        let sample = |name: &str, record, bodies| {
            let deal = self.deal.unwrap_or_else(|| xxh3_64(split_key(name).0.as_bytes()));
            Sample { name: name.to_owned(), record, bodies, deal, end: Cursor::default() }
        };
        if let ([], [first, ..]) = (&rows[..], &notes[..]) {
            let problem = format!(
                "no media file lies beside it. If it is one itself, set {FETCH} to {}. If the files are out \
                 of order, unpack the tar and set {FORMAT} to files",
                split_key(&first.name).1
            );
            return vec![sample(&first.name, Err(problem), Vec::new())];
        }
        let row = |members: Vec<(usize, Member)>| {
            let name = members[0].1.name.clone();
            let names = names_of_media(name.as_bytes());
            let own = names
                .iter()
                .take(1 + usize::from(names[0] != names[1]))
                .filter_map(|it| own.get(*it))
                .flatten();
            let notes = shared
                .iter()
                .chain(own)
                .map(|note| as_note(note, names.contains(&subject_of(note.name.as_bytes()))));
            let bodies: Result<Vec<_>, _> =
                members.into_iter().map(|(nth, it)| Ok((nth, as_body(it)?))).collect();
            match (notes.collect::<Result<Vec<_>, _>>(), bodies) {
                (Ok(notes), Ok(bodies)) => {
                    sample(&name, compose(Some(&name), &notes, filled), bodies)
                }
                (Err(problem), _) | (_, Err(problem)) => sample(&name, Err(problem), Vec::new()),
            }
        };
        rows.into_iter().map(row).collect()
    }
}

/// A member's name up to the first dot after its folders, and the rest.
fn split_key(name: &str) -> (&str, &str) {
    let start = name.rfind('/').map_or(0, |at| at + 1);
    name[start..].find('.').map_or((name, ""), |at| (&name[..start + at], &name[start + at + 1..]))
}

/// `KEY.txt` gives the column `txt`, and `KEY.en.txt` gives `en_txt` unless it `is_namesake` of the media.
fn as_note(member: &Member, is_namesake: bool) -> Result<Note, String> {
    let (name, kind) = (member.name.clone(), note_kind(member.name.as_bytes()).unwrap_or_default());
    let column = if is_namesake {
        kind.to_owned()
    } else {
        split_key(&name).1.to_lowercase().replace('.', "_")
    };
    match &member.content {
        Content::Bytes(bytes) => Ok(Note { name, column, bytes: bytes.clone() }),
        Content::Range(_) => Err(too_large(&name)),
        Content::Unusable(problem) => Err(format!("{name} {problem}")),
    }
}

fn as_body(member: Member) -> Result<Attachment, String> {
    match member.content {
        Content::Bytes(bytes) => Ok(Attachment::Bytes(bytes)),
        Content::Range(place) => Ok(Attachment::Input(place)),
        Content::Unusable(problem) => Err(format!("it {problem}")),
    }
}

impl Samples for Tar {
    fn examples(&mut self) -> io::Result<Vec<Sample>> {
        let (mut examples, mut names) = (Vec::new(), Vec::new());
        while examples.len() < EXAMPLES.0
            && self.members.offset() < EXAMPLES.1
            && let Some(group) = self.next_group(|_| true)?
        {
            names.extend(group.iter().map(|it| it.name.clone()));
            examples.extend(self.rows_of(group));
        }
        let is_list = |name: &String| Format::of_path(name.as_ref()).is_some();
        let is_fetched =
            |name: &String| self.reading.sources.iter().any(|it| same_name(it, split_key(name).1));
        if let Some(first) = names.first().filter(|_| {
            !self.is_declared && names.iter().all(is_list) && !names.iter().any(is_fetched)
        }) {
            return Err(invalid(format!(
                "it holds lists such as {first}, and no media; unpack it"
            )));
        }
        let size = self.reading.file.stat.size;
        self.deal =
            (size > LARGEST_SHARED).then(|| xxh3_64_with_seed(names.concat().as_bytes(), size));
        self.seek(Cursor::default()).map(|()| examples)
    }

    fn seek(&mut self, cursor: Cursor) -> io::Result<()> {
        self.members = Members::open(&self.reading.file, cursor.place.offset, &self.reading.stop)?;
        (self.records, self.resumed_at) = (cursor.place.records_before(), cursor.records);
        Ok(())
    }

    fn next(&mut self) -> io::Result<Option<Vec<Sample>>> {
        let (shard, deal, start) = (self.reading.shard, self.deal, self.members.offset());
        if deal.is_some_and(|deal| !shard.owns(deal)) {
            return Ok(None);
        }
        let is_own = |key: &str| deal.is_some() || shard.owns(xxh3_64(key.as_bytes()));
        let Some(group) = self.next_group(is_own)? else { return Ok(None) };
        // A resumed job reads this sample again, since it may have more rows.
        let (mut rows, place) = (self.rows_of(group), Place::after(self.records, start));
        for row in &mut rows {
            self.records += 1;
            row.end = Cursor { records: self.records, place };
        }
        rows.retain(|row| row.end.records > self.resumed_at);
        Ok(Some(rows))
    }

    fn stored_bytes_read(&self) -> u64 {
        self.members.offset().min(self.reading.file.stat.size)
    }
}
