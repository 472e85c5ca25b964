//! The sink's table, as the place where its lists are recorded.

use std::io;
use std::path::Path;

use blobflow_lists::{Dataset, FilesPosition, StoredJob};
use blobflow_operators::sink::{BlobSink, saved_rows};
use blobflow_runtime::{
    BoxError, CancellationToken, JobState, StateDir, StateError, StateStore, async_trait,
};
use blobflow_storage::{Folder, Object, Storage, as_url, wait};
use blobflow_table::Table;
use blobflow_table::files::AT_ONCE;
use futures::{StreamExt, TryStreamExt, stream};

#[derive(Debug)]
pub(super) struct TableDataset {
    table: Table,
    adds_columns: bool,
    upserts: bool,
}

impl TableDataset {
    pub(super) fn of(sink: &BlobSink) -> Self {
        let (table, adds_columns) = sink.target();
        Self { table: table.clone(), adds_columns, upserts: sink.upserts().0 }
    }

    /// The table's own folder in a bucket, with any keys that its catalog gives.
    fn home_object(&self) -> Option<Object> {
        self.table.object().map(|table| table.join("blobflow"))
    }
}

impl Dataset for TableDataset {
    fn log_folder(&self) -> Folder {
        let local = || Folder::local(self.table.own_folder());
        self.home_object().map_or_else(local, Folder::in_bucket).subfolder(".lists")
    }

    fn has_one_job(&self) -> bool {
        false
    }

    fn adds_columns(&self) -> bool {
        self.adds_columns
    }

    fn upserts(&self) -> bool {
        self.upserts
    }

    fn has_all_rows_of(&self, job: &StateDir, stop: &CancellationToken) -> Result<bool, BoxError> {
        Ok(wait(stop, job.inspect(false))??.as_ref().is_some_and(has_stored_all))
    }

    fn jobs_in(
        &self,
        root: &Path,
        storage: &Storage,
        stop: &CancellationToken,
    ) -> Result<Vec<StoredJob>, BoxError> {
        let is_own = root == self.table.own_folder();
        let object = match as_url(root) {
            Some(url) if !is_own => Some(storage.object(url)?),
            Some(_) => self.home_object(),
            None => None,
        };
        let folder = object.clone().map_or_else(|| Folder::local(root), Folder::in_bucket);
        let mut names = folder.until(stop).list("")?;
        names.retain(|name| !name.starts_with('.'));
        if !is_own {
            // Other tables' jobs may keep their state there too.
            let declared = wait(stop, self.table.declared_jobs())??;
            let family = |name: &str| name.rsplit_once("-shard-").map(|it| it.0.to_owned());
            names.retain(|name| {
                declared.contains(name) || family(name).is_some_and(|it| declared.contains(&it))
            });
        }
        let read = async |name: String| -> Result<_, BoxError> {
            let path = root.join(&name);
            let folder = match object.as_ref().map(|root| root.join(&name)) {
                Some(state) => StateDir::shared(state.url(), Signed(state)),
                None => path.clone().into(),
            };
            let state = match folder.inspect(false).await {
                Err(error @ StateError::Corrupt { .. }) => {
                    tracing::warn!("cannot tell which lists a job has taken: {error}");
                    None
                }
                state => state?,
            };
            Ok(state.and_then(|state| {
                let position = state.saved("input").all::<FilesPosition>().ok()?.pop()?;
                Some(StoredJob { state: path, position, has_stored_all: has_stored_all(&state) })
            }))
        };
        let jobs: Vec<_> =
            wait(stop, stream::iter(names).map(read).buffered(AT_ONCE).try_collect())??;
        Ok(jobs.into_iter().flatten().collect())
    }
}

fn has_stored_all(state: &JobState) -> bool {
    let is_empty = |node| saved_rows(&state.saved(node)) == Some(0);
    !state.has_pending_commit() && is_empty("sink") && is_empty("sink-router")
}

/// A job's state in a bucket, with the signs of life that the first release did not write. Without
/// them it would look as if no job had run there.
#[derive(Debug)]
struct Signed(Object);

#[async_trait]
impl StateStore for Signed {
    async fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.list().await?.into_iter().chain(["id-".to_owned()]).collect())
    }

    async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        if name.starts_with("run-") { Ok(b"ended".to_vec()) } else { self.0.get(name).await }
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.0.put(name, bytes).await
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        self.0.delete(name).await
    }
}
