//! The part of the sink that runs in the coordinator: recovery, commits and retiring partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use blobflow_runtime::{Recovery, Snapshot, TaskContext, TaskError};
use blobflow_table::{Committer, KeyWriter, TableError};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::destination::Destination;
use super::error::SinkError;
use super::replacements::HeldBlobs;
use super::routing::lifecycle::Lifecycle;
use super::write::sealed::SealedFiles;
use crate::upkeep::tidy_in_background;

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { table_birth: Option<i64>, lifecycle: Option<Lifecycle> },
    V2 { table_birth: Option<i64>, lifecycle: Option<Lifecycle>, sources: Sources },
}

/// For each BLOB column that the job has filled, the column that it came from, in lower case.
type Sources = BTreeMap<String, String>;

/// The committer of one attempt.
pub(super) struct Coordination {
    destination: Arc<Destination>,
    context: TaskContext,
    committer: Committer,
    lifecycle: Option<Lifecycle>,
    sources: Sources,
    key_writer: Option<KeyWriter>,
    held_blobs: Option<HeldBlobs>,
    /// Counts commits for the background upkeep, once that has started.
    upkeep: Option<watch::Sender<u64>>,
}

impl Coordination {
    pub(super) async fn recover(
        destination: Arc<Destination>,
        recovery: &Recovery,
    ) -> Result<Self, TaskError> {
        let settings = &destination.settings;
        settings.check()?;
        let (known_birth, lifecycle, sources) = match recovery.saved().all()?.pop() {
            Some(Stored::V1 { table_birth, lifecycle }) => (table_birth, lifecycle, Sources::new()),
            Some(Stored::V2 { table_birth, lifecycle, sources }) => {
                (table_birth, lifecycle, sources)
            }
            None => Default::default(),
        };
        let table = settings.table.load().await?;
        let birth = match &table {
            Some(table) => Some(destination.note_birth(table).await?),
            None => None,
        };
        if known_birth.is_some() && known_birth != birth {
            return Err(TableError::Replaced(settings.table.location().to_owned()).into());
        }
        let mut committer = Committer::recover(&settings.table, table.as_ref(), recovery).await?;
        let context = recovery.context().clone();
        context
            .counter("earlier.rows")
            .set(committer.rows().saturating_sub(context.counter("committed.rows").get()));
        let lifecycle = settings.retention.as_ref().map(|it| Lifecycle::resume(lifecycle, it));
        let lifecycle = lifecycle.transpose()?;
        if let Some(input) = &settings.input {
            destination.plan(input).await?;
        }
        let mut key_writer = None;
        if !settings.primary_key.is_empty() {
            key_writer = Some(KeyWriter::claim(&settings.table, recovery.commit_user()).await?);
        }
        committer.repair().await?;
        // Clear the overlay: a writer of the last attempt may have added entries after the last
        // reset.
        settings.overlay.iter().for_each(|layers| drop(layers.send_replace(Default::default())));
        destination.committed.send_replace(recovery.epoch());
        destination.file_tag.send_replace(blobflow_table::files::attempt_tag(recovery));
        let this = Self {
            destination,
            context,
            committer,
            lifecycle,
            sources,
            key_writer,
            held_blobs: None,
            upkeep: None,
        };
        this.publish_routes();
        Ok(this)
    }

    /// Refuses to fill a BLOB column from a different source column than the job's committed rows
    /// used. It runs after the recovery commit, and a job that has stored nothing may still change
    /// it.
    pub(super) fn check_sources(&mut self) -> Result<(), SinkError> {
        for column in &self.destination.settings.columns {
            let (target, source) = (column.target.to_lowercase(), column.source.to_lowercase());
            if let Some(earlier) = self.sources.insert(target, source.clone())
                && earlier != source
                && self.committer.has_committed()
            {
                let target = &column.target;
                return Err(SinkError::refused(format!(
                    "this job has filled `{target}` from `{earlier}`, and `{source}` would mix two \
                     sources in one column; go on with `BlobSink::fetch` {earlier}:{target}, or use a new table. \
                     To fill only the NULLs from `{source}`, run a retry with that column"
                )));
            }
        }
        Ok(())
    }

    /// The rows are committed already, so a failure here costs only the count.
    async fn count_replacements(&mut self) {
        let (settings, context) = (&self.destination.settings, &self.context);
        let snapshot = context.counter("snapshot").get().cast_signed();
        let total = context.counter("committed.replaced_by_null");
        match HeldBlobs::count_replaced(&mut self.held_blobs, snapshot, settings, context).await {
            Ok(replaced) => {
                if replaced > 0 && total.get() == 0 {
                    tracing::warn!(
                        "failed fetches have replaced BLOBs of the table with NULL; to keep such \
                         BLOBs, name the key in `Files::skip_existing`"
                    );
                }
                total.add(replaced);
            }
            Err(error) => tracing::warn!(%error, "cannot count the BLOBs replaced with NULL"),
        }
    }

    fn publish_routes(&self) {
        let routes = self.lifecycle.as_ref().map(|lifecycle| lifecycle.routes().clone());
        self.destination.routes.send_replace(Arc::new(routes.unwrap_or_default()));
    }

    pub(super) fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        if let (Some(lifecycle), Some(retention)) =
            (&mut self.lifecycle, &self.destination.settings.retention)
        {
            lifecycle.freeze(retention.horizon());
            self.publish_routes();
            self.context.fail_point("lifecycle.frozen")?;
        }
        let table_birth = self.destination.birth.get().copied();
        let (lifecycle, sources) = (self.lifecycle.clone(), self.sources.clone());
        Ok(snapshot.put(&Stored::V2 { table_birth, lifecycle, sources })?)
    }

    pub(super) async fn commit(
        &mut self,
        epoch: u64,
        sealed: Vec<SealedFiles>,
    ) -> Result<(), TaskError> {
        let address = &self.destination.settings.table;
        let mut messages = Vec::new();
        for files in &sealed {
            messages.extend(files.messages().map_err(address.fault("recover a commit to"))?);
        }
        self.committer.repair().await?;
        if !messages.is_empty() {
            if let Some(key_writer) = &self.key_writer {
                key_writer.confirm().await?;
            }
            let table = match self.destination.plan.get() {
                Some(plan) => plan.table.clone(),
                None => address.open().await?,
            };
            self.context.fail_point("table.before_commit")?;
            self.committer
                .commit(&table, epoch, messages, sealed.iter().map(SealedFiles::rows).sum())
                .await?;
            self.context.fail_point("table.after_commit")?;
            self.committer.repair().await?;
            sealed.iter().for_each(|files| files.count(&self.context));
        }
        self.destination.committed.send_replace(epoch);
        if self.destination.settings.upkeep {
            // Not in `recover`: a pending commit must be settled before any of its files can go.
            let start = || tidy_in_background(address.clone(), &self.context);
            let added = u64::from(!sealed.is_empty());
            self.upkeep.get_or_insert_with(start).send_modify(|commits| *commits += added);
        }
        if self.key_writer.is_some() && sealed.iter().any(SealedFiles::has_nulls) {
            self.count_replacements().await;
        }
        if let Some(lifecycle) = &mut self.lifecycle {
            lifecycle.retire(sealed.iter().flat_map(SealedFiles::acknowledgements));
            self.publish_routes();
            self.context.fail_point("lifecycle.retired")?;
        }
        Ok(())
    }
}
