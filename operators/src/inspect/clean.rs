//! Removes the data files that dead runs wrote and no commit will ever name.
//!
//! The order of the three looks makes this safe without a lock. A file is listed first. If its job
//! is then dead with no commit pending, the file is either committed by now or never will be. Only
//! then are the commits read.

use std::collections::{BTreeMap, HashMap, HashSet};

use blobflow_runtime::BoxError;
use paimon::io::FileIO;
use paimon::spec::{Manifest, ManifestList};
use serde::Serialize;

use super::{InspectError, Inspector, Phase, TAG_START, expect_local, tag_in};
use crate::table::commit::file_tag;

const PACK: &str = ".managed.blob";
const SIDECAR: &str = ".blobref";

/// A data file that blobflow wrote, and that no snapshot, tag or branch names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// The file.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// The job that wrote it, if its state was found.
    pub job: Option<String>,
    /// What that job is doing.
    pub phase: Phase,
}

impl Leftover {
    /// Whether it is certain that no commit will ever name the file.
    pub fn is_garbage(&self) -> bool {
        matches!(self.phase, Phase::Finished | Phase::Interrupted)
    }
}

impl Inspector {
    /// Finds the uncommitted files, and changes nothing.
    pub async fn leftovers(&self) -> Result<Vec<Leftover>, InspectError> {
        expect_local(&self.table, "clean")?;
        let (table, fault) = (self.table.open().await?, self.table.fault("read"));
        let (io, root) = (table.file_io(), self.table.location());
        let mut ours = list(io, root).await.map_err(&fault)?;
        ours.retain(|path, _| is_in_bucket(path) && tag_in(name_of(path)).is_some());

        let mut owners = HashMap::new();
        for (name, state) in self.states().await? {
            let Ok(state) = state else { continue };
            for id in state.ids() {
                let phase = Phase::of(&state);
                let owner = owners.entry(file_tag(id)).or_insert((name.clone(), phase));
                // Of two copies of a state, the one that may still commit counts.
                if matches!(phase, Phase::Running | Phase::CommitPending) {
                    *owner = (name.clone(), phase);
                }
            }
        }

        let named = named_files(io, root).await.map_err(&fault)?;
        let unnamed = ours.into_iter().filter(|(path, _)| !named.contains(own_part(name_of(path))));
        let describe = |(path, bytes): (String, u64)| {
            let (job, phase) =
                tag_in(name_of(&path)).and_then(|tag| owners.get(tag)).cloned().unzip();
            Leftover { path, bytes, job, phase: phase.unwrap_or_default() }
        };
        Ok(unnamed.map(describe).collect())
    }

    /// Deletes the [`Inspector::leftovers`] that are garbage. Returns them all, deleted or kept.
    pub async fn clean(&self) -> Result<Vec<Leftover>, InspectError> {
        let (leftovers, table) = (self.leftovers().await?, self.table.open().await?);
        for file in leftovers.iter().filter(|file| file.is_garbage()) {
            table.file_io().delete_file(&file.path).await.map_err(self.table.fault("clean"))?;
        }
        Ok(leftovers)
    }
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_in_bucket(path: &str) -> bool {
    path.rsplit('/').nth(1).is_some_and(|folder| folder.starts_with("bucket-"))
}

/// A file's name without the table's prefix.
fn own_part(name: &str) -> &str {
    &name[name.rfind(TAG_START).unwrap_or(0)..]
}

/// The size of each file below `root`, apart from jobs' states.
async fn list(io: &FileIO, root: &str) -> Result<BTreeMap<String, u64>, BoxError> {
    let (mut files, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in io.list_status(&folder).await? {
            let path = entry.path.trim_end_matches('/').to_owned();
            if !entry.is_dir {
                files.insert(path, entry.size);
            } else if !(folder == root && matches!(name_of(&path), "blobflow" | "manifest")) {
                folders.push(path);
            }
        }
    }
    Ok(files)
}

/// The [`own_part`] of every file that a manifest of any snapshot, tag or branch mentions.
async fn named_files(io: &FileIO, root: &str) -> Result<HashSet<String>, BoxError> {
    let files = list(io, root).await?;
    let is_snapshot = |path: &&String| {
        let mut parts = path.rsplit('/');
        matches!((parts.next(), parts.next()),
            (Some(name), Some(kind @ ("snapshot" | "tag" | "changelog")))
                if name.strip_prefix(kind).and_then(|rest| rest.strip_prefix('-'))
                    .is_some_and(|id| kind == "tag" || id.parse::<u64>().is_ok()))
    };
    let mut manifests = HashSet::new();
    for path in files.keys().filter(is_snapshot) {
        let snapshot: serde_json::Value =
            serde_json::from_slice(&io.new_input(path)?.read().await?)?;
        let lists = ["baseManifestList", "deltaManifestList", "changelogManifestList"]
            .map(|key| snapshot[key].as_str());
        if lists[..2].contains(&None) {
            return Err(format!("{path} names no manifests").into());
        }
        for list in lists.into_iter().flatten() {
            let list = ManifestList::read(io, &present(io, root, list).await?).await?;
            manifests.extend(list.iter().map(|manifest| manifest.file_name().to_owned()));
        }
    }
    let mut named = HashSet::new();
    for manifest in manifests {
        for entry in Manifest::read(io, &present(io, root, &manifest).await?).await? {
            let names = entry.file().extra_files.iter().chain([&entry.file().file_name]);
            named.extend(names.map(|name| own_part(name).to_owned()));
        }
    }
    // A primary-key table names its packs in sidecars, as plain text among binary lengths.
    let sidecars = files.keys().filter(|path| path.ends_with(SIDECAR));
    let sidecars: Vec<_> = sidecars.filter(|it| named.contains(own_part(name_of(it)))).collect();
    for path in sidecars {
        let bytes = io.new_input(path)?.read().await?;
        let text = String::from_utf8_lossy(&bytes);
        named.extend(text.split_inclusive(PACK).map(|piece| own_part(piece).to_owned()));
    }
    Ok(named)
}

/// A manifest's path. One that is gone must not pass for one that names nothing.
async fn present(io: &FileIO, root: &str, name: &str) -> Result<String, BoxError> {
    let path = format!("{root}/manifest/{name}");
    if io.exists(&path).await? { Ok(path) } else { Err(format!("{path} is gone").into()) }
}
