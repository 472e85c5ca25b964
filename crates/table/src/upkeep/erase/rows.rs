//! Reads rows with the digests that identify them, and hashes their BLOBs.

use arrow_array::RecordBatch;
use blobflow_blob::takedown::Digest;
use blobflow_blob::{Descriptor, RECORD_MAGIC, RECORD_TRAILER};
use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use sha2::{Digest as _, Sha256};

use crate::base::{extents, parts};
use crate::read::stored::identify;
use crate::{ReadError, ResolveError, Resolver, TableScan};

const HASHED_AT_ONCE: usize = 8;

type Batches = BoxStream<'static, Result<(RecordBatch, Vec<Digest>), ReadError>>;

/// These columns of a part, and the primary key. Deleted rows come too, since their bytes remain.
pub(crate) fn read<'a>(
    scan: &TableScan,
    part: &DataSplit,
    columns: impl IntoIterator<Item = &'a String>,
) -> Result<Batches, ReadError> {
    let mut names: Vec<_> = columns.into_iter().collect();
    names.extend(scan.definition().primary_keys());
    let scan = scan.project(names)?;
    let mut next_id = parts::row_ids_of_part(part).map_or(0, |ids| ids.start);
    let whole = parts::with_deleted(part).map_err(scan.fault())?;
    let identified = scan.read(&whole)?.map(move |chunk| {
        let (rows, _) = chunk?;
        let ids = identify(&scan, &rows, next_id)?;
        next_id += rows.num_rows() as i64;
        Ok((rows, ids))
    });
    Ok(identified.boxed())
}

/// The CRC in the trailer of each BLOB's record. An element that shares a record has none.
pub(super) async fn checksums_of(
    scan: &TableScan,
    blobs: Vec<Descriptor>,
) -> Result<Vec<Option<u32>>, ReadError> {
    let (resolver, mut trailers) = (Resolver::of(scan.table()), Vec::new());
    for blob in &blobs {
        let Some(length) = blob.length() else { continue };
        let end = blob.offset().saturating_add(length).min(u64::MAX - RECORD_TRAILER);
        trailers.push((resolver.permitted(blob.uri())?.into(), end..end + RECORD_TRAILER));
    }
    let trailers = extents::read_all(scan.table().file_io(), &trailers).await;
    let mut trailers = Bytes::from(trailers.map_err(|error| scan.explain("read", error))?);
    let checksum = |blob: &Descriptor| {
        let whole = RECORD_MAGIC.len() as u64 + blob.length()? + RECORD_TRAILER;
        let (length, checksum) = (trailers.get_u64_le(), trailers.get_u32_le());
        (length == whole).then_some(checksum)
    };
    Ok(blobs.iter().map(checksum).collect())
}

/// The SHA-256 of each BLOB.
pub(super) async fn hashes_of(
    scan: &TableScan,
    blobs: Vec<Descriptor>,
) -> Result<Vec<[u8; 32]>, ReadError> {
    hash_each(scan, blobs).try_collect().await
}

/// Like [`hashes_of`], with `None` for a damaged BLOB, which must not keep its row from going.
pub(super) async fn hashes_of_whole(
    scan: &TableScan,
    blobs: Vec<Descriptor>,
) -> Result<Vec<Option<[u8; 32]>>, ReadError> {
    let tolerate = |hash| match hash {
        Err(ReadError::Resolve(ResolveError::Damaged { .. })) => Ok(None),
        other => other.map(Some),
    };
    hash_each(scan, blobs).map(tolerate).try_collect().await
}

fn hash_each(
    scan: &TableScan,
    blobs: Vec<Descriptor>,
) -> BoxStream<'_, Result<[u8; 32], ReadError>> {
    let hash = |(blob, resolver): (Descriptor, Resolver)| async move {
        let (mut chunks, mut hash) = (resolver.stream(&blob).await?, Sha256::new());
        while let Some(chunk) = chunks.try_next().await? {
            hash.update(chunk);
        }
        Ok::<[u8; 32], ReadError>(hash.finalize().into())
    };
    let resolvers = stream::repeat(Resolver::of(scan.table()));
    stream::iter(blobs).zip(resolvers).map(hash).buffered(HASHED_AT_ONCE).boxed()
}
