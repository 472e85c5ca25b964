//! Keeps a snapshot's deletion vectors in step with its files.
//!
//! They are read from the snapshot that a commit builds on. So a deletion and a rewrite of the same
//! rows never conflict: whichever comes second carries the other's vector over.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use blobflow_runtime::BoxError;
use paimon::spec::{
    DataFileMeta, DeletionVectorMeta, FileKind, IndexFileMeta, IndexManifest, IndexManifestEntry,
    Snapshot,
};
use roaring::RoaringBitmap;

use super::{Replacement, Rewriter};
use crate::base::io::sync_folder;
use crate::base::names::is_blob_file;
use crate::base::{deletions, parts};
use crate::metadata::snapshots;

const INDEX_TYPE: &str = "DELETION_VECTORS";
/// The first byte of an index file.
const FORMAT: u8 = 1;

/// An index manifest that no snapshot has yet.
pub(super) struct NewIndex {
    pub manifest: String,
    /// Its path, and those of its new index files.
    pub paths: Vec<String>,
}

/// A bucket's partition and number, and the folder of its index files.
type Bucket = (Vec<u8>, i32, String);

impl Rewriter {
    /// The index of the snapshot after `latest`, if the replacements change it.
    pub(super) async fn carry_vectors(
        &self,
        latest: &Snapshot,
        all: &[&mut Replacement],
    ) -> Result<Option<NewIndex>, BoxError> {
        let table = self.scan.table();
        let entries = match self.scan.has_primary_key() {
            true => Vec::new(),
            false => snapshots::indexes_of(table, latest).await?,
        };
        let mut holders = HashMap::new();
        for (nth, entry) in entries.iter().enumerate() {
            let vectors = entry.index_file.deletion_vectors_ranges.iter().flatten();
            holders.extend(vectors.map(|(file, vector)| (file, (nth, vector.offset))));
        }
        let read = async |folder: &str, (nth, offset): (usize, i32)| {
            let file = &entries[nth].index_file;
            let path = file.external_path.clone().unwrap_or(format!("{folder}/{}", file.file_name));
            deletions::read(table.file_io(), &path, offset.into()).await
        };

        let (mut vectors, mut outdated) = (BTreeMap::<Bucket, Vec<_>>::new(), BTreeMap::new());
        for replacement in all {
            let anchors: Vec<_> = replacement.parts.iter().filter_map(parts::anchor).collect();
            let Some(first) = anchors.first().filter(|it| it.first_row_id.is_some()) else {
                continue;
            };
            let is_in =
                |files: &[DataFileMeta]| files.iter().any(|it| it.file_name == first.file_name);
            let anchor = match is_in(&replacement.removed) && !is_in(&replacement.added) {
                true => replacement.added.iter().find(|file| !is_blob_file(file)),
                false => Some(*first).filter(|_| !replacement.deleted.is_empty()),
            };
            let Some(anchor) = anchor else { continue };
            let (bucket, mut deleted) = (self.bucket_of(replacement)?, replacement.deleted.clone());
            for old in &anchors {
                let Some(holder) = holders.remove(&old.file_name) else { continue };
                let shift = old.first_row_id.zip(anchor.first_row_id).map_or(0, |it| it.0 - it.1);
                deleted.extend(read(&bucket.2, holder).await?.iter().map(|at| at + shift as u32));
                outdated.insert(holder.0, bucket.clone());
            }
            if !deleted.is_empty() {
                vectors.entry(bucket).or_default().push((anchor.file_name.clone(), deleted));
            }
        }
        if vectors.is_empty() && outdated.is_empty() {
            return Ok(None);
        }
        for (file, holder) in holders {
            if let Some(bucket) = outdated.get(&holder.0) {
                let deleted = read(&bucket.2, holder).await?;
                vectors.entry(bucket.clone()).or_default().push((file.clone(), deleted));
            }
        }
        let kept = entries.iter().enumerate().filter(|(nth, _)| !outdated.contains_key(nth));
        self.write_index(kept.map(|it| it.1.clone()).collect(), vectors).await.map(Some)
    }

    fn bucket_of(&self, replacement: &Replacement) -> Result<Bucket, BoxError> {
        let part = &replacement.parts[0];
        let entry = self.live.entry(&part.data_files()[0]).ok_or("a part's file is not live")?;
        let folder = match self.scan.definition().core_options().index_file_in_data_file_dir() {
            true => part.bucket_path().to_owned(),
            false => format!("{}/index", self.scan.table().location()),
        };
        Ok((entry.partition().to_vec(), part.bucket(), folder))
    }

    async fn write_index(
        &self,
        mut entries: Vec<IndexManifestEntry>,
        vectors: BTreeMap<Bucket, Vec<(String, RoaringBitmap)>>,
    ) -> Result<NewIndex, BoxError> {
        let (table, mut paths, mut folders) = (self.scan.table(), Vec::new(), BTreeSet::new());
        for ((partition, bucket, folder), vectors) in vectors {
            let (mut bytes, mut ranges) = (vec![FORMAT], Vec::new());
            for (file, deleted) in vectors {
                let (offset, cardinality) = (bytes.len().try_into()?, Some(deleted.len() as i64));
                let length = deletions::append(&mut bytes, deleted)?;
                ranges.push((file, DeletionVectorMeta { offset, length, cardinality }));
            }
            let index_file = IndexFileMeta {
                index_type: INDEX_TYPE.to_owned(),
                file_name: format!("index-{}-0", uuid::Uuid::new_v4()),
                file_size: bytes.len() as i64,
                row_count: ranges.len() as i64,
                deletion_vectors_ranges: Some(ranges.into_iter().collect()),
                external_path: None,
                global_index_meta: None,
            };
            let path = paths.push_mut(format!("{folder}/{}", index_file.file_name));
            table.file_io().new_output(path)?.write(bytes.into()).await?;
            folders.insert(folder);
            let kind = FileKind::Add;
            entries.push(IndexManifestEntry { version: 1, kind, partition, bucket, index_file });
        }
        for folder in folders {
            sync_folder(&folder).await?;
        }
        let manifest = format!("index-manifest-{}-0", uuid::Uuid::new_v4());
        let path = paths.push_mut(table.snapshot_manager().manifest_path(&manifest));
        IndexManifest::write(table.file_io(), path, &entries).await?;
        Ok(NewIndex { manifest, paths })
    }
}
