//! Turns a sealed draft into the files of the output format.
//!
//! A commit may be repeated after a crash, or run beside that of a run which was taken over. So each
//! step is skipped if its file exists, no such file is replaced, and the draft is removed last.

use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow_array::RecordBatch;
use blobflow_blob::Takedowns;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::{Draft, Folder};
use crc32fast::Hasher;

use crate::error::{ExportError, until_settled};
use crate::format::draft::ShardDraft;
use crate::format::layout::{Layout, OutputFormat};
use crate::format::withdrawal::{self, Withdrawn};
use crate::format::{contents, metadata, parquet_reader, parquet_shard};
use crate::index::{self, ParquetFile};
use crate::ranges::{self, FileRange, ListedFile, Ranges};

/// Small files are written in groups of about this size. A larger file is streamed.
const GROUP_BYTES: u64 = 8 << 20;

/// What a draft becomes.
pub(crate) enum Slot {
    /// The shard with this number, and its index.
    Shard(u64),
    /// Only an index, because every row was skipped. It has this stem.
    IndexOnly(String),
}

pub(crate) fn taken(folder: &Folder, name: &str) -> ExportError {
    let path = folder.root().join(name);
    ExportError::Refused(format!("{} is not from this job; use an empty folder", path.display()))
}

/// All methods block.
#[derive(Clone)]
pub(crate) struct Publisher {
    pub folder: Folder,
    pub layout: Layout,
    pub takedowns: Arc<Takedowns>,
    pub context: TaskContext,
    /// Whether the drafts are an earlier run's.
    pub is_recovery: bool,
}

impl Publisher {
    pub(crate) fn publish(&self, slot: Slot, draft: &ShardDraft) -> Result<(), TaskError> {
        self.context.fail_point("export.rename")?;
        let (mut is_new, mut gone) = (false, self.gone(draft)?);
        // A draft that is withdrawn whole leaves no file to show that it has been dealt with.
        while self.takedowns.files().is_empty() || !matches!(gone, [None | Some(true), Some(true)])
        {
            match until_settled(|| self.write(&slot, draft, &mut is_new)) {
                Ok(withdrawn) => {
                    if is_new {
                        self.count(draft, &withdrawn);
                    }
                    break;
                }
                // The earlier run may have woken, published the draft and removed it.
                Err(error) => match self.gone(draft) {
                    Ok(now) if now != gone => gone = now,
                    _ => return Err(error),
                },
            }
        }
        self.remove(draft)
    }

    /// Whether an earlier run has begun to remove the tar and the rows, where the draft has them.
    fn gone(&self, draft: &ShardDraft) -> Result<[Option<bool>; 2], ExportError> {
        let is_gone = |files: &Draft| {
            let first = files.names().next().filter(|_| self.is_recovery);
            first.map(|name| self.folder.has(name).map(|has| !has)).transpose()
        };
        Ok([is_gone(&draft.tar)?, is_gone(&draft.rows)?])
    }

    /// Writes the files that are missing. `is_new` is set if the shard is among them.
    fn write(
        &self,
        slot: &Slot,
        draft: &ShardDraft,
        is_new: &mut bool,
    ) -> Result<Withdrawn, TaskError> {
        let withdrawn = Withdrawn::among(draft.rows.reader(&self.folder), &self.takedowns)?;
        match slot {
            &Slot::Shard(number) => {
                if !self.has_samples(number, draft, &withdrawn)? {
                    *is_new = true;
                    self.publish_samples(number, draft, &withdrawn)?;
                }
                self.context.fail_point("export.index")?;
                self.index_samples(number, draft, &withdrawn)?;
                if !self.layout.lists_every_row {
                    self.index_skipped(&self.layout.stem(number), draft)?;
                }
            }
            Slot::IndexOnly(stem) => *is_new |= self.index_skipped(stem, draft)?,
        }
        Ok(withdrawn)
    }

    fn remove(&self, draft: &ShardDraft) -> Result<(), TaskError> {
        for files in [&draft.tar, &draft.rows] {
            self.context.fail_point("export.remove_draft")?;
            files.remove(&self.folder).map_err(ExportError::from)?;
        }
        Ok(())
    }

    /// Whether an earlier commit has published them.
    fn has_samples(
        &self,
        number: u64,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
    ) -> Result<bool, ExportError> {
        let (folder, name) = (&self.folder, self.layout.last_file(number));
        let is_there = folder.has(&name)?;
        // A draft that is renamed and its final name never exist together.
        if is_there
            && self.layout.format == OutputFormat::WebDataset
            && draft.tar.is_renamed(folder)
            && withdrawn.keys.is_empty()
            && draft.tar.names().next().map_or(Ok(false), |draft| folder.has(draft))?
        {
            return Err(taken(folder, &name));
        }
        Ok(is_there)
    }

