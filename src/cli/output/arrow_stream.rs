//! An Arrow stream whose reader fails if it is cut short.
//!
//! Readers take the end of the file between two messages for a good end. So each message is sent
//! with the marker that starts the next, and no error, signal or kill can leave such an end.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use arrow_ipc::writer::StreamWriter;
use blobflow::arrow::array::RecordBatch;
use blobflow::arrow::schema::{ArrowError, Schema};

const MARKER: [u8; 4] = [0xff; 4];

pub(crate) struct ArrowStream(StreamWriter<Output>);

struct Output {
    file: BufWriter<File>,
    /// How many of the next bytes have been sent already.
    sent: usize,
}

impl ArrowStream {
    pub(crate) fn start(file: File, schema: &Schema) -> Result<Self, ArrowError> {
        let mut this =
            Self(StreamWriter::try_new(Output { file: BufWriter::new(file), sent: 0 }, schema)?);
        this.send().map(|()| this)
    }

    pub(crate) fn write(&mut self, rows: &RecordBatch) -> Result<(), ArrowError> {
        self.0.write(rows)?;
        self.send()
    }

    pub(crate) fn finish(self) -> Result<(), ArrowError> {
        Ok(self.0.into_inner()?.file.flush()?)
    }

    fn send(&mut self) -> Result<(), ArrowError> {
        let output = self.0.get_mut();
        output.sent = MARKER.len();
        output.file.write_all(&MARKER)?;
        Ok(output.file.flush()?)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.sent.min(bytes.len());
        self.sent -= skipped;
        if skipped > 0 { Ok(skipped) } else { self.file.write(bytes) }
    }

    /// A message must not go out before the next marker.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
