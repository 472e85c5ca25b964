//! Fits patches to rows that a compaction has moved since the patches were written.
//!
//! A patch's Parquet file must cover exactly the rows of an existing one. Once that file has been
//! merged with its neighbours, the patch needs their rows too. BLOB files need no such change.

use std::collections::BTreeMap;

use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use paimon::spec::DataFileMeta;
use paimon::{CommitMessage, DataSplit};

use crate::base::io::sync_folder;
use crate::base::names::is_blob_file;
use crate::base::parts::{self, row_ids, row_ids_of_part};
use crate::{Cursor, ReadError, RowWriter, TableScan};

/// Patches that fit a snapshot.
pub struct Widened {
    /// What to commit.
    pub messages: Vec<CommitMessage>,
    /// The paths of the narrow files that the messages no longer name.
    pub unused: Vec<String>,
}

/// Fits the patches in `messages` to the snapshot `id`. `scan` reads the columns that their Parquet
/// files hold, and `tag` goes into the names of new files.
pub async fn widen_patches(
    scan: &TableScan,
    id: i64,
    tag: &str,
    mut messages: Vec<CommitMessage>,
) -> Result<Widened, ReadError> {
    let parts = scan.plan_whole(id).await?;
    let mut narrow = BTreeMap::new();
    for message in &mut messages {
        message.new_files.retain(|file| {
            let rows = row_ids(file).filter(|_| !is_blob_file(file));
            let part = rows.as_ref().and_then(|rows| parts::holder(&parts, rows));
            let Some(part) = part.filter(|part| row_ids_of_part(part) != rows) else { return true };
            let first = row_ids_of_part(part).map(|rows| rows.start);
            narrow.entry(first).or_insert((part, Vec::new())).1.push(file.clone());
            false
        });
    }
    messages.retain(|message| !message.new_files.is_empty());
    let prefix = format!("{}{tag}", scan.definition().core_options().data_file_prefix());
    let mut unused = Vec::new();
    for (part, mut patches) in narrow.into_values() {
        patches.sort_by_key(|file| file.first_row_id);
        let wide = write_wide(scan, part, &patches, &prefix).await;
        messages.extend(wide.map_err(|error| scan.explain("write rows to", error))?);
        unused.extend(patches.iter().flat_map(|file| file.collect_files(part.bucket_path())));
    }
    Ok(Widened { messages, unused })
}

/// Writes all rows of `part`, taking those that `patches` cover from there.
fn write_wide<'a>(
    scan: &'a TableScan,
    part: &'a DataSplit,
    patches: &'a [DataFileMeta],
    prefix: &'a str,
) -> BoxFuture<'a, Result<Vec<CommitMessage>, BoxError>> {
    Box::pin(async move {
        const NO_IDS: &str = "a patched file has no row ids";
        if parts::has_deletions(part) {
            return Err("deletion vectors hide some of the patched rows".into());
        }
        let first = row_ids_of_part(part).ok_or(NO_IDS)?.start;
        let mut writer = RowWriter::new(scan.table(), prefix);
        let mut old = Cursor::new(scan, vec![part.clone()], (0, 0));
        let mut next = first;
        for patch in patches {
            let rows = row_ids(patch).ok_or(NO_IDS)?;
            pass(&mut old, (rows.start - next) as usize, Some(&mut writer)).await?;
            pass(&mut old, patch.row_count as usize, None).await?;
            let mut new = scan.read(&parts::beside(part, vec![patch.clone()]).build()?)?;
            while let Some((batch, _)) = new.try_next().await? {
                writer.push(&batch).await?;
            }
            next = rows.end;
        }
        pass(&mut old, usize::MAX, Some(&mut writer)).await?;
        let mut messages = writer.finish().await?;
        sync_folder(part.bucket_path()).await?;
        for file in messages.iter_mut().flat_map(|message| &mut message.new_files) {
            file.first_row_id = Some(first);
        }
        Ok(messages)
    })
}

/// Moves past `count` rows, or all that are left, and copies them to `writer` if there is one.
async fn pass(
    rows: &mut Cursor,
    mut count: usize,
    mut writer: Option<&mut RowWriter>,
) -> Result<(), BoxError> {
    while count > 0
        && let Some((batch, _)) = rows.peek().await?
    {
        let batch = batch.slice(0, count.min(batch.num_rows()));
        if let Some(writer) = &mut writer {
            writer.push(&batch).await?;
        }
        rows.advance(batch.num_rows());
        count -= batch.num_rows();
    }
    Ok(())
}
