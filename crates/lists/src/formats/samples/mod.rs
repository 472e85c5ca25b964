//! Rows that bring their bodies: the files of a manifest, and the samples of a tar.
//!
//! Each reader gives [`Sample`]s, whose captions and JSON are joined into one JSON record.

mod failures;
mod folder;
mod members;
mod record;
mod tar;

use std::collections::VecDeque;
use std::io;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::Field;
use blobflow_fetch::attachment::{self, Attachment};
use tokio_util::sync::CancellationToken;

use self::failures::Failures;
use self::folder::FolderFiles;
use self::tar::Tar;
pub(super) use self::tar::identifying_ranges;
use super::rows::{BadRecord, Cursor, Rows, Stretch};
use super::shard::{Part, Shard};
use super::text::Parser;
use super::text::json::{Json, Shapes};
use super::{Kind, Syntax};
use crate::BATCH_BYTES;
use crate::finding::ListFile;

/// One row.
struct Sample {
    /// Its media file, for messages.
    name: String,
    /// Its columns, or what is wrong with it.
    record: Result<String, String>,
    /// Each with the index of its source among the job's.
    bodies: Vec<(usize, Attachment)>,
    /// Decides its shard.
    deal: u64,
    /// Just after it. The records are those of the shard alone.
    end: Cursor,
}

/// Reads the samples of one shard.
trait Samples: Send {
    /// The records that show the columns, and the sources that have bodies. It consumes nothing.
    fn examples(&mut self) -> io::Result<Vec<Sample>>;

    fn seek(&mut self, cursor: Cursor) -> io::Result<()>;

    /// Some more, which may be none, or `None` at the end.
    fn next(&mut self) -> io::Result<Option<Vec<Sample>>>;

    /// How much of the list lies behind, from 0 to its size.
    fn stored_bytes_read(&self) -> u64;
}

/// What all readers need to know of the job.
#[derive(Clone)]
struct Reading {
    file: ListFile,
    shard: Shard,
    sources: Vec<String>,
    /// The keys that are left out.
    filled: Vec<String>,
    stop: CancellationToken,
}

pub(crate) struct SampleList {
    samples: Box<dyn Samples>,
    unread: VecDeque<Sample>,
    json: Json,
    /// The name of each source's column of attachments.
    attached: Vec<String>,
    fields: Vec<Field>,
    cursor: Cursor,
    taken_to: u64,
    /// The rows of the last batch, without their bodies.
    last: Vec<Sample>,
}

impl SampleList {
    pub fn open(
        kind: Kind,
        file: &ListFile,
        syntax: &Syntax,
        part: &Part,
        stop: &CancellationToken,
    ) -> io::Result<Self> {
        let sources = match &syntax.fetched[..] {
            [] => syntax.sources().map(str::to_owned).collect(),
            fetched => fetched.to_vec(),
        };
        let attached: Vec<_> = sources.iter().map(|source| attachment::field(source)).collect();
        let (file, filled, stop) = (file.clone(), syntax.filled.clone(), stop.clone());
        let reading = Reading { file, shard: part.shard, sources, filled, stop };
        let mut samples: Box<dyn Samples> = match kind {
            Kind::Manifest => Box::new(FolderFiles::open(reading)?),
            Kind::Failures => Box::new(Failures::open(reading)?),
            _ => Box::new(Tar::open(reading, syntax.format.is_some())?),
        };
        let (examples, mut shapes) = (samples.examples()?, Shapes::typed(!syntax.has_target));
        examples.iter().flat_map(|it| &it.record).try_for_each(|record| shapes.add(record))?;
        syntax.types.iter().for_each(|types| shapes.retype(types));
        let json = Json::of_shapes(shapes, syntax, part).typed();
        let has_bodies = |nth: &usize| {
            *nth == 0 || examples.iter().flat_map(|it| &it.bodies).any(|it| it.0 == *nth)
        };
        let own = (0..attached.len()).filter(has_bodies).map(|nth| attached[nth].clone());
        let fields = json.fields().into_iter().chain(own).collect();
        let attached = attached.iter().map(|field| field.name().clone()).collect();
        let (unread, cursor, taken_to, last) = Default::default();
        Ok(Self { samples, unread, json, attached, fields, cursor, taken_to, last })
    }

