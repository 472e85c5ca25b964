//! Copies whole records from `.blob` files into new ones, CRCs included, without decoding them.

use std::ops::Range;
use std::sync::Arc;

use blobflow_blob::{BlobFileReader, BlobValue, NULL, PLACEHOLDER, file_ending};
use blobflow_runtime::BoxError;
use bytes::Bytes;
use futures::future::try_join_all;
use paimon::io::{FileIO, FileRead, FileWrite};
use paimon::spec::DataFileMeta;

use super::new_files::NewFiles;
use super::{READS_AT_ONCE, Rewriter, size_of};
use crate::check::Blocking;

const LARGEST_READ: u64 = 4 << 20;

/// A range of bytes in the file with this path.
pub(crate) type Extent = (Arc<str>, Range<u64>);

/// What a `.blob` file has for one row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Null,
    Placeholder,
    Record(Extent),
}

impl Slot {
    /// Its entry in a file's index.
    fn length(&self) -> i64 {
        match self {
            Self::Null => NULL,
            Self::Placeholder => PLACEHOLDER,
            Self::Record((_, bytes)) => (bytes.end - bytes.start).cast_signed(),
        }
    }
}

/// Reads the index of a `.blob` file in `folder`.
pub(crate) async fn slots_of(
    io: &FileIO,
    folder: &str,
    file: &DataFileMeta,
) -> Result<Vec<Slot>, BoxError> {
    let path: Arc<str> = file.data_file_path(folder).into();
    let input = Blocking::new(io.new_input(&path)?.reader().await?, size_of(file));
    let index = tokio::task::spawn_blocking(|| BlobFileReader::open(input)).await?;
    let index = index.map_err(|error| format!("{path}: {error}"))?;
    if index.rows() as i64 != file.row_count {
        return Err(format!(
            "{path} has {} rows, and should have {}",
            index.rows(),
            file.row_count
        )
        .into());
    }
    let slot = |row| {
        Ok(match index.record(row)? {
            BlobValue::Scalar(bytes) => Slot::Record((path.clone(), bytes)),
            BlobValue::Placeholder => Slot::Placeholder,
            _ => Slot::Null,
        })
    };
    (0..index.rows()).map(slot).collect()
}

/// Writes a series of `.blob` files, starting the next when one has reached the target size.
pub(super) struct BlobFiles<'a> {
    rewriter: &'a Rewriter,
    suffix: &'static str,
    target_size: u64,
    open: Option<(NewBlobFile, Box<dyn FileWrite>)>,
    closed: Vec<NewBlobFile>,
}

pub(super) struct NewBlobFile {
    pub path: Arc<str>,
    pub size: u64,
    /// Its index.
    pub lengths: Vec<i64>,
}

impl<'a> BlobFiles<'a> {
    pub fn new(rewriter: &'a Rewriter, suffix: &'static str) -> Self {
        let target = rewriter.scan.definition().core_options().blob_target_file_size();
        let target_size = target.max(1).cast_unsigned();
        Self { rewriter, suffix, target_size, open: None, closed: Vec::new() }
    }

    /// Copies `slots` in order, and gives the path and offset at which each now starts.
    pub async fn append(
        &mut self,
        slots: &[Slot],
        names: &mut NewFiles,
    ) -> Result<Vec<(Arc<str>, u64)>, BoxError> {
        let (io, mut places) = (self.rewriter.scan.table().file_io(), Vec::new());
        while places.len() < slots.len() {
            let (file, out) = match &mut self.open {
                Some(open) => open,
                none => {
                    let path: Arc<str> = names.add(self.suffix).into();
                    let out = io.new_output(&path)?.writer().await?;
                    none.insert((NewBlobFile { path, size: 0, lengths: Vec::new() }, out))
                }
            };
            let first = places.len();
            while let Some(slot) = slots.get(places.len()).filter(|_| file.size < self.target_size)
            {
                places.push((file.path.clone(), file.size));
                file.lengths.push(slot.length());
                file.size += slot.length().max(0).cast_unsigned();
            }
            for some in reads_for(&slots[first..places.len()]).chunks(READS_AT_ONCE) {
                let reads: Vec<_> = some.iter().map(|extent| read(io, extent)).collect();
                for bytes in try_join_all(reads).await? {
                    self.rewriter.note_read(bytes.len() as u64);
                    out.write(bytes).await?;
                }
            }
            if file.size >= self.target_size {
                self.close_file().await?;
            }
        }
        Ok(places)
    }

    pub async fn close(mut self) -> Result<Vec<NewBlobFile>, BoxError> {
        self.close_file().await?;
        Ok(self.closed)
    }

    async fn close_file(&mut self) -> Result<(), BoxError> {
        let Some((mut file, mut out)) = self.open.take() else { return Ok(()) };
        let ending = file_ending(&file.lengths)?;
        file.size += ending.len() as u64;
        out.write(ending.into()).await?;
        out.close().await?;
        self.closed.push(file);
        Ok(())
    }
}

/// The reads that fetch the records of `slots`. Neighbours share a read, and a large record takes
/// several.
fn reads_for(slots: &[Slot]) -> Vec<Extent> {
    let mut joined = Vec::<Extent>::new();
    for slot in slots {
        let Slot::Record((path, bytes)) = slot else { continue };
        match joined.last_mut() {
            Some(last) if last.0 == *path && last.1.end == bytes.start => last.1.end = bytes.end,
            _ => joined.push((path.clone(), bytes.clone())),
        }
    }
    let split = |(path, bytes): Extent| {
        let (end, starts) = (bytes.end, bytes.step_by(LARGEST_READ as usize));
        starts.map(move |start| (path.clone(), start..end.min(start + LARGEST_READ)))
    };
    joined.into_iter().flat_map(split).collect()
}

async fn read(io: &FileIO, (path, range): &Extent) -> Result<Bytes, BoxError> {
    let bytes = io.new_input(path)?.reader().await?.read(range.clone()).await?;
    if bytes.len() as u64 != range.end - range.start {
        return Err(format!("{path} is cut short").into());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_share_a_read_and_no_read_is_large() {
        let (a, b, end) = (Arc::<str>::from("a"), Arc::<str>::from("b"), 60 + LARGEST_READ);
        let record = |path: &Arc<str>, bytes| Slot::Record((path.clone(), bytes));
        let slots = [record(&a, 0..20), Slot::Null, record(&a, 20..50), record(&b, 50..end)];
        assert_eq!(reads_for(&slots), [(a, 0..50), (b.clone(), 50..end - 10), (b, end - 10..end)]);
    }
}
