//! The files that some snapshots need, found by following their manifests.

use std::collections::{HashMap, HashSet};

use blobflow_runtime::BoxError;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::{IndexManifest, ManifestEntry, ManifestFileMeta, ManifestList, Snapshot};
use serde::{Deserialize, Serialize};

use super::data_folders::DataFolders;
use super::holders::{self, History};
use super::snapshots::{self, despite_expiry, is_addition};
use crate::base::fault::damaged;
use crate::base::io::{AT_ONCE, is_gone, read_if_present};
use crate::base::names::{SIDECAR, name_of};
use crate::base::sidecar;

/// The files that a snapshot names itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roots {
    pub id: i64,
    pub base: String,
    pub delta: String,
    pub changelog: Option<String>,
    pub index: Option<String>,
    pub statistics: Option<String>,
}

impl From<&Snapshot> for Roots {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            id: snapshot.id(),
            base: snapshot.base_manifest_list().to_owned(),
            delta: snapshot.delta_manifest_list().to_owned(),
            changelog: snapshot.changelog_manifest_list().map(str::to_owned),
            index: snapshot.index_manifest().map(str::to_owned),
            statistics: snapshot.statistics().map(str::to_owned),
        }
    }
}

impl Roots {
    pub fn lists(&self) -> impl Iterator<Item = &String> {
        [&self.base, &self.delta].into_iter().chain(&self.changelog)
    }
}

/// Files outside `manifest/`, by name. Only a file outside the table's folder has its path here.
#[derive(Default)]
pub(crate) struct DataFiles(pub HashMap<String, Option<String>>);

impl DataFiles {
    pub fn add_entry(&mut self, entry: &ManifestEntry) {
        self.0.extend(names_in(entry));
    }

    pub fn add_statistics(&mut self, roots: &Roots) {
        self.0.extend(roots.statistics.clone().map(|name| (name, None)));
    }

    /// Adds the packs that the sidecars among these files name.
    pub async fn add_packs(
        &mut self,
        reader: ManifestReader<'_>,
        folders: &DataFolders,
    ) -> Result<(), BoxError> {
        let sidecars = self.0.iter().filter(|(name, _)| name.ends_with(SIDECAR));
        let path = |(name, external): (&String, &Option<String>)| {
            let listed = folders.named(name).first().map(|(path, _)| path);
            (name.clone(), external.as_ref().or(listed).cloned())
        };
        let sidecars: Vec<_> = sidecars.map(path).collect();
        let read = |(name, path): (String, Option<String>)| async move {
            let bytes = match &path {
                Some(path) => read_if_present(reader.table.file_io(), path).await?,
                None => None,
            };
            let Some(bytes) = bytes else { return reader.missing(&name) };
            sidecar::decode(&bytes).ok_or_else(|| damaged(&name))
        };
        let mut found = stream::iter(sidecars).map(read).buffer_unordered(AT_ONCE);
        while let Some(packs) = found.try_next().await? {
            self.0.extend(packs.iter().map(|path| (name_of(path).to_owned(), None)));
        }
        Ok(())
    }
}

/// The entry's data file and the files that go with it.
fn names_in(entry: &ManifestEntry) -> Vec<(String, Option<String>)> {
    let file = entry.file();
    let extras = file.extra_files.iter().map(|name| {
        (name.clone(), file.external_path.is_some().then(|| file.aligned_file_path("", name)))
    });
    extras.chain([(file.file_name.clone(), file.external_path.clone())]).collect()
}

/// Reads the files in `manifest/`, many at once.
#[derive(Clone, Copy)]
pub(crate) struct ManifestReader<'a> {
    pub table: &'a paimon::Table,
    /// Whether a missing file is an error. It must be for a snapshot that is kept, or its data
    /// files would seem to be unused.
    pub must_exist: bool,
}

