//! Keeps the overlay's view of the table at the last commit.

use std::sync::Arc;

use blobflow_runtime::{TaskContext, TaskError};
use blobflow_table::TableScan;

use crate::lookup::index::{IndexSettings, TableIndex};
use crate::sink::base::overlay::{Layers, key_schema};
use crate::sink::destination::Destination;
use crate::sink::plan::check_overlay;

/// Refreshes the overlay's table index after each commit, and only then evicts the entries that the
/// index now covers.
pub(crate) async fn follow(
    destination: Arc<Destination>,
    context: TaskContext,
) -> Result<(), TaskError> {
    let Some(layers) = &destination.settings.overlay else { return Ok(()) };
    // The uncommitted rows are lost when the attempt ends.
    scopeguard::defer!(drop(layers.send_replace(Layers::default())));
    let (address, mut committed) = (&destination.table, destination.committed.subscribe());
    let mut index = None;
    loop {
        let watermark = *committed.borrow_and_update();
        if index.is_none()
            && let Some(table) = address.load().await?
        {
            check_overlay(destination.settings.staging, &table)?;
            let key = table.schema().primary_keys();
            let (keys, dir) = (key.to_vec(), context.spill_dir().into());
            let settings = IndexSettings { keys, dir, ..IndexSettings::default() };
            let opened = TableIndex::new(TableScan::open(address).await?, settings)?;
            let schema = key_schema(opened.schema(), key)?;
            layers.send_modify(|layers| layers.key_schema = Some(schema));
            index = Some(opened);
        }
        if let Some(index) = &mut index {
            index.refresh().await?;
            context.counter("overlay.files_read").set(index.files_read());
        }
        let table = index.as_ref().and_then(TableIndex::view);
        layers.send_modify(|layers| (layers.table, layers.is_ready) = (table, true));
        while layers.send_if_modified(|layers| layers.evict_some(watermark)) {
            tokio::task::yield_now().await;
        }
        context.counter("overlay.watermark").set(watermark);
        committed.changed().await?;
    }
}
