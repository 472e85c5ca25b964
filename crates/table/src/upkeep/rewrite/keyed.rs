//! Rewrites the data files of a primary-key table, and moves their BLOBs out of chosen packs.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::{BlobValue, Descriptor, RECORD_MAGIC, RECORD_TRAILER, arrays};
use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use paimon::DataSplit;
use paimon::spec::{DataField, DataFileMeta};

use super::blob_files::{BlobFiles, Slot};
use super::new_files::NewFiles;
use super::{Replacement, Rewriter, size_of, with_sequences_of};
use crate::base::blob_cells::has_blob_files;
use crate::base::names::{PACK, SIDECAR, name_of};
use crate::base::{parts, sidecar};
use crate::read::key_merge::{self, SYSTEM_COLUMNS};
use crate::read::pack_folder::PackFolder;
use crate::write::key_file::{KeyFile, are_values, with_tombstones};
use crate::{ReadError, TableScan, descriptors};

/// Changes rows as they are rewritten, and gives the positions of those that become tombstones.
type Edit<'a> =
    &'a mut (dyn FnMut(RecordBatch) -> Result<(RecordBatch, Vec<usize>), ReadError> + Send);

/// Files of one bucket that become one sorted run.
pub(crate) struct KeyMerge {
    pub files: Vec<DataFileMeta>,
    pub level: i32,
    /// A tombstone must stay while an older file may hold its key.
    pub keeps_tombstones: bool,
    /// The names of the packs whose values move to new ones.
    pub vacate: HashSet<String>,
}

impl Rewriter {
    /// Replaces the files of `merge`, keeping their rows' sequence numbers. `edit` gets the rows, with
    /// BLOBs as descriptors, and must keep their keys and schema. Each value that is then in a pack
    /// to vacate is copied to a new one.
    pub(crate) async fn merge_keyed(
        &self,
        into: &mut Replacement,
        merge: &KeyMerge,
        edit: Edit<'_>,
    ) -> Result<(), BoxError> {
        let part = parts::beside(&into.parts[0], merge.files.clone()).build()?;
        let (part, _spill) = key_merge::with_few_runs(&self.scan, part).await?;
        let mut batches = key_merge::newest_versions(&self.scan, &part).await?;
        let mut run = SortedRun::new(self, merge);
        while let Some(mut versions) = batches.try_next().await? {
            if !merge.keeps_tombstones {
                versions = filter_record_batch(&versions, &are_values(&versions))?;
            }
            let (schema, mut columns, _) = versions.into_parts();
            let own = columns.split_off(SYSTEM_COLUMNS);
            let (edited, deleted) = edit(RecordBatch::try_new(self.scan.schema().clone(), own)?)?;
            columns[1] = with_tombstones(&columns[1], &deleted);
            columns.extend(edited.into_parts().1);
            run.write(RecordBatch::try_new(schema, columns)?, into).await?;
            // Decoding seldom awaits, so yield to the other tasks of this thread.
            tokio::task::yield_now().await;
        }
        run.close_file(into).await?;
        into.packs.extend(run.packs.close().await?.iter().map(|pack| pack.size));
        into.removed.extend(merge.files.iter().cloned());
        self.note_read(merge.files.iter().map(size_of).sum());
        Ok(())
    }
}

/// The output of a merge: data files with their sidecars, and new packs.
struct SortedRun<'a> {
    scan: &'a TableScan,
    vacate: &'a HashSet<String>,
    fields: Vec<DataField>,
    /// The positions in `fields` of the columns that point into packs.
    blob_columns: Vec<usize>,
    like: DataFileMeta,
    open: Option<KeyFile>,
    /// The packs that the open file's rows point into.
    used_packs: BTreeSet<String>,
    packs: BlobFiles<'a>,
}

impl<'a> SortedRun<'a> {
    fn new(rewriter: &'a Rewriter, merge: &'a KeyMerge) -> Self {
        let (scan, fields) = (&rewriter.scan, key_merge::version_fields(&rewriter.scan));
        let is_blob = |at: &usize| has_blob_files(scan.definition(), &fields[*at]);
        // Writers go on from a bucket's greatest sequence number, so keep it even if its row goes.
        let like = with_sequences_of(merge.files[0].clone(), &merge.files);
        Self {
            scan,
            vacate: &merge.vacate,
            blob_columns: (0..fields.len()).filter(is_blob).collect(),
            fields,
            like: DataFileMeta { level: merge.level, ..like },
            open: None,
            used_packs: BTreeSet::new(),
            packs: BlobFiles::new(rewriter, PACK),
        }
    }

