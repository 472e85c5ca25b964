//! The rows in the output folder, for `Files::skip_existing` and to check keys.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_select::filter::filter;
use blobflow_columns::column;
use blobflow_columns::secrets::column_without_secrets;
use blobflow_lists::{ExistingValues, ValueBatches};
use blobflow_runtime::{BoxError, async_trait};
use blobflow_shards::format::layout::Layout;
use blobflow_shards::{ShardSink, index};
use blobflow_storage::Folder;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use super::keys::TakenKeys;

/// A version of the folder is the number of shards that this process has published. The shards of
/// other processes count as they are.
#[derive(Clone, Debug)]
pub(super) struct FolderValues {
    folder: Folder,
    layout: Layout,
    /// The column of keys, if there is one.
    key: Option<String>,
}

impl FolderValues {
    pub(super) fn new(sink: &ShardSink, key: Option<String>) -> Self {
        Self { folder: sink.folder().clone(), layout: sink.settings.layout.clone(), key }
    }

    /// The version, and its index files. It blocks.
    fn list(&self, version: Option<i64>) -> Result<(i64, Vec<String>), BoxError> {
        let mut names = self.folder.list(self.layout.index_folder()).map_err(|it| it.cause)?;
        names.retain(|name| {
            ["shard-", "skipped-"].iter().any(|it| name.starts_with(it))
                && name.ends_with(".parquet")
        });
        let own_number = |name: &String| self.layout.own_shard_number(name).map(u64::cast_signed);
        let published = names.iter().filter_map(own_number).max().map_or(0, |last| last + 1);
        let version = version.unwrap_or(published);
        names.retain(|name| own_number(name).is_none_or(|number| number < version));
        Ok((version, names.iter().map(|name| self.layout.in_index_folder(name)).collect()))
    }

    /// Adds the samples' keys to `taken`. It blocks.
    pub(super) fn taken_keys(&self, mut taken: TakenKeys) -> Result<TakenKeys, BoxError> {
        for name in self.list(None)?.1 {
            for rows in index::read_file(&self.folder, &name)? {
                taken.add(&index::samples_in(&rows)?)?;
            }
        }
        Ok(taken)
    }

    /// The rows of the first shard.
    pub(super) async fn first_rows(self) -> Result<Vec<RecordBatch>, BoxError> {
        let read = move || {
            let names = self.list(None)?.1;
            let mut all = names.iter().map(|name| index::read_file(&self.folder, name));
            // A retry may have emptied a file.
            all.find(|rows| !rows.as_ref().is_ok_and(Vec::is_empty)).unwrap_or(Ok(Vec::new()))
        };
        spawn_blocking(read).await?
    }

    /// It blocks.
    fn values_in(&self, name: &str, column: &str) -> Result<Vec<ArrayRef>, BoxError> {
        let mut values = Vec::new();
        for rows in index::read_file(&self.folder, name)? {
            let (at, _) = column::find(rows.schema_ref(), column)?;
            // A retry would give a dead link a second sample, unless both rows have the same key.
            let is_key = self.key.as_ref().is_some_and(|key| column::is_same(key.trim(), column));
            let held =
                if is_key { index::has_sample(&rows) } else { index::has_sample_or_error(&rows) };
            values.push(column_without_secrets(&filter(rows.column(at), &held)?)?);
        }
        Ok(values)
    }
}

#[async_trait]
impl ExistingValues for FolderValues {
    fn masks_secrets(&self) -> bool {
        true
    }

    async fn read(
        &self,
        column: &str,
        version: Option<i64>,
    ) -> Result<(i64, ValueBatches), BoxError> {
        let (folder, column) = (self.clone(), column.to_owned());
        let listed = folder.clone();
        let (version, names) = spawn_blocking(move || listed.list(version)).await??;
        let files = stream::iter(names).then(move |name| {
            let (folder, column) = (folder.clone(), column.clone());
            async move { spawn_blocking(move || folder.values_in(&name, &column)).await? }
        });
        Ok((version, files.map_ok(|values| stream::iter(values).map(Ok)).try_flatten().boxed()))
    }
}
