//! Everything that keeps a table's files alive: its snapshots, tags and branches.

use blobflow_runtime::BoxError;
use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::Snapshot;
use serde::Serialize;

use super::snapshots;
use crate::base::io::{AT_ONCE, read_if_present};
use crate::base::names::name_of;

/// Something that keeps old snapshots or files from being removed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", content = "name", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Hold {
    /// A tag of this name.
    Tag(String),
    /// A branch of this name, or one of its tags.
    Branch(String),
    /// A streaming reader with this consumer id, which has not read that far.
    Consumer(String),
    /// An unfinished export, whose state is in this folder.
    Export(String),
    /// A scan or a loader of this name.
    Reader(String),
    /// A job of this name, which may still commit files that it wrote. `.upkeep` is a compaction.
    Job(String),
    /// This uncommitted file, of a job whose state was not found.
    File(String),
    /// The snapshot with this id and those before it. They hold BLOBs whose rows are gone, and an
    /// erasure that matches nothing expires none.
    Snapshot(String),
}

impl std::fmt::Display for Hold {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (kind, name) = match self {
            Self::Tag(name) => ("tag", name),
            Self::Branch(name) => ("branch", name),
            Self::Consumer(name) => ("consumer", name),
            Self::Export(name) => ("export", name),
            Self::Reader(name) => ("reader", name),
            Self::Job(name) => ("job", name),
            Self::File(name) => ("file", name),
            Self::Snapshot(id) => ("snapshot", id),
        };
        write!(out, "{kind} {}", name.escape_debug())
    }
}

/// Consecutive snapshots, oldest first.
pub(crate) type History = Vec<Snapshot>;

/// The main branch's tags, each with its snapshot.
pub(crate) async fn tags(table: &paimon::Table) -> Result<Vec<(String, Snapshot)>, BoxError> {
    read_folder(table, table.location(), "tag").await
}

/// The histories of the tags and branches. A tag's has one snapshot.
pub(crate) async fn beside_main(table: &paimon::Table) -> Result<Vec<(Hold, History)>, BoxError> {
    let (root, mut all) = (table.location(), Vec::new());
    for (name, tag) in tags(table).await? {
        all.push((Hold::Tag(name), vec![tag]));
    }
    for branch in table.file_io().list_status(&format!("{root}/branch")).await? {
        let folder = branch.path.trim_end_matches('/');
        let Some(name) = name_of(folder).strip_prefix("branch-") else { continue };
        let tags = read_folder(table, folder, "tag").await?.into_iter().map(|it| vec![it.1]);
        let histories = tags.chain([read_history(table, folder, "snapshot").await?]);
        let histories = histories.filter(|history| !history.is_empty());
        all.extend(histories.map(|history| (Hold::Branch(name.to_owned()), history)));
    }
    Ok(all)
}

/// The main branch's snapshots. It fails if some expire meanwhile.
pub(crate) async fn main(table: &paimon::Table) -> Result<History, BoxError> {
    let (earliest, latest) = snapshots::span(table).await?;
    let ids = (earliest..=latest).filter(|id| *id > 0);
    let main = stream::iter(ids).map(|id| snapshots::expect(table, id)).buffered(AT_ONCE);
    Ok(main.try_collect().await?)
}

/// Every history.
pub(crate) async fn all(table: &paimon::Table) -> Result<Vec<History>, BoxError> {
    let mut all = vec![main(table).await?];
    all.push(read_history(table, table.location(), "changelog").await?);
    all.extend(beside_main(table).await?.into_iter().map(|it| it.1));
    Ok(all)
}

async fn read_history(table: &paimon::Table, root: &str, kind: &str) -> Result<History, BoxError> {
    let mut all: History =
        read_folder(table, root, kind).await?.into_iter().map(|it| it.1).collect();
    all.sort_by_key(Snapshot::id);
    Ok(all)
}

/// Reads each file `ROOT/KIND/KIND-NAME`. Only a tag's name may be other than a number.
async fn read_folder(
    table: &paimon::Table,
    root: &str,
    kind: &str,
) -> Result<Vec<(String, Snapshot)>, BoxError> {
    let (io, prefix) = (table.file_io(), format!("{kind}-"));
    let mut names = Vec::new();
    for file in io.list_status(&format!("{root}/{kind}")).await? {
        let name = name_of(&file.path).strip_prefix(&prefix);
        let name = name.filter(|name| kind == "tag" || name.parse::<u64>().is_ok());
        names.extend(name.map(str::to_owned));
    }
    let read = |name: String| async move {
        let path = format!("{root}/{kind}/{kind}-{name}");
        let Some(json) = read_if_present(io, &path).await? else { return Ok(None) };
        let snapshot = serde_json::from_slice(&json);
        let snapshot = snapshot.map_err(|cause| format!("{path} is not a snapshot ({cause})"))?;
        Ok::<_, BoxError>(Some((name, snapshot)))
    };
    let all: Vec<_> = stream::iter(names).map(read).buffered(AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}