    fn next(&mut self) -> io::Result<Option<Sample>> {
        while self.unread.is_empty()
            && let Some(more) = self.samples.next()?
        {
            self.unread = more.into();
        }
        Ok(self.unread.pop_front())
    }

    /// The columns of the last batch, in the order of the fields.
    fn finish(&mut self) -> Vec<ArrayRef> {
        let mut plain = self.json.finish().into_iter();
        let column = |field: &Field| {
            if !attachment::is_column(field.name()) {
                return plain.next();
            }
            let body = |sample: &mut Sample| {
                let at =
                    sample.bodies.iter().position(|it| self.attached[it.0] == *field.name())?;
                Some(sample.bodies.swap_remove(at).1)
            };
            Some(attachment::column(&self.last.iter_mut().map(body).collect::<Vec<_>>()))
        };
        self.fields.iter().filter_map(column).collect()
    }
}

impl Sample {
    fn as_bad(&self, problem: &str) -> BadRecord {
        let (number, bytes) = (self.end.records, self.name.clone().into());
        BadRecord { number, line: None, bytes, problem: format!("{}: {problem}", self.name) }
    }

    fn weight(&self) -> usize {
        let size = |it: &(_, Attachment)| {
            if let Attachment::Bytes(bytes) = &it.1 { bytes.len() } else { 0 }
        };
        self.bodies.iter().map(size).sum::<usize>() + self.record.as_ref().map_or(0, String::len)
    }
}

impl Rows for SampleList {
    fn fields(&self) -> io::Result<Vec<Field>> {
        Ok(self.fields.clone())
    }

    fn adopt(&mut self, fields: &[Field]) -> bool {
        self.fields = fields.to_vec();
        let plain = fields.iter().filter(|field| !attachment::is_column(field.name()));
        self.json.adopt(&plain.cloned().collect::<Vec<_>>())
    }

    fn examples(&self) -> (&[String], Option<&str>) {
        self.json.examples()
    }

    fn begin(&mut self, _deal: u64, taken_to: u64) {
        self.taken_to = taken_to;
    }

    fn seek(&mut self, _: &ListFile, cursor: Cursor) -> io::Result<()> {
        self.cursor = cursor;
        self.samples.seek(cursor)
    }

    fn read(&mut self, most: usize) -> io::Result<Option<Stretch>> {
        let (mut bad, mut bytes) = (Vec::new(), 0);
        self.last.clear();
        while self.last.len() + bad.len() < most
            && bytes < BATCH_BYTES
            && let Some(sample) = self.next()?
        {
            (self.cursor, bytes) = (sample.end, bytes + sample.weight());
            match sample.record.as_ref().map_err(String::clone).and_then(|it| self.json.append(it))
            {
                Ok(()) => self.last.push(sample),
                Err(problem) => bad.push(sample.as_bad(&problem)),
            }
        }
        let rows = self.last.len();
        Ok((rows + bad.len() > 0).then(|| Stretch { arrays: self.finish(), rows, bad }))
    }

    fn cursor(&self) -> Cursor {
        self.cursor
    }

    fn cursor_after(&self, row: usize) -> (Cursor, u64) {
        (self.last[row].end, self.last[row].end.records)
    }

    fn deal_of(&self, row: usize) -> Option<u64> {
        Some(self.last[row].deal)
    }

    fn bad_record(&self, _: &RecordBatch, row: usize, problem: String) -> BadRecord {
        self.last[row].as_bad(&problem)
    }

    fn taken_records(&self) -> u64 {
        self.taken_to
    }

    fn stored_bytes_read(&self) -> u64 {
        self.samples.stored_bytes_read()
    }
}
