//! Sends batches to Python. Its side of this is `python/blobflow/_batches.py`.
//!
//! A JSON line tells of the columns, and then there is one for each piece of a batch. A piece's data is
//! an Arrow stream with its rows and each BLOB's size, and then the BLOBs' bytes column by column. It
//! lies in the ring, or else follows its line. A last line of `null` says that no more will come.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::path::Path;

use arrow_ipc::writer::StreamWriter;
use blobflow::arrow::array::RecordBatch;
use blobflow::arrow::schema::ArrowError;
use blobflow_storage::write_all_vectored;
use bytes::Bytes;
use serde_json::{Value, json};

use super::ring::Ring;
use super::stdout::Stdout;
use crate::cli::Exit;

/// Its methods block.
pub(crate) struct Batches {
    out: File,
    ring: Ring,
}

pub(crate) fn say(mut out: &File, line: &Value) -> Result<(), Exit> {
    out.write_all(format!("{line}\n").as_bytes()).map_err(Stdout::fault)
}

fn unshared(cause: std::io::Error) -> Exit {
    Exit::failed(format!("cannot share memory with Python: {cause}"))
}

impl Batches {
    /// Takes the paths of the ring and of the pipe that frees its slots.
    pub(crate) fn open(memory: &Path, freed: &Path) -> Result<Self, Exit> {
        Ok(Self { out: Stdout::file()?, ring: Ring::open(memory, freed).map_err(unshared)? })
    }

    /// An `end` that is not null ends a batch, and Python gets it with that.
    pub(crate) fn send<'a>(
        &mut self,
        sizes: &RecordBatch,
        bodies: impl Iterator<Item = &'a Bytes>,
        end: Value,
        failures: &[String],
    ) -> Result<(), Exit> {
        let sizes = encoded(sizes).map_err(Exit::failed)?;
        let bodies = bodies.filter(|body| !body.is_empty()).map(|body| IoSlice::new(body));
        let data: Vec<_> = [IoSlice::new(&sizes)].into_iter().chain(bodies).collect();
        let at = self.ring.put(&data).map_err(unshared)?;
        say(
            &self.out,
            &json!({ "at": at, "arrow": sizes.len(), "end": end, "failures": failures }),
        )?;
        if at.is_none() {
            write_all_vectored(&mut &self.out, data).map_err(Stdout::fault)?;
        }
        Ok(())
    }
}

fn encoded(rows: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    writer.into_inner()
}