impl ManifestReader<'_> {
    fn missing<T: Default>(self, name: &str) -> Result<T, BoxError> {
        if self.must_exist { Err(format!("{name} is gone").into()) } else { Ok(T::default()) }
    }

    fn path(self, name: &str) -> String {
        self.table.snapshot_manager().manifest_path(name)
    }

    fn unless_missing<T: Default>(
        self,
        path: &str,
        read: paimon::Result<T>,
    ) -> Result<T, BoxError> {
        match read {
            Err(error) if is_gone(&error) => self.missing(path),
            read => Ok(read?),
        }
    }

    /// The manifests in these lists, in order and each once.
    pub async fn in_lists(self, lists: Vec<String>) -> Result<Vec<ManifestFileMeta>, BoxError> {
        let read = |name: String| async move {
            let path = self.path(&name);
            let list = ManifestList::read(self.table.file_io(), &path).await;
            self.unless_missing(&path, list.map_err(snapshots::naming(&name)))
        };
        let (mut seen, mut all) = (HashSet::new(), Vec::new());
        let mut lists = stream::iter(lists).map(read).buffered(AT_ONCE);
        while let Some(list) = lists.try_next().await? {
            all.extend(list.into_iter().filter(|it| seen.insert(it.file_name().to_owned())));
        }
        Ok(all)
    }

    /// Shows each entry of these manifests to `visit`, in order.
    pub async fn visit(
        self,
        manifests: Vec<ManifestFileMeta>,
        mut visit: impl FnMut(&ManifestEntry),
    ) -> Result<(), BoxError> {
        let read = |manifest: ManifestFileMeta| async move {
            let path = self.path(manifest.file_name());
            self.unless_missing(&path, snapshots::entries_of(self.table, &manifest).await)
        };
        // Fewer than usual, because each can hold thousands of entries.
        let mut manifests = stream::iter(manifests).map(read).buffered(AT_ONCE / 4);
        while let Some(entries) = manifests.try_next().await? {
            entries.iter().for_each(&mut visit);
        }
        Ok(())
    }

    /// Adds the files that these index manifests name.
    pub async fn add_indexes(
        self,
        manifests: HashSet<String>,
        files: &mut DataFiles,
    ) -> Result<(), BoxError> {
        for name in manifests {
            let path = self.path(&name);
            let read = IndexManifest::read(self.table.file_io(), &path)
                .await
                .map_err(snapshots::naming(&name));
            for entry in self.unless_missing(&path, read)? {
                files.0.insert(entry.index_file.file_name, entry.index_file.external_path);
            }
        }
        Ok(())
    }

    /// The names of these snapshots' manifests and index manifests, without the lists.
    pub async fn names_of(self, snapshots: &[Roots]) -> Result<HashSet<String>, BoxError> {
        let lists = snapshots.iter().flat_map(|it| [it.base.clone(), it.delta.clone()]).collect();
        self.names_with(self.in_lists(lists).await?, snapshots).await
    }

    /// The same for snapshots that stay, whose lists must be whole.
    pub async fn names_kept(self, kept: &[History]) -> Result<HashSet<String>, BoxError> {
        let (mut manifests, mut roots) = (Vec::new(), Vec::new());
        for snapshot in kept.iter().flatten() {
            manifests.extend(snapshots::manifests_of(self.table, snapshot).await?);
            roots.push(Roots::from(snapshot));
        }
        self.names_with(manifests, &roots).await
    }

    async fn names_with(
        self,
        mut manifests: Vec<ManifestFileMeta>,
        snapshots: &[Roots],
    ) -> Result<HashSet<String>, BoxError> {
        manifests.extend(self.of_changelogs(snapshots).await?);
        let mut names: HashSet<_> = snapshots.iter().filter_map(|it| it.index.clone()).collect();
        for manifest in manifests {
            names.extend(manifest.extra_files().into_iter().flatten().cloned());
            names.insert(manifest.file_name().to_owned());
        }
        Ok(names)
    }

    async fn of_changelogs(self, snapshots: &[Roots]) -> Result<Vec<ManifestFileMeta>, BoxError> {
        let lists = snapshots.iter().filter_map(|it| it.changelog.clone()).collect();
        Self { must_exist: false, ..self }.in_lists(lists).await
    }

    /// Adds these snapshots' changelog files. Other engines remove those even under a tag.
    pub async fn add_changelogs(
        self,
        snapshots: &[Roots],
        files: &mut DataFiles,
    ) -> Result<(), BoxError> {
        let manifests = self.of_changelogs(snapshots).await?;
        Self { must_exist: false, ..self }.visit(manifests, |entry| files.add_entry(entry)).await
    }
}

