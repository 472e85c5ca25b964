//! Keeps a table's snapshot from expiring while it is read.

use std::sync::Arc;
use std::time::Duration;

use blobflow_runtime::CancellationToken;
use blobflow_table::{Reader, Table};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::view::{Version, View, Wanted};
use super::{Dataset, Scan, ScanSettings};
use crate::jobs::error::Error;

const RENEW_EVERY: Duration = Duration::from_secs(60);

/// Who keeps the snapshot.
#[derive(Clone, Debug)]
pub(super) enum Holder {
    /// The scan itself, until it ends.
    Scan,
    /// A loader or a job of this name, which outlasts the scan.
    Named(String),
    /// Another rank of the loader.
    Other,
}

/// A hold that is renewed while this lives. That of a [`Reader::Scan`] then ends, and others stay.
pub(super) struct Lease {
    end: CancellationToken,
    renewing: Option<JoinHandle<()>>,
}

/// A reader may lack the right to write. It can do without the hold.
async fn hold(table: &Table, reader: Reader, name: &str, snapshot: Option<i64>) {
    if let Err(error) = table.hold(reader, name, snapshot).await {
        tracing::debug!(%error, "expiry will not wait for this reader");
    }
}

impl Lease {
    /// Opens a view whose snapshot is held for the settings' holder.
    pub async fn open(
        settings: &ScanSettings,
        saved: Option<&Version>,
    ) -> Result<(Arc<View>, Self), Error> {
        let (reader, name) = match &settings.holder {
            Holder::Named(name) => (Reader::Loader, name.clone()),
            _ => (Reader::Scan, format!("scan-{}", uuid::Uuid::new_v4().simple())),
        };
        loop {
            let view = View::open(&settings.dataset, &settings.version, saved).await?;
            let mut lease = Self { end: CancellationToken::new(), renewing: None };
            let holds = !matches!(settings.holder, Holder::Other);
            let Some(open) = view.table().filter(|it| holds && !it.is_tagged && it.mark.id > 0)
            else {
                return Ok((view, lease));
            };
            let (table, snapshot, name, end) =
                (open.scan.address().clone(), open.mark.id, name.clone(), lease.end.clone());
            // A saved version has been held all along, so it need not wait for that.
            let is_held = saved.is_some();
            if !is_held {
                hold(&table, reader, &name, Some(snapshot)).await;
            }
            lease.renewing = Some(tokio::spawn(async move {
                if is_held {
                    hold(&table, reader, &name, Some(snapshot)).await;
                }
                while end.run_until_cancelled(tokio::time::sleep(RENEW_EVERY)).await.is_some() {
                    hold(&table, reader, &name, Some(snapshot)).await;
                }
                if reader == Reader::Scan {
                    hold(&table, reader, &name, None).await;
                }
            }));
            if is_held || !open.scan.has_expired(snapshot).await {
                return Ok((view, lease));
            }
            lease.end().await;
            if !matches!(settings.version, Wanted::Latest) {
                return Err(open.scan.expired(snapshot).into());
            }
        }
    }

    pub async fn end(&mut self) {
        self.end.cancel();
        if let Some(renewing) = self.renewing.take() {
            // If it has failed, the hold lapses.
            let _ = renewing.await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.end.cancel();
    }
}

/// A version of a dataset that a loader holds from one scan to the next. Users store it in a
/// loader's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub(super) name: String,
    pub(super) version: Version,
}

impl Pin {
    /// Lets the snapshot expire.
    pub async fn release(&self, dataset: &Dataset) {
        release(dataset, &self.name).await;
    }
}

pub(super) async fn release(dataset: &Dataset, name: &str) {
    if let Some(table) = dataset.table() {
        hold(table, Reader::Loader, name, None).await;
    }
}

impl Scan {
    /// Checks the settings, and holds the version that it would read.
    #[doc(hidden)]
    pub async fn pin(&self) -> Result<Pin, Error> {
        let name = format!("loader-{}", uuid::Uuid::new_v4().simple());
        let settings =
            ScanSettings { holder: Holder::Named(name.clone()), ..self.settings.clone() };
        let (view, _) = Lease::open(&settings, None).await?;
        let pin = Pin { name, version: view.version.clone() };
        if let Err(error) = super::plan::ScanPlan::new(view, &settings) {
            pin.release(&settings.dataset).await;
            return Err(error);
        }
        Ok(pin)
    }
}