    fn publish_samples(
        &self,
        number: u64,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
    ) -> Result<(), TaskError> {
        let (folder, name) = (&self.folder.if_absent(), self.layout.last_file(number));
        let is_withdrawn = withdrawn.keys.len() as u64 == draft.totals.samples;
        if self.is_recovery && !is_withdrawn {
            draft.verify(folder)?;
        }
        match self.layout.format() {
            OutputFormat::WebDataset if withdrawn.keys.is_empty() => {
                draft.tar.publish(folder, &name).map_err(ExportError::from)?
            }
            // A download's index goes on listing those rows, so it needs its shard.
            OutputFormat::WebDataset if is_withdrawn && !self.layout.lists_every_row => {}
            OutputFormat::WebDataset => {
                let mut file = folder.create(&name).map_err(ExportError::from)?;
                let copied = contents::copy_tar(draft.tar.reader(folder), &mut file, |it| {
                    !withdrawn.has_file(it)
                });
                copied.map_err(ExportError::output(folder.root()))?;
                file.finish().map_err(ExportError::from)?
            }
            OutputFormat::Parquet => parquet_shard::write(
                draft,
                &self.takedowns,
                folder,
                (&name, is_withdrawn && self.layout.lists_every_row),
                self.context.spill_dir(),
            )?,
            OutputFormat::Files => self.unpack(draft, withdrawn, "", &name)?,
            OutputFormat::Folders => {
                self.unpack(draft, withdrawn, &(self.layout.shard(number) + "/"), &name)?
            }
        }
        Ok(())
    }

    /// Visits a draft's rows as an index is to list them.
    fn for_each_listed(
        &self,
        draft: &ShardDraft,
        visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let rows = draft.rows.reader(&self.folder);
        match self.layout.lists_every_row {
            true => withdrawal::for_each_marked_batch(rows, &self.takedowns, visit),
            false => withdrawal::for_each_batch(rows, &self.takedowns, visit),
        }
    }

    /// Lists a draft's skipped rows, unless an earlier commit has. Returns whether it did.
    fn index_skipped(&self, stem: &str, draft: &ShardDraft) -> Result<bool, TaskError> {
        let (folder, name) = (self.folder.if_absent(), self.layout.index(stem));
        let has_rows = self.layout.lists_every_row || draft.totals.skipped > 0;
        if !has_rows || folder.has(&name).map_err(ExportError::from)? {
            return Ok(false);
        }
        let mut file = ParquetFile::new(&folder, &name);
        self.for_each_listed(draft, |rows| {
            let rows = match self.layout.lists_every_row {
                // All of a download's index files have the same columns.
                true => ranges::with(&rows, &Ranges::new())?,
                false => ranges::without(&index::skipped_in(&rows)?)?,
            };
            Ok(file.write(&index::with_shard(&rows, "")?)?)
        })?;
        Ok(file.finish().map(|()| true)?)
    }

    /// Writes the index of a published shard, unless an earlier commit has.
    fn index_samples(
        &self,
        number: u64,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
    ) -> Result<(), TaskError> {
        let (folder, name) =
            (self.folder.if_absent(), self.layout.sample_index(&self.layout.stem(number)));
        let (samples, lists_every_row) = (
            draft.totals.samples.saturating_sub(withdrawn.keys.len() as u64),
            self.layout.lists_every_row,
        );
        // An earlier release may have published an export's shard, which then stays without an index.
        let is_needless = !lists_every_row && (samples == 0 || self.gone(draft)?[1] == Some(true));
        if is_needless || folder.has(&name).map_err(ExportError::from)? {
            return Ok(());
        }
        let shard = self.layout.shard(number);
        let moved = self.moved_ranges(&shard, draft, withdrawn)?;
        let (mut file, mut listed) = (ParquetFile::new(&folder, &name), 0);
        self.for_each_listed(draft, |mut rows| {
            listed += index::has_sample(&rows).true_count() as u64;
            if moved.is_some()
                || !rows.schema_ref().fields().iter().any(|it| ranges::holds_ranges(it))
            {
                rows = ranges::with(&rows, moved.as_ref().unwrap_or(&Ranges::new()))?;
            }
            let rows = if lists_every_row { rows } else { index::samples_in(&rows)? };
            Ok(file.write(&index::with_shard(&rows, &shard)?)?)
        })?;
        // Samples that came from no row are not listed, and an index must not hide them.
        if lists_every_row || listed == samples { Ok(file.finish()?) } else { Ok(()) }
    }

