//! `blobflow load`, which is the command's side of Python's `Loader`.
//!
//! The two sides ship in one wheel, so this is no public interface. Reading writes a JSON line about
//! the epoch. Each step is then a JSON line, an Arrow stream with its rows and each BLOB's size, and
//! the BLOBs' bytes column by column. A last line says that the epoch is whole.

use arrow_ipc::writer::StreamWriter;
use blobflow::arrow::array::RecordBatch;
use blobflow::arrow::schema::ArrowError;
use blobflow::scan::{Epoch, Pin};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::scan::ScanFlags;
use crate::cli::Exit;
use crate::cli::output::stdout::Stdout;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    /// Holds the dataset's version, and writes the pin.
    Pin,
    /// Writes only the line about the epoch.
    Count(Pin),
    Read(Pin),
    Release(Pin),
}

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(long, value_parser = from_json::<Action>)]
    action: Action,
    #[arg(long, value_parser = from_json::<Epoch>)]
    epoch: Epoch,
    #[command(flatten)]
    scan: ScanFlags,
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_str(text)
}

fn line(value: &Value) -> Bytes {
    format!("{value}\n").into()
}

pub(super) async fn run(Flags { action, epoch, scan: flags }: Flags) -> Result<(), Exit> {
    let (dataset, mut out) = (flags.dataset.dataset()?, Stdout::open()?);
    let scan =
        async || Ok::<_, Exit>(flags.scan(dataset.clone(), true).await?.epoch(epoch.clone()));
    let pin = match &action {
        Action::Pin => return out.write(vec![line(&json!(scan().await?.pin().await?))]).await,
        Action::Release(pin) => {
            pin.release(&dataset).await;
            return Ok(());
        }
        Action::Count(pin) | Action::Read(pin) => pin,
    };
    let mut rows = scan().await?.open_pinned(pin).await?;
    let blobs: Vec<_> = rows.blob_columns().collect();
    let about = json!({ "rows": rows.total_rows(), "batches": epoch.batches(rows.total_rows()), "blobs": blobs, "pixels": rows.transformed_columns().filter(|_| flags.pixels.pixels).collect::<Vec<_>>() });
    out.write(vec![line(&about)]).await?;
    if matches!(action, Action::Count(_)) {
        return Ok(());
    }
    while let Some(step) = rows.next_step().await? {
        let sizes = encoded(&step.with_sizes()?).map_err(Exit::failed)?;
        let head = json!({ "arrow": sizes.len(), "batch_end": step.batch_end, "failures": step.failures() });
        out.write([line(&head), sizes.into()].into_iter().chain(step.bodies().cloned()).collect())
            .await?;
    }
    out.write(vec![line(&Value::Null)]).await
}

fn encoded(rows: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    writer.into_inner()
}
