//! Finds and deletes the files that only expired snapshots need.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use blobflow_runtime::BoxError;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::ManifestEntry;

use super::{OnProgress, journal};
use crate::Table;
use crate::base::io::AT_ONCE;
use crate::base::names::{PACK, name_of};
use crate::metadata::data_folders::DataFolders;
use crate::metadata::holders::{self, History};
use crate::metadata::needed::{self, DataFiles, ManifestReader, Roots};
use crate::metadata::snapshots::{self, is_addition};

/// Paths with their sizes.
type SizedPaths = Vec<(String, u64)>;

pub(super) struct Garbage {
    /// Packs, other data files, manifests and manifest lists. Each kind is found through the next,
    /// so after a kill the rest can be found again.
    stages: [SizedPaths; 4],
    /// The journals that have nothing more to give.
    journals: Vec<String>,
    /// The expired snapshots that a tag or branch keeps, and that no journal has yet.
    newly_held: Vec<Roots>,
}

impl Garbage {
    /// Takes every snapshot before `end` as expired. `unrecorded` are those that no journal has.
    pub async fn find(
        address: &Table,
        table: &paimon::Table,
        end: i64,
        unrecorded: &[Roots],
    ) -> Result<Self, BoxError> {
        let (earliest, latest) = snapshots::span(table).await?;
        let first = snapshots::expect(table, earliest.max(end)).await?;
        let first_roots = Roots::from(&first);
        let is_expired = |snapshot: &Roots| snapshot.id < first_roots.id;
        // A file that an expired snapshot and a later one share is in the first snapshot too, unless
        // a rollback brought it back.
        let mut kept: Vec<History> =
            vec![vec![first], vec![snapshots::expect(table, latest).await?]];
        kept.extend(holders::beside_main(table).await?.into_iter().map(|it| it.1));
        let held = kept.iter().map(|history| Roots::from(&history[0])).filter(is_expired);
        let mut held: HashMap<_, _> = held.map(|it| (journal::held_name(&it), it)).collect();

        let (mut expired, mut released, mut journals) =
            (unrecorded.to_vec(), Vec::new(), Vec::new());
        for name in journal::names(address).await? {
            if held.remove(&name).is_some() {
                continue;
            }
            let snapshots = journal::read(address, &name).await?;
            // An expiry that was killed early leaves a journal of snapshots that still exist.
            if snapshots.iter().all(is_expired) {
                journals.push(journal::path(address, &name));
            }
            let kind = if name.starts_with(journal::HELD) { &mut released } else { &mut expired };
            kind.extend(snapshots.into_iter().filter(is_expired));
        }
        let (mut stages, newly_held) = (<[SizedPaths; 4]>::default(), held.into_values().collect());
        if !expired.is_empty() || !released.is_empty() {
            let unused = given_up(table, &first_roots, &expired, &released).await?;
            (stages[0], stages[1]) = data_files(table, unused, &kept).await?;
            expired.extend(released);
            (stages[2], stages[3]) = manifests(table, &expired, &kept).await?;
        }
        Ok(Self { stages, journals, newly_held })
    }

    /// The number of files, and their size.
    pub fn amount(&self) -> (u64, u64) {
        self.stages.iter().flatten().fold((0, 0), |(files, bytes), it| (files + 1, bytes + it.1))
    }

    pub async fn delete(
        mut self,
        address: &Table,
        table: &paimon::Table,
        progress: OnProgress<'_>,
    ) -> Result<(), BoxError> {
        let (held, journals) = (take(&mut self.newly_held), take(&mut self.journals));
        self.delete_files(table, progress).await?;
        for snapshot in held {
            journal::write(address, &journal::held_name(&snapshot), &[snapshot]).await?;
        }
        for path in journals {
            table.file_io().delete_file(&path).await?;
        }
        Ok(())
    }

