//! What a table remembers of each job's last commit, whatever other engines do to its snapshots.
//!
//! Expiry removes the snapshots that name a job, and a writer that publishes by renaming can replace
//! one. So after each commit a job writes `blobflow/.commits/JOB-HASH/RUN-ID`, as JSON. A job
//! can be killed before that, so blobflow's expiry adds the empty file `RUN-ID.EPOCH.SNAPSHOT`.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use paimon::CommitMessage;
use paimon::spec::Snapshot;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::metadata::snapshots;
use crate::{Table, TableError};

/// The version of Paimon's encoding in which blobflow stores commit messages.
pub const MESSAGE_VERSION: i32 = 14;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LastCommit {
    pub user: String,
    pub epoch: u64,
    pub snapshot: i64,
    /// The rows of all the job's commits.
    pub rows: u64,
    /// In base64, for committing them again.
    messages: Vec<String>,
}

/// The folder that the runs of one job share, and this run's name in it.
fn place(user: &str) -> (String, &str) {
    let (job, run) = user.rsplit_once('.').unwrap_or(("", user));
    (format!(".commits/{:016x}", xxh3_64(job.as_bytes())), run)
}

/// A job's last commit among the snapshots that have expired.
pub(crate) struct ExpiredCommit {
    pub user: String,
    pub epoch: u64,
    pub snapshot: i64,
}

impl ExpiredCommit {
    /// `None` unless a job of blobflow made the snapshot.
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        let (user, epoch) = (snapshot.commit_user(), snapshot.commit_identifier().cast_unsigned());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_job = user.starts_with("blobflow.") && user.bytes().all(is_plain);
        is_job.then(|| Self { user: user.to_owned(), epoch, snapshot: snapshot.id() })
    }

    fn path(&self) -> String {
        let (folder, run) = place(&self.user);
        format!("{folder}/{run}.{}.{}", self.epoch, self.snapshot)
    }

    /// The records of `user` and of the other runs of its job.
    pub async fn of_job(table: &Table, user: &str) -> Result<Vec<Self>, TableError> {
        let job = user.rsplit_once('.').unwrap_or_default().0;
        let parse = |name: &String| match name.split('.').collect::<Vec<_>>()[..] {
            [run, epoch, snapshot] => {
                let (epoch, snapshot) = (epoch.parse().ok()?, snapshot.parse().ok()?);
                Some(Self { user: format!("{job}.{run}"), epoch, snapshot })
            }
            _ => None,
        };
        Ok(table.list_own(&place(user).0).await?.iter().filter_map(parse).collect())
    }

    /// Each record has a name of its own, so that a slow expiry cannot overwrite a later one's.
    pub async fn write(&self, table: &Table) -> Result<(), TableError> {
        table.write_own(&self.path(), Vec::new()).await?;
        for old in Self::of_job(table, &self.user).await? {
            if old.user == self.user && old.snapshot < self.snapshot {
                table.remove_own(&old.path()).await?;
            }
        }
        Ok(())
    }
}

impl LastCommit {
    pub fn new(
        user: &str,
        epoch: u64,
        snapshot: i64,
        rows: u64,
        messages: &[CommitMessage],
    ) -> paimon::Result<Self> {
        let messages = messages.iter().map(|it| Ok(BASE64_STANDARD.encode(it.serialize()?)));
        let messages = messages.collect::<paimon::Result<_>>()?;
        Ok(Self { user: user.to_owned(), epoch, snapshot, rows, messages })
    }

    pub fn messages(&self) -> paimon::Result<Vec<CommitMessage>> {
        let bytes = self.messages.iter().map(|it| BASE64_STANDARD.decode(it).unwrap_or_default());
        bytes.map(|bytes| CommitMessage::deserialize(MESSAGE_VERSION, &bytes)).collect()
    }

    /// The records of `user` and of the other runs of its job.
    pub async fn of_job(table: &Table, user: &str) -> Result<Vec<Self>, TableError> {
        let (folder, mut all) = (place(user).0, Vec::new());
        for name in table.list_own(&folder).await?.into_iter().filter(|it| !it.contains('.')) {
            let json = table.read_own(&format!("{folder}/{name}")).await?;
            // Skip a record that a crash truncated. Its snapshot holds the same information.
            all.extend(json.and_then(|json| serde_json::from_slice::<Self>(&json).ok()));
        }
        Ok(all)
    }

    pub async fn write(&self, table: &Table) -> Result<(), TableError> {
        let ((folder, run), json) = (place(&self.user), serde_json::to_vec(self));
        table.write_own(&format!("{folder}/{run}"), json.map_err(table.fault("write to"))?).await
    }
}

/// Whether the files in `messages` were committed. Used when none of the job's snapshots remains to
/// show it.
///
/// A file that was committed stays on storage exactly as long as a snapshot or a tag names it. If
/// its own snapshot has expired, the earliest one or a tag does.
pub(crate) async fn is_listed(
    table: &paimon::Table,
    messages: &[CommitMessage],
) -> paimon::Result<bool> {
    let names: HashSet<_> =
        messages.iter().flat_map(|it| &it.new_files).map(|it| &it.file_name).collect();
    let mut read = HashSet::new();
    let mut holders: Vec<_> =
        table.tag_manager().list_all().await?.into_iter().map(|it| it.1).collect();
    holders.extend(snapshots::latest(table).await?);
    if let earliest @ 1.. = snapshots::earliest(table).await? {
        holders.extend(snapshots::read(table, earliest).await?);
    }
    for snapshot in holders.iter().rev() {
        for manifest in snapshots::manifests_of(table, snapshot).await? {
            if read.insert(manifest.file_name().to_owned()) {
                let entries = snapshots::entries_of(table, &manifest).await?;
                if entries.iter().any(|entry| names.contains(&entry.file().file_name)) {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}
