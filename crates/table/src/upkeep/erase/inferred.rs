//! Makes a record from the rows that were erased before tables kept one.

use blobflow_blob::takedown::{Digest, Takedown, ValueColumn};
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::takedowns::has_erased_element;
use super::traces::Traces;
use super::{Columns, keyed, rows};
use crate::base::parts;
use crate::{ReadError, TableScan, UPKEEP_TAG};

/// What an erasure of those rows by their ids would record. It reads only files that upkeep wrote,
/// unless it finds such a row.
pub(crate) fn infer(
    scan: &TableScan,
    urls: ValueColumn,
) -> BoxFuture<'_, Result<Takedown, ReadError>> {
    Box::pin(async move {
        let (columns, snapshot) = (Columns::of(scan), scan.latest().await?.id);
        let (all, mut rewritten) = (scan.plan_whole(snapshot).await?, Vec::new());
        for part in &all {
            let files = parts::plain_files(part).filter(|it| it.file_name.contains(UPKEEP_TAG));
            let files: Vec<_> = files.collect();
            rewritten.extend((!files.is_empty()).then(|| (part.clone(), true)));
            // A later version of its key may hide an erased one.
            for file in
                files.into_iter().filter(|_| scan.has_primary_key() && part.data_files().len() > 1)
            {
                rewritten.push((keyed::alone(scan, part, file)?, false));
            }
        }
        let mut takedown = Takedown { snapshot, is_inferred: true, ..Takedown::new(urls) };
        let sources = columns.blobs.iter().flat_map(|blob| blob.sources());
        let names: Vec<_> = sources.chain(&columns.errors).collect();
        for (part, is_current) in rewritten {
            let mut batches = rows::read(scan, &part, names.clone())?;
            while let Some((rows, ids)) = batches.try_next().await? {
                for row in
                    (0..ids.len()).filter(|row| has_erased_element(&columns.errors, &rows, *row))
                {
                    for blob in &columns.blobs {
                        let urls = blob.urls_in(&rows.slice(row, 1))?.concat();
                        let hash = blob.served_hash(&rows, row).map(Digest::of_hex);
                        let first = urls.first().copied();
                        takedown.bodies.extend(first.zip(hash.filter(|it| *it != Digest::EMPTY)));
                        takedown.rows.extend(first.zip(is_current.then_some(ids[row])));
                        takedown.urls.extend(urls.iter().map(|url| (*url, *url)));
                        takedown.values.extend(urls);
                    }
                }
            }
        }
        Ok(Traces::of(takedown).finish(scan, &all).await?.0)
    })
}
