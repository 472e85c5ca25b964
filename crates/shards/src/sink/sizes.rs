//! The `sizes.json` of an export's tars, from which open_clip and others learn an epoch's length.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::Folder;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::ExportError;
use crate::format::layout::{INDEX_FOLDER, SIZES};
use crate::read::ShardFolder;

const READS_AT_ONCE: usize = 16;

/// Writes nothing if the samples came from no rows, and so have no index.
pub(super) async fn write(folder: &Folder, context: &TaskContext) -> Result<(), TaskError> {
    let listed = folder.clone();
    let open = move || {
        let unchanged = listed.if_unchanged(SIZES).map_err(ExportError::from)?;
        if listed.list(INDEX_FOLDER).map_err(ExportError::from)?.is_empty() {
            return Ok::<_, TaskError>(None);
        }
        Ok(ShardFolder::open(&listed, None)?.map(|shards| (Arc::new(shards), unchanged)))
    };
    let Some((shards, unchanged)) = context.blocking(open).await?? else { return Ok(()) };
    let count = |shard| {
        let (shards, context) = (shards.clone(), context.clone());
        let count = move || Ok((shards.shard_name(shard).to_owned(), shards.samples_in(shard)?));
        async move { context.blocking(count).await? }
    };
    let counts = stream::iter(0..shards.shards()).map(count).buffered(READS_AT_ONCE);
    let counts: Result<BTreeMap<_, _>, TaskError> = counts.try_collect().await;
    let mut counts = counts?;
    // A shard that was moved away is listed by its stem.
    counts.retain(|name, _| name.ends_with(".tar"));
    let text = serde_json::to_vec_pretty(&counts)?;
    let save = move || {
        let mut file = unchanged.create(SIZES)?;
        file.write_all(&text).map_err(ExportError::output(unchanged.root()))?;
        match file.finish() {
            // A newer run has gone on, and its file has more shards.
            Err(error) if error.cause.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            finished => finished.map_err(ExportError::from),
        }
    };
    Ok(context.blocking(save).await??)
}
