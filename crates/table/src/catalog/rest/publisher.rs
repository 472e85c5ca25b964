//! Publishes snapshots through the catalog, exactly once even if an answer is lost.
//!
//! A request names the snapshot that it builds on, and the server accepts it only while that one is
//! the latest. Sending it again is therefore harmless. But a refusal may then answer the repeat of
//! a request that was accepted, so the outcome is always read from the snapshot that won.

use std::sync::Arc;
use std::time::{Duration, Instant};

use blobflow_runtime::BoxError;
use paimon::spec::Snapshot;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{CatalogEntry, api, statistics};
use crate::metadata::snapshots;
use crate::store::exclusive::Publisher;

/// How long a snapshot that the server has accepted may take to appear in the table's folder.
const APPEARS_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct RestPublisher {
    pub entry: Arc<CatalogEntry>,
    pub table_id: String,
    /// For reading the table's folder.
    pub files: paimon::Table,
}

#[derive(Deserialize)]
struct Answer {
    success: bool,
}

#[async_trait::async_trait]
impl Publisher for RestPublisher {
    async fn publish(&self, json: &[u8]) -> Result<bool, BoxError> {
        let ours: Snapshot = serde_json::from_slice(json)?;
        let (id, CatalogEntry { api, route, .. }) = (ours.id(), &*self.entry);
        let base = snapshots::read(&self.files, id - 1).await?;
        if base.is_none() && id > 1 {
            // It has expired, so a later snapshot exists.
            return Ok(false);
        }
        let request = json!({
            "tableId": self.table_id,
            "baseSnapshotUuid": base.as_ref().and_then(Snapshot::uuid),
            "snapshot": serde_json::from_slice::<Value>(json)?,
            "statistics": statistics::of_changes(&self.files, &ours).await?,
        });
        let answer = api.post(&format!("{route}/commit"), &request).await;
        let answer = answer.and_then(|body| api::parse(&body));
        let Answer { success } = answer.map_err(api.fault("add a snapshot"))?;
        if !success && self.latest_id().await? < id {
            return Err(format!(
                "the catalog refused snapshot {id} and has no other in its place, so the table's \
                 folder may hold snapshots that were committed without the catalog"
            )
            .into());
        }
        match self.wait_for(id).await? {
            Some(winner) => Ok(winner.delta_manifest_list() == ours.delta_manifest_list()),
            None if success => Ok(true),
            None => Err(format!("snapshot {id} expired before its commit was confirmed").into()),
        }
    }
}

impl RestPublisher {
    /// The id of the catalog's latest snapshot, or 0.
    async fn latest_id(&self) -> Result<i64, BoxError> {
        let CatalogEntry { api, route, .. } = &*self.entry;
        match api.get::<Value>(&format!("{route}/snapshot")).await {
            Err(error) if error.has_status(http::StatusCode::NOT_FOUND) => Ok(0),
            latest => {
                let latest = latest.map_err(api.fault("read the latest snapshot"))?;
                Ok(latest["snapshot"]["snapshot"]["id"].as_i64().unwrap_or(0))
            }
        }
    }

    /// Reads a snapshot that the catalog has, once the server has written its file. `None` if it has
    /// expired.
    async fn wait_for(&self, id: i64) -> Result<Option<Snapshot>, BoxError> {
        let started = Instant::now();
        loop {
            let found = snapshots::read(&self.files, id).await?;
            if found.is_some() || snapshots::earliest(&self.files).await? > id {
                return Ok(found);
            }
            if started.elapsed() > APPEARS_WITHIN {
                return Err(format!(
                    "the catalog has snapshot {id} and has not written it into the table's \
                     folder, from which blobflow reads snapshots"
                )
                .into());
            }
            tokio::time::sleep((started.elapsed() / 4).max(Duration::from_millis(5))).await;
        }
    }
}
