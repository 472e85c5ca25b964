//! The files beside tars that others' tools need: `sizes.json`, from which open_clip and others learn an
//! epoch's length, and a dataset card.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::Folder;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::ExportError;
use crate::format::layout::{CARD, INDEX_FOLDER, Layout, SIZES};
use crate::read::ShardFolder;

const READS_AT_ONCE: usize = 16;

/// Without it, Hugging Face's `load_dataset` takes index files or the sizes for the data.
const CARD_TEXT: &str = "\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: \"shard-*.tar\"
---

WebDataset shards, written by blobflow.
";

/// Leaves a card that is there as it is. It blocks.
pub(super) fn write_card(folder: &Folder) -> Result<(), ExportError> {
    if !folder.has(CARD)? {
        folder.create_new(CARD, CARD_TEXT.into())?;
    }
    Ok(())
}

/// Writes nothing if the samples came from no rows, and so have no index.
pub(super) async fn write_sizes(
    folder: &Folder,
    layout: &Layout,
    context: &TaskContext,
) -> Result<(), TaskError> {
    // Another process may have counted before this one's last shard was there.
    while !replace_sizes(folder, layout.lists_every_row, context).await? {}
    Ok(())
}

/// Returns false if the file has changed meanwhile.
async fn replace_sizes(
    folder: &Folder,
    lists_every_row: bool,
    context: &TaskContext,
) -> Result<bool, TaskError> {
    let listed = folder.clone();
    let open = move || {
        let unchanged = listed.if_unchanged(SIZES).map_err(ExportError::from)?;
        if !lists_every_row && listed.list(INDEX_FOLDER).map_err(ExportError::from)?.is_empty() {
            return Ok::<_, TaskError>(None);
        }
        Ok(ShardFolder::open(&listed, None)?.map(|shards| (Arc::new(shards), unchanged)))
    };
    let Some((shards, unchanged)) = context.blocking(open).await?? else { return Ok(true) };
    let count = |shard| {
        let (shards, context) = (shards.clone(), context.clone());
        let count = move || {
            Ok((shards.shard_name(shard).to_owned(), shards.samples_in(shard, lists_every_row)?))
        };
        async move { context.blocking(count).await? }
    };
    let counts = stream::iter(0..shards.shards()).map(count).buffered(READS_AT_ONCE);
    let counts: Result<BTreeMap<_, _>, TaskError> = counts.try_collect().await;
    let mut counts = counts?;
    // A shard that was moved away is listed by its stem.
    counts.retain(|name, _| name.ends_with(".tar"));
    if counts.is_empty() {
        return Ok(true);
    }
    let text = serde_json::to_vec_pretty(&counts)?;
    let folder = folder.clone();
    let save = move || {
        write_card(&folder)?;
        let mut file = unchanged.create(SIZES)?;
        file.write_all(&text).map_err(ExportError::output(unchanged.root()))?;
        match file.finish() {
            Err(error) if error.cause.kind() == std::io::ErrorKind::AlreadyExists => Ok(false),
            finished => finished.map(|()| true).map_err(ExportError::from),
        }
    };
    Ok(context.blocking(save).await??)
}
