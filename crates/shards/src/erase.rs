//! Takes samples out of published shards. Everything here blocks.
//!
//! A shard and its index are two files, and each is replaced whole. So the index first loses the
//! samples and its offsets, and is marked as unfinished. Readers then look for the files in the shard
//! itself, and find them in the old one as in the new. The shard then keeps only what its index lists,
//! and the index gets its offsets back. Any later erasure finishes a shard that is marked.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_runtime::{BoxError, TaskError};
use blobflow_storage::Folder;

use crate::error::{ExportError, until_settled};
use crate::format::layout::{METADATA, PIECES, RULES, SIZES};
use crate::format::{contents, metadata, parquet_copy, parquet_reader};
use crate::index::{self, ParquetFile, key_in};
use crate::read::ShardFolder;
use crate::read::listing::{Container, ShardFile};
use crate::read::unindexed::Unindexed;
use crate::{ranges, takedowns};

/// The key in the metadata of an index whose shard may hold more than it lists.
const UNFINISHED: &str = "blobflow.erasing";
/// It differs from a job's, whose drafts stay.
const DRAFT_PREFIX: &str = ".blobflow-erasing-";

/// The keys of the rows to erase in one part. A skipped row may have the key of another's sample.
#[derive(Debug, Default)]
pub struct Doomed {
    pub samples: HashSet<String>,
    pub skipped: HashSet<String>,
}

/// Whether a download or an export has samples in the folder that it has yet to publish.
pub fn has_drafts(folder: &Folder) -> Result<bool, ExportError> {
    Ok(folder
        .list("")?
        .iter()
        .any(|name| name.starts_with(".blobflow-") && name.contains("draft-")))
}

struct Eraser<'a> {
    shards: &'a ShardFolder,
    folder: Folder,
    /// A download lists every row, and an export only those that it may pass on.
    is_download: bool,
}

impl ShardFolder {
    /// Erases the rows that are `doomed` in each part of `folder`, which is its own. `progress` gets the shards done and their total,
    /// which it also returns.
    pub fn erase(
        &self,
        folder: &Folder,
        doomed: &BTreeMap<usize, Doomed>,
        progress: &dyn Fn(u64, u64),
    ) -> Result<u64, TaskError> {
        let folder = folder.with_draft_prefix(DRAFT_PREFIX.to_owned());
        let top = folder.list("").map_err(ExportError::from)?;
        // What a killed erasure was copying may be erased now.
        for name in top.iter().filter(|name| folder.is_draft(name)) {
            folder.remove(name).map_err(ExportError::from)?;
        }
        let is_download = top.iter().any(|it| it == RULES || it.starts_with(".blobflow-download"))
            || self
                .listing
                .shards
                .iter()
                .flat_map(|it| &it.index)
                .any(|index| !index.contains('/'));
        let (eraser, none) = (Eraser { shards: self, folder, is_download }, Doomed::default());
        for (part, doomed) in doomed {
            eraser
                .index_of(*part)
                .map_or(Ok(()), |name| until_settled(|| eraser.unlist(name, doomed, *part)))?;
        }
        let mut due = Vec::new();
        for (part, shard) in self.listing.shards.iter().enumerate() {
            let keys = &doomed.get(&part).unwrap_or(&none).samples;
            if !keys.is_empty()
                || shard.index.as_ref().map_or(Ok(false), |it| eraser.is_unfinished(it))?
            {
                due.push((shard, keys));
            }
        }
        // The shards of a flat folder share its listing and its `metadata.jsonl`.
        let (total, mut done) = (due.len() as u64, 0);
        for some in due.chunk_by(|one, next| one.0.name == next.0.name) {
            until_settled(|| eraser.rewrite(some))?;
            done += some.len() as u64;
            progress(done, total);
        }
        Ok(total)
    }
}

