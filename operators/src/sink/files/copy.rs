//! Appends values of which some elements are copied from the table's older files.

use std::sync::Arc;

use blobflow_blob::{BlobValue, Descriptor};
use blobflow_fetch::{Body, Staged};
use blobflow_runtime::TaskError;
use blobflow_table::Resolver;
use blobflow_table::files::AT_ONCE;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, oneshot};

use super::segment::{ClosedFile, ColumnFiles, FileRules, Written};

/// An element of a value that replaces a row's old one.
pub enum Piece {
    /// New bytes.
    Fetched(Body),
    /// Bytes that the table holds already.
    Kept(Descriptor),
}

/// Writes `values` into `files`, and closes those. Says what it wrote for each that has an element.
pub(crate) async fn append_all(
    rules: &Arc<FileRules>,
    mut files: ColumnFiles,
    values: impl Iterator<Item = BlobValue<Piece>>,
) -> Result<(Vec<ClosedFile>, Vec<Written>), TaskError> {
    let mut copies = Vec::new();
    let mut to_body = |piece| match piece {
        Piece::Fetched(body) => body,
        Piece::Kept(descriptor) => {
            let ((chunks, arriving), (end, ending)) = (mpsc::channel(2), oneshot::channel());
            copies.push((descriptor, chunks, end));
            Body::Streamed(arriving, ending)
        }
    };
    let values: Vec<_> = values.map(|value| value.map(&mut to_body)).collect();
    let context = rules.context.clone();
    let append = rules.context.blocking(move || {
        let (mut all, mut spent) = (Vec::new(), Vec::new());
        for value in values {
            let has_element = value.elements().next().is_some();
            let written = files.append(value, &mut spent)?;
            let written = written.filter(|_| !context.token().is_cancelled());
            all.extend(Some(written.ok_or(TaskError::Cancelled)?).filter(|_| has_element));
        }
        let closed = files.close()?;
        spent.into_iter().try_for_each(Staged::release)?;
        Ok::<_, TaskError>((closed, all))
    });
    let resolver = &Resolver::of(&rules.table);
    let copy = |(descriptor, chunks, end): (Descriptor, mpsc::Sender<_>, oneshot::Sender<_>)| async move {
        let mut bytes = resolver.stream(&descriptor).await?;
        while let Some(chunk) = bytes.try_next().await? {
            if chunks.send(chunk).await.is_err() {
                // The appender failed, and its error is the cause.
                return Ok(());
            }
        }
        let _ = end.send(None);
        Ok::<_, TaskError>(())
    };
    let copies: Vec<_> = copies.into_iter().map(copy).collect();
    let (appended, copied) =
        tokio::join!(append, stream::iter(copies).buffered(AT_ONCE / 4).try_collect::<()>());
    copied?;
    appended?
}
