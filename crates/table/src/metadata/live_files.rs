//! The data files of a table's latest snapshot, kept up to date by reading only new manifests.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use paimon::spec::{DataFileMeta, ManifestEntry, ManifestFileMeta, Snapshot};

use super::manifests::FULL;
use super::snapshots::{entries_in, is_addition, latest, manifests_of};

/// How often a read starts again, because expiry may remove a snapshot as soon as it is not the
/// latest.
pub(crate) const READ_TRIES: usize = 5;

/// What tells one file from another in Paimon: its name, level, extra files, index and path.
type Identity = (String, i32, Vec<String>, Option<Vec<u8>>, Option<String>);

fn identity(file: &DataFileMeta) -> Identity {
    let (index, path) = (file.embedded_index.clone(), file.external_path.clone());
    (file.file_name.clone(), file.level, file.extra_files.clone(), index, path)
}

struct Listed {
    /// The position of its manifest in the list, and its own in that manifest.
    place: (usize, usize),
    entry: ManifestEntry,
}

#[derive(Default)]
pub(crate) struct LiveFiles {
    manifests: Vec<ManifestFileMeta>,
    files: HashMap<Identity, Listed>,
    /// How many files start at each row id.
    starts: BTreeMap<i64, usize>,
}

impl LiveFiles {
    /// Moves to the latest snapshot, and gives it.
    pub async fn catch_up(&mut self, table: &paimon::Table) -> Result<Option<Snapshot>, BoxError> {
        for _ in 1..READ_TRIES {
            match self.read_latest(table).await {
                Ok(latest) => return Ok(latest),
                Err(_) => *self = Self::default(),
            }
        }
        self.read_latest(table).await
    }

    async fn read_latest(&mut self, table: &paimon::Table) -> Result<Option<Snapshot>, BoxError> {
        let Some(latest) = latest(table).await? else {
            *self = Self::default();
            return Ok(None);
        };
        let list = manifests_of(table, &latest).await?;
        if !list.starts_with(&self.manifests) {
            *self = Self::default();
        }
        let added = &list[self.manifests.len()..];
        let mut read = entries_in(table, added.to_vec());
        for manifest in added {
            self.apply(manifest, read.try_next().await?.unwrap_or_default())?;
        }
        Ok(Some(latest))
    }

    fn apply(
        &mut self,
        manifest: &ManifestFileMeta,
        entries: Vec<ManifestEntry>,
    ) -> Result<(), String> {
        for (nth, entry) in entries.into_iter().enumerate() {
            let is_removal = manifest.num_deleted_files() > 0 && !is_addition(&entry);
            let identity = identity(entry.file());
            if let Some(Listed { entry: old, .. }) = self.files.remove(&identity) {
                if old.partition() != entry.partition() {
                    return Err(format!("two partitions have a file named {}", identity.0));
                }
                if let Some(first) = old.file().first_row_id {
                    self.starts.entry(first).and_modify(|count| *count -= 1);
                }
            }
            if !is_removal {
                if let Some(first) = entry.file().first_row_id {
                    *self.starts.entry(first).or_default() += 1;
                }
                self.files.insert(identity, Listed { place: (self.manifests.len(), nth), entry });
            }
        }
        self.manifests.push(manifest.clone());
        Ok(())
    }

    pub fn manifests(&self) -> &[ManifestFileMeta] {
        &self.manifests
    }

    /// The entry that added `file`, if the file is live.
    pub fn entry(&self, file: &DataFileMeta) -> Option<&ManifestEntry> {
        self.files.get(&identity(file)).map(|listed| &listed.entry)
    }

    /// How many files start within these rows.
    pub fn count_in(&self, row_ids: Range<i64>) -> usize {
        self.starts.range(row_ids).map(|(_, count)| count).sum()
    }

    /// The full manifests that list only live files, and the live entries of all the others.
    pub fn without_removed(&self) -> (Vec<ManifestFileMeta>, Vec<ManifestEntry>) {
        let mut listed: Vec<_> = self.files.values().collect();
        listed.sort_by_key(|it| it.place);
        let (mut kept, mut loose) = (Vec::new(), Vec::new());
        for entries in listed.chunk_by(|one, next| one.place.0 == next.place.0) {
            let manifest = &self.manifests[entries[0].place.0];
            let size = manifest.num_added_files() + manifest.num_deleted_files();
            if entries.len() >= FULL && entries.len() as i64 == size {
                kept.push(manifest.clone());
            } else {
                loose.extend(entries.iter().map(|it| it.entry.clone()));
            }
        }
        (kept, loose)
    }
}