impl Eraser<'_> {
    fn index_of(&self, part: usize) -> Option<&String> {
        let listing = &self.shards.listing;
        listing.shards.get(part).map_or_else(
            || listing.skipped.get(part - listing.shards.len()),
            |it| it.index.as_ref(),
        )
    }

    fn fault(&self, name: &str) -> impl Fn(BoxError) -> ExportError + use<> {
        let path = self.folder.root().join(name);
        move |cause| {
            ExportError::output(&path)(cause.downcast().map_or_else(io::Error::other, |own| *own))
        }
    }

    fn is_unfinished(&self, index: &str) -> Result<bool, ExportError> {
        let file = parquet_reader::open(&self.folder, index).map_err(self.fault(index))?;
        Ok(file.schema().metadata().contains_key(UNFINISHED))
    }

    fn unlist(&self, index: &str, doomed: &Doomed, part: usize) -> Result<(), TaskError> {
        let unchanged = self.folder.if_unchanged(index).map_err(ExportError::from)?;
        let is_unfinished = !doomed.samples.is_empty() || self.is_unfinished(index)?;
        let moves = is_unfinished
            && self
                .shards
                .listing
                .shards
                .get(part)
                .is_some_and(|it| it.container != Container::Files);
        self.write_index(&unchanged, index, is_unfinished, |rows| {
            let keys = index::keys_in(rows)?
                .zip(index::has_sample(rows).values().iter().collect::<Vec<_>>());
            let is_doomed = |(key, has_sample)| {
                Some(
                    if has_sample { &doomed.samples } else { &doomed.skipped }.contains::<str>(key),
                )
            };
            let chosen: BooleanArray = keys.map(is_doomed).collect();
            let rows = match self.is_download {
                true => takedowns::marked(rows, &chosen)?,
                false => filter_record_batch(rows, &BooleanArray::from(!chosen.values()))?,
            };
            Ok(if moves { ranges::moved(&rows, |_| None)? } else { rows })
        })
    }

    /// Replaces an index, in a folder with the condition for that.
    fn write_index(
        &self,
        unchanged: &Folder,
        name: &str,
        is_unfinished: bool,
        edit: impl Fn(&RecordBatch) -> Result<RecordBatch, TaskError>,
    ) -> Result<(), TaskError> {
        let schema =
            parquet_reader::open(&self.folder, name).map_err(self.fault(name))?.schema().clone();
        let mut file = ParquetFile::new(unchanged, name);
        file.may_be_empty = true;
        let marks = is_unfinished.then(|| (UNFINISHED.to_owned(), String::new()));
        let empty = RecordBatch::new_empty(schema);
        for rows in [empty]
            .into_iter()
            .chain(index::read_file(&self.folder, name).map_err(TaskError::failed)?)
        {
            let (schema, columns, _) = edit(&rows)?.into_parts();
            let schema = schema.as_ref().clone().with_metadata(marks.clone().into_iter().collect());
            file.write(&RecordBatch::try_new(schema.into(), columns)?)?;
        }
        Ok(file.finish()?)
    }

    /// The keys of the samples that an index lists.
    fn listed(&self, index: &str) -> Result<HashSet<String>, TaskError> {
        let mut keys = HashSet::new();
        for rows in index::read_file(&self.folder, index).map_err(TaskError::failed)? {
            keys.extend(index::keys_in(&index::samples_in(&rows)?)?.map(str::to_owned));
        }
        Ok(keys)
    }

    /// Rewrites one file or folder of samples without those keys, or any that its index has lost.
    fn rewrite(&self, shards: &[(&ShardFile, &HashSet<String>)]) -> Result<(), TaskError> {
        let (mut indexes, mut gone) = (Vec::new(), HashSet::new());
        for (shard, doomed) in shards {
            let unchanged = shard.index.as_ref().map(|it| self.folder.if_unchanged(it)).transpose();
            indexes.extend(shard.index.as_ref().zip(unchanged.map_err(ExportError::from)?));
            let listed = shard.index.as_ref().map(|index| self.listed(index)).transpose()?;
            let stays = |key: &str| {
                !doomed.contains(key) && listed.as_ref().is_none_or(|it| it.contains(key))
            };
            match shard.container {
                Container::Tar | Container::Parquet => self.copy(shard, &stays)?,
                Container::Files => {
                    let note = |key: &str| stays(key) || gone.insert(key.to_owned());
                    metadata::filter(&self.folder, &lines_of(shard), false, note)?;
                    gone.extend(doomed.iter().cloned());
                }
                Container::Gone => {}
            }
        }
        let shard = shards[0].0;
        let mut places = None;
        match shard.container {
            Container::Files => self.remove_files(shards.iter().map(|it| it.0), &gone)?,
            Container::Gone => {}
            _ if indexes.is_empty() => {}
            _ => {
                places = Some(
                    Unindexed::new(&self.folder).ranges(shard).map_err(self.fault(&shard.name))?,
                )
            }
        }
        for (name, unchanged) in indexes {
            if shard.container == Container::Tar {
                self.correct_size(&shard.name, self.listed(name)?.len())?;
            }
            self.write_index(&unchanged, name, false, |rows| match &places {
                Some(places) => Ok(ranges::moved(rows, |name| Some(places.get(name)?.offset))?),
                None => Ok(rows.clone()),
            })?;
        }
        Ok(())
    }

    /// A shard that has no sample left stays, so that the numbers keep no gap.
    fn copy(
        &self,
        ShardFile { name, container, .. }: &ShardFile,
        stays: &dyn Fn(&str) -> bool,
    ) -> Result<(), ExportError> {
        let mut file = self.folder.if_unchanged(name)?.create(name)?;
        if *container == Container::Parquet {
            file = parquet_copy::copy(&self.folder, name, file, stays).map_err(self.fault(name))?;
        } else {
            let old = self.folder.open(name, self.folder.size_of(name)?.unwrap_or(0))?;
            let copied = contents::copy_tar(old, &mut file, |name| stays(key_in(name)));
            copied.map_err(ExportError::output(&self.folder.root().join(name)))?;
        }
        Ok(file.finish()?)
    }

    fn remove_files<'a>(
        &self,
        shards: impl Iterator<Item = &'a ShardFile> + Clone,
        gone: &HashSet<String>,
    ) -> Result<(), ExportError> {
        let Some(place) = shards.clone().next().map(|it| it.name.trim_start_matches('.')) else {
            return Ok(());
        };
        let files = self.folder.subfolder(place);
        let mut names = files.list("")?;
        names.retain(|name| gone.contains(key_in(name)) && name != METADATA);
        // Without an index, a sample is found by its JSON.
        names.sort_by_key(|name| name.ends_with(".json"));
        names.iter().try_for_each(|name| files.remove(name))?;
        let mut lines: Vec<_> = shards.clone().map(lines_of).collect();
        if place.is_empty() {
            let is_unindexed = shards.clone().any(|it| it.index.is_none());
            let pieces = if is_unindexed { self.folder.list(PIECES)? } else { Vec::new() };
            lines.extend(pieces.iter().map(|name| format!("{PIECES}/{name}")));
            lines.insert(0, METADATA.to_owned());
        }
        lines.iter().try_for_each(|name| {
            metadata::filter(&self.folder, name, true, |key| !gone.contains(key))
        })?;
        Ok(self.folder.sync_files()?)
    }

    fn correct_size(&self, shard: &str, samples: usize) -> Result<(), ExportError> {
        let unchanged = self.folder.if_unchanged(SIZES)?;
        let Some(json) = self.folder.read_if_present(SIZES)? else { return Ok(()) };
        let path = self.folder.root().join(SIZES);
        let mut sizes: BTreeMap<String, usize> = serde_json::from_slice(&json)
            .map_err(|_| ExportError::Damaged { path: path.clone(), problem: "is damaged" })?;
        sizes.entry(shard.to_owned()).and_modify(|size| *size = samples);
        let mut file = unchanged.create(SIZES)?;
        let json = serde_json::to_vec_pretty(&sizes).unwrap_or_default();
        file.write_all(&json).map_err(ExportError::output(&path))?;
        Ok(file.finish()?)
    }
}

/// The file with a line for each of a shard's plain samples.
fn lines_of(shard: &ShardFile) -> String {
    match &*shard.name {
        "." => format!("{PIECES}/{}.jsonl", shard.stem.trim_start_matches("shard-")),
        folder => format!("{folder}/{METADATA}"),
    }
}
