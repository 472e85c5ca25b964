//! `blobflow load`, which is the command's side of Python's `Loader`.
//!
//! The two sides ship in one wheel, so this is no public interface.

use std::path::PathBuf;

use blobflow::scan::{Epoch, Pin};
use serde::Deserialize;
use serde_json::{Value, json};

use super::scan::ScanFlags;
use crate::cli::Exit;
use crate::cli::output::batches::{self, Batches};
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
    let say = |line: Value| batches::say(&out, &line);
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
    let scan = scan().await?;
    let pixels = if flags.pixels.pixels { scan.transformed_columns() } else { Vec::new() };
    let mut rows = scan.open_pinned(pin, holder).await?;
    let blobs: Vec<_> = rows.blob_columns().collect();
    let batches = epoch.batches(rows.total_rows());
    say(
        json!({ "rows": rows.total_rows(), "batches": batches, "blobs": blobs, "pixels": pixels }),
    )?;
    let Action::Read(_, memory, freed) = &action else { return Ok(()) };
    let mut python = Batches::open(memory, freed)?;
    while let Some(step) = rows.next_step().await? {
        python.send(&step.with_sizes()?, step.bodies(), step.batch_end.into(), step.failures())?;
    }
    say(Value::Null)
}