/// The files outside `manifest/` that any snapshot of these histories needs, apart from packs.
pub(crate) async fn data_files(
    table: &paimon::Table,
    histories: &[History],
) -> Result<DataFiles, BoxError> {
    let (reader, mut files) = (ManifestReader { table, must_exist: true }, DataFiles::default());
    let mut seen = HashSet::new();
    for history in histories {
        let Some((first, later)) = history.split_first() else { continue };
        if seen.insert(first.delta_manifest_list()) {
            add_live(reader, first, &mut files).await?;
        }
        let deltas: Vec<_> = later.iter().map(|it| snapshots::delta_of(table, it)).collect();
        let deltas = stream::iter(deltas).buffered(AT_ONCE).try_concat().await?;
        let history: Vec<_> = history.iter().map(Roots::from).collect();
        let add = |entry: &ManifestEntry| {
            if is_addition(entry) {
                files.add_entry(entry);
            }
        };
        reader.visit(deltas, add).await?;
        reader.add_changelogs(&history, &mut files).await?;
        let indexes = history.iter().filter_map(|it| it.index.clone()).collect();
        reader.add_indexes(indexes, &mut files).await?;
        history.iter().for_each(|roots| files.add_statistics(roots));
    }
    Ok(files)
}

/// Adds the files that were added and not deleted, up to `snapshot`.
async fn add_live(
    reader: ManifestReader<'_>,
    snapshot: &Snapshot,
    files: &mut DataFiles,
) -> Result<(), BoxError> {
    let manifests = snapshots::manifests_of(reader.table, snapshot).await?;
    // Additions are counted, because a move to another level deletes and adds one file, in either
    // order.
    let mut live = HashMap::<_, u32>::new();
    let count = |entry: &ManifestEntry| {
        let is_addition = is_addition(entry);
        for name in names_in(entry) {
            match live.remove(&name).unwrap_or(0) {
                count if is_addition => drop(live.insert(name, count + 1)),
                0 | 1 => {}
                count => drop(live.insert(name, count - 1)),
            }
        }
    };
    reader.visit(manifests, count).await?;
    files.0.extend(live.into_keys());
    Ok(())
}

/// The name of every data file and pack that a snapshot, tag or branch needs.
pub async fn needed(table: &paimon::Table) -> Result<HashSet<String>, BoxError> {
    despite_expiry(table, || find_needed(table, false)).await
}

/// Fails if one of the [`needed`] files is gone. A flipped bit in its name would make the real file
/// seem unused, and other engines' manifests have no checksum.
pub async fn check_none_is_gone(table: &paimon::Table) -> Result<(), BoxError> {
    despite_expiry(table, || find_needed(table, true)).await.map(drop)
}

fn find_needed(
    table: &paimon::Table,
    must_exist: bool,
) -> BoxFuture<'_, Result<HashSet<String>, BoxError>> {
    Box::pin(async move {
        let mut files = data_files(table, &holders::all(table).await?).await?;
        if must_exist || files.0.keys().any(|name| name.ends_with(SIDECAR)) {
            let folders = DataFolders::list(table).await?;
            files.add_packs(ManifestReader { table, must_exist: true }, &folders).await?;
            // Other engines remove changelogs even under a tag.
            let is_lost = |(name, external): &(&String, &Option<String>)| {
                external.is_none()
                    && folders.named(name).is_empty()
                    && !name.starts_with("changelog-")
            };
            if let Some((name, _)) = files.0.iter().find(is_lost).filter(|_| must_exist) {
                let problem = format!("{name} is gone, or the manifest that names it is damaged");
                return Err(problem.into());
            }
        }
        Ok(files.0.into_keys().collect())
    })
}
