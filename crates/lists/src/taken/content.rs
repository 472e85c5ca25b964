//! Compares one list with the claims in the log, reading no more of it than it must.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::claim::{Claim, Claimant};
use super::log::Log;
use crate::choosing::{ListSettings, SavedChoice};
use crate::error::invalid;
use crate::finding::{Fingerprint, ListFile};
use crate::formats::{
    DENSE_MARKS, Kind, List, Opener, Outline, Outliner, Part, Pipe, Shard, decoded, is_plain,
};

/// Up to this size, a claim on Parquet covers the rows of all shards. One shard may have none.
const SMALL_PARQUET: u64 = 1 << 20;
/// How long a pipe may keep a job waiting for a comparison with lists that have no marks.
const PIPE_PATIENCE: Duration = Duration::from_secs(5);

/// What a claimed list is to the one at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kinship {
    Same,
    /// The same stored bytes, but the claim's offsets do not point into the text.
    SameFile,
    Start,
    Longer,
    /// It is longer and agrees at every mark, and is not there to compare the rest with.
    MaybeLonger,
}

enum Source<'a> {
    File(&'a ListFile),
    /// With a folder for the text that is read ahead.
    Pipe(&'a mut Pipe, &'a Path),
}

pub(crate) struct Content<'a> {
    pub(super) name: String,
    source: Source<'a>,
    settings: &'a ListSettings,
    /// Whether it is no text, and so has no start that could be another list.
    is_binary: bool,
    /// The digests of the stored bytes: of some parts of Parquet, or under `None` of all of a text.
    stored: HashMap<Option<Part>, u64>,
    pub(super) text: Option<Outline>,
    /// The text's digests at some sizes.
    starts: HashMap<u64, u64>,
    /// The offset just after the first record, or `u64::MAX` if there is none.
    first_record_end: Option<u64>,
    waited: Duration,
}

impl<'a> Content<'a> {
    /// `known` is the fingerprint of a file that the job has begun.
    pub fn of_file(
        file: &'a ListFile,
        known: Option<Fingerprint>,
        settings: &'a ListSettings,
    ) -> io::Result<Self> {
        let is_binary = settings.syntax.kind(file)? != Kind::Text;
        let mut content =
            Self { is_binary, ..Self::new(file.name(), Source::File(file), settings) };
        content.stored.extend(known.map(|known| (content.own_part(), known.digest)));
        Ok(content)
    }

    pub fn of_pipe(
        list: &'a mut List,
        spill: &'a Path,
        settings: &'a ListSettings,
    ) -> io::Result<Self> {
        let (name, first_record_end) = (list.name.clone(), Some(list.first_record_end()?));
        let pipe = list.pipe().ok_or_else(|| invalid("it is no pipe"))?;
        Ok(Self { first_record_end, ..Self::new(name, Source::Pipe(pipe, spill), settings) })
    }

    fn new(name: String, source: Source<'a>, settings: &'a ListSettings) -> Self {
        let (is_binary, stored, text, starts, first_record_end, waited) = Default::default();
        Self { name, source, settings, is_binary, stored, text, starts, first_record_end, waited }
    }