    /// Needs no room on the disk, and leaves the journals.
    pub async fn delete_files(
        self,
        table: &paimon::Table,
        progress: OnProgress<'_>,
    ) -> Result<(), BoxError> {
        let (io, total, mut done) = (table.file_io(), self.amount().0, 0);
        for files in self.stages {
            let delete = |(path, _): (String, u64)| async move { io.delete_file(&path).await };
            let mut deletions = stream::iter(files).map(delete).buffer_unordered(AT_ONCE);
            while deletions.try_next().await?.is_some() {
                done += 1;
                progress(done, total);
            }
        }
        Ok(())
    }
}

/// The data files that commits up to `first` deleted, and all those of the `released` snapshots.
async fn given_up(
    table: &paimon::Table,
    first: &Roots,
    expired: &[Roots],
    released: &[Roots],
) -> Result<DataFiles, BoxError> {
    let (reader, mut files) = (ManifestReader { table, must_exist: false }, DataFiles::default());
    let deltas = expired.iter().chain([first]).map(|it| it.delta.clone()).collect();
    let mut manifests = reader.in_lists(deltas).await?;
    manifests.retain(|manifest| manifest.num_deleted_files() > 0);
    let add_deleted = |entry: &ManifestEntry| {
        if !is_addition(entry) {
            files.add_entry(entry);
        }
    };
    reader.visit(manifests, add_deleted).await?;
    let lists = released.iter().flat_map(Roots::lists).cloned().collect();
    let manifests = reader.in_lists(lists).await?;
    reader.visit(manifests, |entry| files.add_entry(entry)).await?;
    reader.add_changelogs(expired, &mut files).await?;
    let mut indexes = HashSet::new();
    for snapshot in expired.iter().chain(released) {
        indexes.extend(snapshot.index.clone().filter(|_| snapshot.index != first.index));
        if snapshot.statistics != first.statistics {
            files.add_statistics(snapshot);
        }
    }
    reader.add_indexes(indexes, &mut files).await?;
    Ok(files)
}

/// The packs and the other files, among `unused`, that exist and that no `kept` snapshot needs.
async fn data_files(
    table: &paimon::Table,
    mut unused: DataFiles,
    kept: &[History],
) -> Result<(SizedPaths, SizedPaths), BoxError> {
    if unused.0.is_empty() {
        return Ok(Default::default());
    }
    let mut needed = needed::data_files(table, kept).await?;
    let folders = DataFolders::list(table).await?;
    unused.0.retain(|name, _| !needed.0.contains_key(name));
    unused.add_packs(ManifestReader { table, must_exist: false }, &folders).await?;
    if unused.0.keys().any(|name| name.ends_with(PACK)) {
        needed.add_packs(ManifestReader { table, must_exist: true }, &folders).await?;
        unused.0.retain(|name, _| !needed.0.contains_key(name));
    }
    let (io, mut files) = (table.file_io(), SizedPaths::new());
    for (name, external) in unused.0 {
        match external {
            Some(path) if io.exists(&path).await? => {
                let size = io.get_status(&path).await?.size;
                files.push((path, size));
            }
            Some(_) => {}
            None => files.extend_from_slice(folders.named(&name)),
        }
    }
    Ok(files.into_iter().partition(|(path, _)| path.ends_with(PACK)))
}

/// The manifests and the lists of `expired` that exist and that no `kept` snapshot needs.
async fn manifests(
    table: &paimon::Table,
    expired: &[Roots],
    kept: &[History],
) -> Result<(SizedPaths, SizedPaths), BoxError> {
    let mut needed = ManifestReader { table, must_exist: true }.names_kept(kept).await?;
    let kept: Vec<_> = kept.iter().flatten().map(Roots::from).collect();
    needed.extend(kept.iter().flat_map(Roots::lists).cloned());
    let manifests = ManifestReader { table, must_exist: false }.names_of(expired).await?;
    let lists: HashSet<_> = expired.iter().flat_map(Roots::lists).cloned().collect();
    let mut found = (SizedPaths::new(), SizedPaths::new());
    for file in table.file_io().list_status(&table.snapshot_manager().manifest_dir()).await? {
        match name_of(&file.path) {
            name if needed.contains(name) => {}
            name if manifests.contains(name) => found.0.push((file.path, file.size)),
            name if lists.contains(name) => found.1.push((file.path, file.size)),
            _ => {}
        }
    }
    Ok(found)
}
