//! Reads a snapshot's parts in order, from any row on.

use std::collections::VecDeque;

use blobflow_runtime::ahead;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use paimon::DataSplit;

use crate::base::batch_size;
use crate::{Chunk, ReadError, TableScan};

const CHUNKS_AHEAD: usize = 2;

/// A place in a list of parts, which a source can save and go back to.
pub struct Cursor {
    scan: TableScan,
    parts: Vec<DataSplit>,
    parts_done: usize,
    /// How many rows of the current part have been read.
    rows_done: usize,
    /// The current part, and those after it that are being read already.
    open: VecDeque<OpenPart>,
    reads_ahead: bool,
}

struct OpenPart {
    chunks: BoxStream<'static, Result<Chunk, ReadError>>,
    /// The last chunk read. It ends at row `end` of the part.
    chunk: Option<Chunk>,
    end: usize,
}

impl Cursor {
    /// Starts at a saved place: the number of finished parts, and of rows read in the next one.
    pub fn new(
        scan: &TableScan,
        parts: Vec<DataSplit>,
        (parts_done, rows_done): (usize, usize),
    ) -> Self {
        Self {
            scan: scan.clone(),
            parts,
            parts_done,
            rows_done,
            open: VecDeque::new(),
            reads_ahead: false,
        }
    }

    /// Reads on other threads, and several small parts at a time. It needs a Tokio runtime.
    #[must_use]
    pub fn read_ahead(mut self) -> Self {
        self.reads_ahead = true;
        self
    }

    fn open_parts(&mut self) -> Result<(), ReadError> {
        let left = &self.parts[self.parts_done..];
        let count =
            if self.reads_ahead { batch_size::first_handful(self.scan.schema(), left) } else { 1 };
        for part in left[..count].iter().skip(self.open.len()) {
            let chunks = self.scan.read(part)?;
            let chunks = if self.reads_ahead { ahead(chunks, CHUNKS_AHEAD) } else { chunks };
            self.open.push_back(OpenPart { chunks, chunk: None, end: 0 });
        }
        Ok(())
    }

    /// The current place, in the form that [`Cursor::new`] takes.
    pub fn place(&self) -> (usize, usize) {
        (self.parts_done, self.rows_done)
    }

    /// The next rows, or `None` at the end. It returns the same rows until [`Cursor::advance`] is
    /// called.
    pub async fn peek(&mut self) -> Result<Option<Chunk>, ReadError> {
        while self.parts_done < self.parts.len() {
            if self.open.front().is_none_or(|open| open.chunk.is_none()) {
                self.open_parts()?;
            }
            let open = &mut self.open[0];
            while open.end <= self.rows_done {
                open.chunk = open.chunks.try_next().await?;
                let Some((rows, _)) = &open.chunk else { break };
                open.end += rows.num_rows();
            }
            if let Some((rows, kinds)) = &open.chunk {
                let count = open.end - self.rows_done;
                let start = rows.num_rows() - count;
                return Ok(Some((
                    rows.slice(start, count),
                    kinds.as_ref().map(|it| it.slice(start, count)),
                )));
            }
            self.open.pop_front();
            (self.parts_done, self.rows_done) = (self.parts_done + 1, 0);
        }
        Ok(None)
    }

    /// Moves past the first `rows` of those that [`Cursor::peek`] returned.
    pub fn advance(&mut self, rows: usize) {
        self.rows_done += rows;
    }
}
