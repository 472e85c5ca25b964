//! Copies whole records from `.blob` files into new ones. Each keeps its CRC, which is checked.

use std::sync::Arc;

use blobflow_blob::{BlobFileReader, BlobValue, NULL, PLACEHOLDER, RecordCheck, file_ending};
use blobflow_runtime::BoxError;
use paimon::io::{FileIO, FileWrite};
use paimon::spec::DataFileMeta;

use super::new_files::NewFiles;
use super::{Rewriter, size_of};
use crate::base::extents::{self, Extent, LARGEST_READ, Tail};

/// Records are copied about this many bytes at a time, and at most this many at a time.
const WINDOW_BYTES: u64 = 6 << 20;
const WINDOW_RECORDS: usize = 1 << 15;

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

/// The index of a `.blob` file.
pub(crate) struct Slots(Arc<str>, BlobFileReader<Tail>);

impl Slots {
    /// Reads that of a file in `folder`.
    pub async fn of(io: &FileIO, folder: &str, file: &DataFileMeta) -> Result<Self, BoxError> {
        let (path, listed) = (file.data_file_path(folder), file.row_count);
        let index = extents::read_index(io, &path, size_of(file)).await?;
        match index.rows() as i64 {
            rows if rows == listed => Ok(Self(path.into(), index)),
            rows => Err(format!("{path} has {rows} rows, and should have {listed}").into()),
        }
    }

    pub fn get(&self, row: usize) -> Slot {
        match self.1.record(row) {
            Ok(BlobValue::Scalar(bytes)) => Slot::Record((self.0.clone(), bytes)),
            Ok(BlobValue::Placeholder) => Slot::Placeholder,
            _ => Slot::Null,
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Slot> {
        (0..self.1.rows()).map(|row| self.get(row))
    }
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
            copy(self.rewriter, &slots[first..places.len()], &mut **out).await?;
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

/// Writes the records of `slots` to `out`, which must be discarded after an error.
async fn copy(
    rewriter: &Rewriter,
    slots: &[Slot],
    out: &mut dyn FileWrite,
) -> Result<(), BoxError> {
    let records = slots.iter().filter_map(|slot| match slot {
        Slot::Record(record) => Some(record),
        _ => None,
    });
    let mut pieces: Box<dyn Iterator<Item = (&Extent, u64)> + Send> =
        Box::new(records.flat_map(|record| {
            record.1.clone().step_by(LARGEST_READ as usize).map(move |start| (record, start))
        }));
    let mut check = RecordCheck::new(0);
    loop {
        let (mut window, mut wholes, mut size) = (Vec::new(), Vec::new(), 0);
        while size < WINDOW_BYTES
            && window.len() < WINDOW_RECORDS
            && let Some(((path, record), start)) = pieces.next()
        {
            let end = record.end.min(start + LARGEST_READ);
            window.push((path.clone(), start..end));
            wholes.push(record);
            size += end - start;
        }
        if window.is_empty() {
            return Ok(());
        }
        let bytes = extents::read_all(rewriter.scan.table().file_io(), &window).await?;
        let mut rest = bytes.as_slice();
        for ((path, piece), record) in window.iter().zip(wholes) {
            if piece.start == record.start {
                check = RecordCheck::new(record.end - record.start);
            }
            let own;
            (own, rest) = rest.split_at((piece.end - piece.start) as usize);
            check.update(own);
            if piece.end == record.end {
                let checked = std::mem::replace(&mut check, RecordCheck::new(0)).finish();
                checked.map_err(|error| format!("{path}, at byte {}: {error}", record.start))?;
            }
        }
        rewriter.note_read(size);
        out.write(bytes.into()).await?;
    }
}