    async fn write(
        &mut self,
        versions: RecordBatch,
        into: &mut Replacement,
    ) -> Result<(), BoxError> {
        if versions.num_rows() == 0 {
            return Ok(());
        }
        let are_values = are_values(&versions);
        let (schema, mut columns, _) = versions.into_parts();
        for at in self.blob_columns.clone() {
            columns[at] = self.repack(&columns[at], &are_values, &mut into.files).await?;
        }
        let file = match &mut self.open {
            Some(file) => file,
            none => {
                let path = into.files.add(".parquet");
                none.insert(
                    KeyFile::create(self.scan.table(), &path, &self.fields, &self.like).await?,
                )
            }
        };
        file.write(&RecordBatch::try_new(schema, columns)?).await?;
        if file.size().cast_signed() >= self.scan.definition().core_options().target_file_size() {
            self.close_file(into).await?;
        }
        Ok(())
    }

    /// Copies the values that must move, and gives the column with their new descriptors.
    async fn repack(
        &mut self,
        column: &ArrayRef,
        are_values: &BooleanArray,
        names: &mut NewFiles,
    ) -> Result<ArrayRef, BoxError> {
        const MAGIC: u64 = RECORD_MAGIC.len() as u64;
        // Paimon keeps no pack for a tombstone, so its descriptors may point nowhere.
        let value = |row| match are_values.value(row) {
            true => descriptors(column, row),
            false => Ok(BlobValue::Null),
        };
        let mut values = (0..column.len()).map(value).collect::<Result<Vec<_>, _>>()?;
        let mut moving: Vec<&mut Descriptor> = Vec::new();
        for value in &mut values {
            moving
                .extend(value.elements_mut().filter(|it| self.vacate.contains(name_of(it.uri()))));
        }
        // In this order, neighbours in a pack share a read.
        moving.sort_by(|a, b| (a.uri(), a.offset()).cmp(&(b.uri(), b.offset())));
        let mut records = Vec::new();
        for blob in &moving {
            let bounds = blob.offset().checked_sub(MAGIC).zip(blob.length());
            let (start, length) = bounds.ok_or("a descriptor does not point to a pack's record")?;
            let end = blob.offset() + length + RECORD_TRAILER;
            records.push(Slot::Record((blob.uri().into(), start..end)));
        }
        let places = self.packs.append(&records, names).await?;
        for (blob, (pack, start)) in moving.into_iter().zip(places) {
            *blob = Descriptor::new(&*pack, start + MAGIC, blob.length());
        }
        let paths = values.iter().flat_map(BlobValue::elements).map(Descriptor::uri);
        self.used_packs.extend(paths.filter(|path| path.ends_with(PACK)).map(str::to_owned));
        let stored: Vec<_> = values.into_iter().map(|it| it.map(|blob| blob.to_bytes())).collect();
        Ok(arrays::build(&stored, column.data_type())?)
    }

    async fn close_file(&mut self, into: &mut Replacement) -> Result<(), BoxError> {
        let Some(file) = self.open.take() else { return Ok(()) };
        let mut file = file.close().await?;
        if !self.blob_columns.is_empty() {
            let (name, packs) =
                (file.file_name.clone() + SIDECAR, std::mem::take(&mut self.used_packs));
            let path = format!("{}/{name}", into.files.folder);
            into.files.paths.push(path.clone());
            let bytes = sidecar::encode(packs.iter().map(Path::new).collect());
            self.scan.table().file_io().new_output(&path)?.write(bytes.into()).await?;
            file.extra_files.push(name);
        }
        into.added.push(file);
        Ok(())
    }
}

/// The paths at which the packs in a data file's sidecar are now.
pub(crate) async fn packs_of(
    scan: &TableScan,
    part: &DataSplit,
    file: &DataFileMeta,
) -> Result<Vec<String>, BoxError> {
    let Some(name) = file.extra_files.iter().find(|name| name.ends_with(SIDECAR)) else {
        return Ok(Vec::new());
    };
    let path = file.aligned_file_path(part.bucket_path(), name);
    let bytes = scan.table().file_io().new_input(&path)?.read().await?;
    let packs = sidecar::decode(&bytes).ok_or_else(|| format!("{path} is damaged"))?;
    let folder = PackFolder::of(scan.table(), &[], part);
    let current = |pack: String| folder.as_ref().and_then(|it| it.new_path(&pack)).unwrap_or(pack);
    Ok(packs.into_iter().map(current).collect())
}
