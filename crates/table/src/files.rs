//! A table's data files: which job wrote each, and which of them a snapshot refers to.

use std::collections::{BTreeMap, HashMap, HashSet};

use blobflow_runtime::{BoxError, Recovery};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::DataFileMeta;

use super::holders::{self, ExpiryWatch};
use super::needed::{self, Manifests};

/// How many small files are read or deleted at once.
pub const AT_ONCE: usize = 16;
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

/// The [`file_tag`] of a sink's job, followed by the id of its current attempt.
pub fn attempt_tag(recovery: &Recovery) -> String {
    format!("{}r{:08x}-", file_tag(recovery.commit_user()), recovery.attempt())
}

/// The attempt that wrote a file, if the name has an [`attempt_tag`].
pub fn attempt_in(name: &str) -> Option<u32> {
    let (attempt, _) = name.rsplit_once(tag_in(name)?)?.1.strip_prefix('r')?.split_once('-')?;
    u32::from_str_radix(attempt, 16).ok()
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
    let files = DataFolders::list(table).await?.0.into_values().flatten();
    Ok(files.filter(|(path, _)| is_in_bucket(path) && tag_in(name_of(path)).is_some()).collect())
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

/// The path and size of each file in a table's folders of data, indexes and statistics, by name.
/// Manifests give only names, and names are unique.
pub(crate) struct DataFolders(HashMap<String, Vec<(String, u64)>>);

impl DataFolders {
    pub async fn list(table: &paimon::Table) -> Result<Self, BoxError> {
        const METADATA: [&str; 8] = [
            "blobflow",
            "branch",
            "changelog",
            "consumer",
            "manifest",
            "schema",
            "snapshot",
            "tag",
        ];
        let (io, mut folders) = (table.file_io(), Vec::new());
        for entry in io.list_status(table.location()).await? {
            if entry.is_dir && !METADATA.contains(&name_of(entry.path.trim_end_matches('/'))) {
                folders.push(entry.path);
            }
        }
        let list = |folder: String| async move { io.list_status_recursive(&folder).await };
        let mut listings = stream::iter(folders).map(list).buffer_unordered(AT_ONCE);
        let mut files = HashMap::<_, Vec<_>>::new();
        while let Some(listing) = listings.try_next().await? {
            for file in listing.into_iter().filter(|file| !file.is_dir) {
                files
                    .entry(name_of(&file.path).to_owned())
                    .or_default()
                    .push((file.path, file.size));
            }
        }
        Ok(Self(files))
    }

    pub fn named(&self, name: &str) -> &[(String, u64)] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}

/// The name of every data file and pack that a snapshot, tag or branch needs.
pub async fn needed(table: &paimon::Table) -> Result<HashSet<String>, BoxError> {
    find_needed(table, false).await
}

/// Fails if one of the [`needed`] files is gone. A flipped bit in its name would make the real file
/// seem unused, and other engines' manifests have no checksum.
pub async fn check_none_is_gone(table: &paimon::Table) -> Result<(), BoxError> {
    find_needed(table, true).await.map(drop)
}

async fn find_needed(table: &paimon::Table, must_exist: bool) -> Result<HashSet<String>, BoxError> {
    let mut watch = ExpiryWatch::start(table).await;
    loop {
        match Box::pin(try_needed(table, must_exist)).await {
            Err(_) if watch.should_retry().await => {}
            found => return found,
        }
    }
}

async fn try_needed(table: &paimon::Table, must_exist: bool) -> Result<HashSet<String>, BoxError> {
    let mut files = needed::data_files(table, &holders::all(table).await?).await?;
    if must_exist || files.0.keys().any(|name| name.ends_with(SIDECAR)) {
        let folders = DataFolders::list(table).await?;
        files.add_packs(Manifests { table, must_exist: true }, &folders).await?;
        // Other engines remove changelogs even under a tag.
        let is_gone = |(name, external): &(&String, &Option<String>)| {
            external.is_none() && folders.named(name).is_empty() && !name.starts_with("changelog-")
        };
        if let Some((name, _)) = files.0.iter().find(is_gone).filter(|_| must_exist) {
            return Err(format!("{name} is gone, or the manifest that names it is damaged").into());
        }
    }
    Ok(files.0.into_keys().collect())
}