    pub(super) fn file(&self) -> Option<&'a ListFile> {
        if let Source::File(file) = self.source { Some(file) } else { None }
    }

    fn own_part(&self) -> Option<Part> {
        let columns = || SavedChoice::new(self.settings).read_columns();
        self.is_binary.then(|| Part { shard: self.settings.file_shard(), columns: columns() })
    }

    /// The digest that a checkpoint holds of a file.
    pub fn own_digest(&mut self) -> io::Result<u64> {
        self.stored_digest(self.own_part())
    }

    fn stored_digest(&mut self, part: Option<Part>) -> io::Result<u64> {
        let (None, Some(file)) = (self.stored.get(&part), self.file()) else {
            return Ok(self.stored.get(&part).copied().unwrap_or(0));
        };
        let found = match &part {
            Some(part) => Opener { part: part.clone(), ..self.settings.opener() }.digest(file)?,
            None => {
                let (mut bytes, mut magic) = (file.open_at(0)?.take(file.stat.size), Vec::new());
                bytes.by_ref().take(4).read_to_end(&mut magic)?;
                let outline =
                    Outliner::of(magic.chain(bytes), BTreeSet::new(), &self.settings.stop)?
                        .outline();
                let digest = outline.digest;
                self.text = self.text.take().or(is_plain(&magic).then_some(outline));
                digest
            }
        };
        self.stored.insert(part, found);
        Ok(found)
    }

    fn stamp(&self) -> Option<u64> {
        let stamp = self.file()?.stat.settled_stamp()?;
        Some(xxh3_64_with_seed(self.name.as_bytes(), stamp))
    }

    fn is_in_partition_of(&self, claim: &Claim) -> bool {
        self.file().is_none_or(|file| !file.folders.contradict(Path::new(&claim.file)))
    }

    /// The claims on files with the same stored bytes.
    pub(super) fn same_files(&mut self, log: &Log) -> io::Result<Vec<(u64, Kinship)>> {
        let Some(file) = self.file() else { return Ok(Vec::new()) };
        let (size, is_binary) = (file.stat.size, self.is_binary);
        let part_of = |claim: &Claim| claim.part.clone().filter(|_| is_binary);
        if let Some(claim) = self.stamp().and_then(|stamp| log.with_stamp(stamp)) {
            self.stored.extend(claim.stored.map(|(_, digest)| (claim.part.clone(), digest)));
        }
        let mut same = Vec::new();
        for part in log.parts_of_size(size).filter(|part| part.is_some() == is_binary) {
            for (id, claim) in log.with_stored((size, self.stored_digest(part.clone())?)) {
                if part_of(claim) == *part && self.is_in_partition_of(claim) {
                    let marked = claim.text.as_ref().filter(|text| !text.marks.is_empty());
                    self.text = self.text.take().or(marked.cloned());
                    let kinship = if marked.is_some() { Kinship::Same } else { Kinship::SameFile };
                    same.push((id, kinship));
                }
            }
        }
        Ok(same)
    }

    /// The `wanted` claims on the same text, on its start, or on a text that starts with it. A
    /// common header alone makes no kin.
    pub(super) fn kin(
        &mut self,
        log: &Log,
        wanted: impl Fn(&Claim) -> bool,
    ) -> io::Result<Vec<(u64, Kinship)>> {
        if self.is_binary {
            return Ok(Vec::new());
        }
        let (text, has_ended) = self.outline(log, &wanted)?;
        let is_candidate =
            |(_, claim): &(u64, &Claim)| wanted(claim) && self.is_in_partition_of(claim);
        let starts: Vec<_> = log.starts_of(&text).collect();
        let has_row_in_marks = text.marks.len() > usize::from(!text.ends_at_a_mark());
        let longer = log.extensions_of(&text.marks, text.size).filter(is_candidate);
        let longer = if has_ended && has_row_in_marks { longer.collect() } else { Vec::new() };

        self.starts.insert(text.size, text.digest);
        let sizes = starts.iter().map(|(_, size)| *size);
        let unknown: BTreeSet<_> = sizes.filter(|size| !self.starts.contains_key(size)).collect();
        if let Some(&most) = unknown.last() {
            let digests =
                Outliner::of(self.open_text()?.take(most), unknown, &self.settings.stop)?.digests;
            self.starts.extend(digests);
        }
        let mut kin = Vec::new();
        for (marks, size) in starts {
            let Some(&digest) = self.starts.get(&size) else { continue };
            for (id, claim) in log.with_text(&text.marks[..marks], size, digest) {
                if wanted(claim)
                    && self.is_in_partition_of(claim)
                    && size >= self.first_record_end()?
                {
                    let is_same = has_ended && size == text.size;
                    kin.push((id, if is_same { Kinship::Same } else { Kinship::Start }));
                }
            }
        }
        if !longer.is_empty() && self.first_record_end()? <= text.size {
            let kinship = |(id, claim)| Some((id, self.compare_with_longer(&text, claim)?));
            kin.extend(longer.into_iter().filter_map(kinship));
        }
        Ok(kin)
    }

    /// The text's outline, and whether that is all of it. A pipe is read ahead for as long as it may
    /// be the start of a `wanted` claim's text.
    fn outline(
        &mut self,
        log: &Log,
        wanted: impl Fn(&Claim) -> bool,
    ) -> io::Result<(Outline, bool)> {
        let Source::Pipe(pipe, spill) = &mut self.source else {
            self.stored_digest(None)?;
            let text = match self.text.take() {
                Some(text) => text,
                None => {
                    Outliner::of(self.open_text()?, BTreeSet::new(), &self.settings.stop)?.outline()
                }
            };
            return Ok((self.text.insert(text).clone(), true));
        };
        let unmarked = log
            .extensions_of(&[], 0)
            .take_while(|(_, it)| it.text.as_ref().is_some_and(|it| it.marks.is_empty()));
        let unmarked = unmarked.filter(|(_, claim)| wanted(claim));
        let longest_unmarked = unmarked.map(|(_, claim)| claim.size()).max().unwrap_or(0);
        let mut is_silent = false;
        loop {
            let text = pipe.outline();
            // If it is all of a known list so far, its end is likely to follow at once.
            let may_end = || log.starts_of(&text).any(|(_, size)| size == text.size);
            let is_undecided = log.extensions_of(&text.marks, text.size).any(|it| wanted(it.1))
                || text.size < longest_unmarked && self.waited < PIPE_PATIENCE
                || !is_silent && may_end();
            if pipe.has_ended() || !is_undecided {
                return Ok((self.text.insert(text).clone(), pipe.has_ended()));
            }
            let asked = Instant::now();
            is_silent = !pipe.read_ahead(spill, &self.settings.stop)?;
            if is_silent {
                self.waited += asked.elapsed();
            }
        }
    }

    fn open_text(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match &self.source {
            Source::File(file) => decoded(file)?,
            Source::Pipe(pipe, _) => Box::new(pipe.replay()),
        })
    }

    fn first_record_end(&mut self) -> io::Result<u64> {
        if let (None, Some(file)) = (self.first_record_end, self.file()) {
            let list = self.settings.opener().file(file);
            self.first_record_end = Some(list.map_err(invalid)?.first_record_end()?);
        }
        Ok(self.first_record_end.unwrap_or(u64::MAX))
    }

    /// The marks say nothing of the lines after the last one. The claimed list does, if it is still
    /// where it was.
    fn compare_with_longer(&self, text: &Outline, claim: &Claim) -> Option<Kinship> {
        if text.ends_at_a_mark() {
            return Some(Kinship::Longer);
        }
        let digest_in_original = || {
            let original = self.settings.inputs.file_at(&claim.file, &self.settings.stop)?;
            let bytes = decoded(&original).ok()?.take(claim.size());
            let found = Outliner::of(bytes, [text.size].into(), &self.settings.stop).ok()?;
            let is_unchanged = found.outline().digest == claim.text.as_ref()?.digest;
            found.digests.get(&text.size).copied().filter(|_| is_unchanged)
        };
        match claim.stored.and_then(|_| digest_in_original()) {
            Some(digest) => (digest == text.digest).then_some(Kinship::Longer),
            None => (text.marks.len() as u64 >= DENSE_MARKS).then_some(Kinship::MaybeLonger),
        }
    }

    /// A claim on all of this list, or on what has come of a pipe. Call it after [`Content::kin`].
    pub(super) fn claim(&mut self, by: Claimant, order: u64) -> io::Result<Claim> {
        let (size, mut part) = (self.file().map(|file| file.stat.size), self.own_part());
        if let Some(part) = part.as_mut().filter(|_| size <= Some(SMALL_PARQUET)) {
            part.shard = Shard::WHOLE;
        }
        let digest = self.stored_digest(part.clone())?;
        let (file, stamp, text) = (self.name.clone(), self.stamp(), self.text.clone());
        let stored = size.map(|size| (size, digest));
        Ok(Claim { by, file, stored, stamp, part, text, deal: digest, order, ..Claim::default() })
    }
}
