//! The part of the sink that runs in the coordinator: recovery, commits and retiring partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use blobflow_runtime::{Recovery, Snapshot, TaskContext, TaskError};
use blobflow_table::{Committer, TableError};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::destination::Destination;
use super::destination::earlier_rows::EarlierRows;
use super::destination::lifecycle::Lifecycle;
use super::files::sealed::{Committable, SealedFiles};
use super::plan::definition;
use super::routine::tidy_in_background;
use super::takedowns::TakedownWatch;

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { table_birth: Option<i64>, lifecycle: Option<Lifecycle> },
    V2 { table_birth: Option<i64>, lifecycle: Option<Lifecycle>, sources: BTreeMap<String, String> },
}

/// The committer of one attempt.
pub(super) struct Coordination {
    destination: Arc<Destination>,
    context: TaskContext,
    committer: Committer,
    lifecycle: Option<Lifecycle>,
    takedowns: TakedownWatch,
    /// Held so that the writers' index of the table ends with the attempt.
    _earlier_rows: Arc<EarlierRows>,
    /// Whether the table has been seen to fit the plan still, just before a commit.
    is_confirmed: bool,
    /// Counts commits for the background upkeep, once that has started.
    upkeep: Option<watch::Sender<u64>>,
}

impl Coordination {
    pub(super) async fn recover(
        destination: Arc<Destination>,
        recovery: &Recovery,
    ) -> Result<Self, TaskError> {
        let settings = &destination.settings;
        let (known_birth, lifecycle) = match recovery.saved().all()?.pop() {
            Some(
                Stored::V1 { table_birth, lifecycle } | Stored::V2 { table_birth, lifecycle, .. },
            ) => (table_birth, lifecycle),
            None => Default::default(),
        };
        let table = destination.table.load().await?;
        let birth = match &table {
            Some(table) => Some(destination.note_birth(table).await?),
            None => None,
        };
        if known_birth.is_some() && known_birth != birth {
            return Err(TableError::Replaced(destination.table.location().to_owned()).into());
        }
        let mut committer =
            Committer::recover(&destination.table, table.as_ref(), recovery).await?;
        let context = recovery.context().clone();
        count_earlier_rows(&committer, &context);
        let lifecycle = settings.retention.as_ref().map(|it| Lifecycle::resume(lifecycle, it));
        let lifecycle = lifecycle.transpose()?;
        if let Some(input) = &settings.input {
            destination.plan(input).await?;
        } else if let Some(table) = table {
            // Upkeep may come before the first row, and must find the job's retention.
            let missing =
                |schema: &_| Ok::<_, TaskError>(definition::given_options(settings, schema)?);
            destination.table.alter(table, missing).await?;
        }
        if !settings.primary_key.is_empty() {
            committer.claim_keys().await?;
        }
        committer.repair().await?;
        // Clear the overlay: a writer of the last attempt may have added entries after the last
        // reset.
        settings.overlay.iter().for_each(|layers| drop(layers.send_replace(Default::default())));
        destination.committed.send_replace(recovery.epoch());
        destination.file_tag.send_replace(blobflow_table::files::attempt_tag(recovery));
        let earlier_rows = Arc::new(EarlierRows::new(&destination.table, &context));
        destination.earlier_rows.send_replace(Arc::downgrade(&earlier_rows));
        let this = Self {
            destination,
            context,
            committer,
            lifecycle,
            takedowns: TakedownWatch::new(recovery),
            _earlier_rows: earlier_rows,
            is_confirmed: false,
            upkeep: None,
        };
        this.publish_routes();
        Ok(this)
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
        Ok(snapshot.put(&Stored::V1 { table_birth, lifecycle: self.lifecycle.clone() })?)
    }

    pub(super) async fn commit(
        &mut self,
        epoch: u64,
        sealed: Vec<SealedFiles>,
    ) -> Result<(), TaskError> {
        let address = &self.destination.table;
        let (mut all, added) = (Committable::default(), u64::from(!sealed.is_empty()));
        for files in sealed {
            all.merge(Committable::unseal(files).map_err(address.fault("recover a commit to"))?);
        }
        self.committer.repair().await?;
        let messages = std::mem::take(&mut all.messages);
        let has_rows = !messages.is_empty();
        if has_rows {
            let table = match self.destination.plan.get() {
                Some(plan) => {
                    if !std::mem::replace(&mut self.is_confirmed, true) {
                        definition::confirm(address, plan).await?;
                    }
                    plan.table.clone()
                }
                None => address.open().await?,
            };
            self.context.fail_point("table.before_commit")?;
            self.committer.commit(&table, epoch, messages, all.totals.rows).await?;
            self.context.fail_point("table.after_commit")?;
            self.committer.repair().await?;
            all.count(&self.context);
            count_earlier_rows(&self.committer, &self.context);
        }
        self.destination.committed.send_replace(epoch);
        if self.destination.settings.upkeep {
            // Not in `recover`: a pending commit must be settled before any of its files can go.
            let start = || tidy_in_background(address.clone(), &self.context);
            self.upkeep.get_or_insert_with(start).send_modify(|commits| *commits += added);
        }
        let guards = self.destination.plan.get().map(|plan| &*plan.fetched.guards);
        let snapshot = has_rows.then(|| self.committer.last_snapshot());
        self.takedowns.follow(address, guards, epoch, snapshot).await?;
        if let Some(lifecycle) = &mut self.lifecycle {
            lifecycle.retire(all.acknowledgements.iter());
            self.publish_routes();
            self.context.fail_point("lifecycle.retired")?;
        }
        Ok(())
    }
}

/// Keeps `earlier.rows` and `committed.rows` adding up to the job's rows, also when a run repeats a
/// commit that had happened.
fn count_earlier_rows(committer: &Committer, context: &TaskContext) {
    let committed = context.counter("committed.rows").get();
    context.counter("earlier.rows").set(committer.rows().saturating_sub(committed));
}
