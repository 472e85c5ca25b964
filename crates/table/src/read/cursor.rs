//! Reads a snapshot's parts in order, from any row on.

use futures::TryStreamExt;
use futures::stream::BoxStream;
use paimon::DataSplit;

use crate::{Chunk, ReadError, Scan};

/// A place in a list of parts, which a source can save and go back to.
pub struct Cursor {
    scan: Scan,
    parts: Vec<DataSplit>,
    parts_done: usize,
    /// How many rows of the current part have been read.
    rows_done: usize,
    open: Option<OpenPart>,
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
        scan: &Scan,
        parts: Vec<DataSplit>,
        (parts_done, rows_done): (usize, usize),
    ) -> Self {
        Self { scan: scan.clone(), parts, parts_done, rows_done, open: None }
    }

    /// The current place, in the form that [`Cursor::new`] takes.
    pub fn place(&self) -> (usize, usize) {
        (self.parts_done, self.rows_done)
    }

    /// The next rows, or `None` at the end. It returns the same rows until [`Cursor::advance`] is
    /// called.
    pub async fn peek(&mut self) -> Result<Option<Chunk>, ReadError> {
        while let Some(part) = self.parts.get(self.parts_done) {
            let open = match &mut self.open {
                Some(open) => open,
                none => {
                    none.insert(OpenPart { chunks: self.scan.read(part)?, chunk: None, end: 0 })
                }
            };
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
            (self.open, self.parts_done, self.rows_done) = (None, self.parts_done + 1, 0);
        }
        Ok(None)
    }

    /// Moves past the first `rows` of those that [`Cursor::peek`] returned.
    pub fn advance(&mut self, rows: usize) {
        self.rows_done += rows;
    }
}
