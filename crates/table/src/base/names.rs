//! The names of data files and of commit users, which tell who wrote what. They are all stored.

use blobflow_runtime::Recovery;
use paimon::spec::DataFileMeta;

/// The commit user of an empty snapshot that takes a paused writer's place.
pub(crate) const FENCE_USER: &str = "blobflow-fence";
/// The commit user of a merge of manifests.
pub(crate) const MERGER: &str = "blobflow-manifests";
/// The commit user of a compaction, an erasure or an edit.
pub(crate) const UPKEEP_USER: &str = "blobflow-upkeep";
/// The commit user of one that moves BLOBs to other packs.
pub(crate) const PACK_MOVER: &str = "blobflow-upkeep-packs";

/// The [`file_tag`] in the name of every file that those write.
pub const UPKEEP_TAG: &str = "blobflow-000000000000-";
/// The prefix of every [`file_tag`].
const TAG_START: &str = "blobflow-";
/// The name suffix of a pack: a file that holds the BLOBs of a primary-key table.
pub const PACK: &str = ".managed.blob";
/// Added to a data file's name for the file that lists its packs.
pub const SIDECAR: &str = ".blobref";

/// Whether a commit user is another engine's.
pub(crate) fn is_rival(commit_user: &str) -> bool {
    !commit_user.starts_with("blobflow")
}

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

/// The last part of a path.
pub fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