    /// Where the files lie in the published `shard`, unless that is where they lie in the draft.
    fn moved_ranges(
        &self,
        shard: &str,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
    ) -> Result<Option<Ranges>, TaskError> {
        let format = self.layout.format();
        if format == OutputFormat::WebDataset && withdrawn.keys.is_empty() {
            return Ok(None);
        }
        let (mut files, mut first_row) = (Vec::new(), 0);
        withdrawal::for_each_batch(draft.rows.reader(&self.folder), &self.takedowns, |rows| {
            let samples = index::samples_in(&rows)?;
            files.extend(ranges::files_in(&samples, first_row));
            first_row += samples.num_rows() as u64;
            Ok(())
        })?;
        let fault =
            |cause| ExportError::output(&self.folder.root().join(shard))(io::Error::other(cause));
        if format == OutputFormat::Parquet && !files.is_empty() {
            let file = parquet_reader::open(&self.folder, shard).map_err(fault)?;
            return Ok(Some(contents::of_parquet(file.metadata(), &files).unwrap_or_default()));
        }
        let at_start = |file: ListedFile| Some((file.name, FileRange { offset: 0, ..file.range? }));
        let mut all: Ranges = files.into_iter().filter_map(at_start).collect();
        if format == OutputFormat::WebDataset && !all.is_empty() {
            let found = contents::of_tar(&self.folder, shard, &mut |name, range, _| {
                all.entry(name).and_modify(|known| known.offset = range.offset);
                Ok(())
            });
            found.map_err(fault)?;
        }
        Ok(Some(all))
    }

    /// Writes each member of the tar as a file whose name starts with `prefix`, and then `last`.
    fn unpack(
        &self,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
        prefix: &str,
        last: &str,
    ) -> Result<(), TaskError> {
        let (folder, fault) = (&self.folder, ExportError::output(self.folder.root()));
        let (mut archive, mut group, mut size) =
            (tar::Archive::new(draft.tar.reader(folder)), Vec::new(), 0);
        for member in archive.entries().map_err(&fault)? {
            let mut member = member.map_err(&fault)?;
            let name = format!("{prefix}{}", String::from_utf8_lossy(&member.path_bytes()));
            if withdrawn.has_file(&name[prefix.len()..]) {
                // A commit that was cut short may have written it.
                folder.remove(&name).map_err(ExportError::from)?;
                continue;
            }
            if member.size() > GROUP_BYTES {
                let mut file = folder.create(&name).map_err(ExportError::from)?;
                io::copy(&mut member, &mut file).map_err(&fault)?;
                file.finish().map_err(ExportError::from)?;
                continue;
            }
            let mut bytes = Vec::with_capacity(member.size() as usize);
            size += member.read_to_end(&mut bytes).map_err(&fault)? as u64 + 512;
            group.push((name, bytes.into()));
            if size >= GROUP_BYTES {
                if self.context.token().is_cancelled() {
                    return Err(TaskError::Cancelled);
                }
                folder.write_all(std::mem::take(&mut group)).map_err(ExportError::from)?;
                size = 0;
            }
        }
        // The last checksum is at the end.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        folder.write_all(group).and_then(|()| folder.sync_files()).map_err(ExportError::from)?;

        let mut file = folder.if_absent().create(last).map_err(ExportError::from)?;
        let (mut crc, is_piece) = (Hasher::new(), self.layout.format() == OutputFormat::Files);
        let checksum =
            |crc: &_| if is_piece { metadata::checksum_line(crc) } else { String::new() };
        let mut put = |crc: &mut Hasher, lines: &[u8]| {
            crc.update(lines);
            file.write_all(lines).map_err(&fault)
        };
        put(&mut crc, checksum(&Hasher::new()).as_bytes())?;
        withdrawal::for_each_batch(draft.rows.reader(folder), &self.takedowns, |rows| {
            Ok(put(&mut crc, &metadata::lines(&index::samples_in(&rows)?)?)?)
        })?;
        file.write_all(checksum(&crc).as_bytes()).map_err(&fault)?;
        Ok(file.finish().map_err(ExportError::from)?)
    }

    fn count(&self, ShardDraft { tar, totals, .. }: &ShardDraft, withdrawn: &Withdrawn) {
        let add = |name: &str, count| self.context.counter(&format!("committed.{name}")).add(count);
        let is_tar = self.layout.format == OutputFormat::WebDataset;
        let samples = totals.samples.saturating_sub(withdrawn.keys.len() as u64);
        let skipped = match self.layout.lists_every_row {
            true => totals.skipped + totals.samples - samples,
            false => totals.skipped.saturating_sub(withdrawn.skipped),
        };
        add("rows", samples + if self.layout.lists_every_row { skipped } else { 0 });
        add("samples", samples);
        add("skipped", skipped);
        add("bytes", if is_tar { tar.size() } else { totals.bytes });
        add("shards", u64::from(samples > 0 && self.layout.format() != OutputFormat::Files));
        totals.nulls.iter().for_each(|(reason, count)| add(&format!("null.{reason}"), *count));
    }
}
