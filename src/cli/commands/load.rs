//! `blobflow load`, which is the command's side of Python's `Loader`.
//!
//! The two sides ship in one wheel, so this is no public interface. Reading writes a JSON line about
//! the epoch, and one for each step. A step's data is an Arrow stream with its rows and each BLOB's
//! size, and then the BLOBs' bytes column by column. It lies in the ring, or else follows its line. A
//! last line says that the epoch is whole.

use std::io::{IoSlice, Write};
use std::path::PathBuf;

use arrow_ipc::writer::StreamWriter;
use blobflow::arrow::array::RecordBatch;
use blobflow::arrow::schema::ArrowError;
use blobflow::scan::{Epoch, Pin};
use blobflow_storage::write_all_vectored;
use serde::Deserialize;
use serde_json::{Value, json};

use super::scan::ScanFlags;
use crate::cli::Exit;
use crate::cli::output::ring::Ring;
use crate::cli::output::stdout::Stdout;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    /// Holds the dataset's version, and writes the pin.
    Pin,
    /// Writes only the line about the epoch.
    Count(Pin),
    /// With the paths of the ring and of the pipe that frees its slots.
    Read(Pin, PathBuf, PathBuf),
    Release(Pin),
}

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(long, value_parser = from_json::<Action>)]
    action: Action,
    #[arg(long, value_parser = from_json::<Epoch>)]
    epoch: Epoch,
    /// Whether this rank renews the hold
    #[arg(long)]
    holder: bool,
    #[command(flatten)]
    scan: ScanFlags,
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_str(text)
}

/// Its writes block, since this thread has nothing else to do, and any signal may end it.
pub(super) async fn run(Flags { action, epoch, holder, scan: flags }: Flags) -> Result<(), Exit> {
    let (dataset, out) = (flags.dataset.dataset()?, Stdout::file()?);
    let say = |line: Value| (&out).write_all(format!("{line}\n").as_bytes()).map_err(Stdout::fault);
    let scan =
        async || Ok::<_, Exit>(flags.scan(dataset.clone(), true).await?.epoch(epoch.clone()));
    let pin = match &action {
        Action::Pin => return say(json!(scan().await?.pin().await?)),
        Action::Release(pin) => {
            pin.release(&dataset).await;
            return Ok(());
        }
        Action::Count(pin) | Action::Read(pin, ..) => pin,
    };
    let mut rows = scan().await?.open_pinned(pin, holder).await?;
    let blobs: Vec<_> = rows.blob_columns().collect();
    let pixels: Vec<_> = rows.transformed_columns().filter(|_| flags.pixels.pixels).collect();
    let batches = epoch.batches(rows.total_rows());
    say(
        json!({ "rows": rows.total_rows(), "batches": batches, "blobs": blobs, "pixels": pixels }),
    )?;
    let Action::Read(_, memory, freed) = &action else { return Ok(()) };
    let unshared = |cause| Exit::failed(format!("cannot share memory with Python: {cause}"));
    let mut ring = Ring::open(memory, freed).map_err(unshared)?;
    while let Some(step) = rows.next_step().await? {
        let sizes = encoded(&step.with_sizes()?).map_err(Exit::failed)?;
        let bodies = step.bodies().filter(|body| !body.is_empty()).map(|body| &body[..]);
        let data: Vec<_> = [&sizes[..]].into_iter().chain(bodies).map(IoSlice::new).collect();
        let (at, end) = (ring.put(&data).map_err(unshared)?, step.batch_end);
        say(json!({ "at": at, "arrow": sizes.len(), "end": end, "failures": step.failures() }))?;
        if at.is_none() {
            write_all_vectored(&mut &out, data).map_err(Stdout::fault)?;
        }
    }
    say(Value::Null)
}

fn encoded(rows: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    writer.into_inner()
}
