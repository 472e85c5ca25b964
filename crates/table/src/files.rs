//! A table's data files: which job wrote each, and which of them a snapshot refers to.

use std::collections::{BTreeMap, HashSet};

use blobflow_runtime::BoxError;
use paimon::io::FileIO;
use paimon::spec::{DataFileMeta, Manifest, ManifestList};

/// The prefix of every [`file_tag`].
const TAG_START: &str = "blobflow-";
/// The name suffix of a pack: a file that holds the BLOBs of a primary-key table.
pub const PACK: &str = ".managed.blob";
/// Added to a data file's name for the file that lists its packs.
pub const SIDECAR: &str = ".blobref";

/// The part of a data file's name that identifies its writer. It uses the random suffix of the
/// commit user.
pub fn file_tag(commit_user: &str) -> String {
    let random = commit_user.rsplit('.').next().unwrap_or_default();
    format!("{TAG_START}{random:.12}-")
}

/// The tag in the name of a data file that blobflow wrote.
pub fn tag_in(name: &str) -> Option<&str> {
    let own = &name[name.rfind(TAG_START)?..];
    let (random, _) = own[TAG_START.len()..].split_once('-')?;
    let is_ours = random.len() == 12 && random.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_ours.then(|| &own[..=TAG_START.len() + random.len()])
}

/// Whether it holds BLOBs, and not plain columns.
pub fn is_blob_file(file: &DataFileMeta) -> bool {
    file.file_name.ends_with(".blob")
}

/// The path and size of each data file that blobflow wrote, committed or not.
pub async fn written_by_blobflow(table: &paimon::Table) -> Result<BTreeMap<String, u64>, BoxError> {
    let mut files = list(table.file_io(), table.location()).await?;
    files.retain(|path, _| is_in_bucket(path) && tag_in(name_of(path)).is_some());
    Ok(files)
}

/// Removes a file. One that is gone is no error.
pub async fn delete(table: &paimon::Table, path: &str) -> paimon::Result<()> {
    table.file_io().delete_file(path).await
}

/// The last part of a path.
pub fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_in_bucket(path: &str) -> bool {
    path.rsplit('/').nth(1).is_some_and(|folder| folder.starts_with("bucket-"))
}

/// A file's name without the table's prefix.
pub fn own_part(name: &str) -> &str {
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
pub async fn named(table: &paimon::Table) -> Result<HashSet<String>, BoxError> {
    let (io, root) = (table.file_io(), table.location());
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
    // A primary-key table lists its packs in sidecar files, as plain text between binary length
    // fields.
    let sidecars = files.keys().filter(|path| path.ends_with(SIDECAR));
    let sidecars: Vec<_> = sidecars.filter(|it| named.contains(own_part(name_of(it)))).collect();
    for path in sidecars {
        let bytes = io.new_input(path)?.read().await?;
        let text = String::from_utf8_lossy(&bytes);
        named.extend(text.split_inclusive(PACK).map(|piece| own_part(piece).to_owned()));
    }
    Ok(named)
}

/// A manifest's path. Fails if the manifest is missing, or its files would seem to be unused.
async fn present(io: &FileIO, root: &str, name: &str) -> Result<String, BoxError> {
    let path = format!("{root}/manifest/{name}");
    if io.exists(&path).await? { Ok(path) } else { Err(format!("{path} is gone").into()) }
}
