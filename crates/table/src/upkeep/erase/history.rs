//! Finds the old snapshots, tags and branches that still hold erased bytes.

use std::collections::{BTreeSet, HashMap};

use futures::future::BoxFuture;
use paimon::spec::Snapshot;

use super::Eraser;
use crate::metadata::holders::{self, History};
use crate::metadata::needed::ManifestReader;
use crate::metadata::snapshots::{self, ExpiryWatch};
use crate::read::scan::ONE_GROUP_A_SPLIT;
use crate::upkeep::consumer;
use crate::{Hold, ReadError, TableScan};

/// Where erased bytes remain.
#[derive(Debug, Default)]
pub struct Remains {
    /// The last snapshot to expire, or 0.
    pub last_snapshot: i64,
    /// The tags, branches and consumers that keep such a snapshot.
    pub held_by: BTreeSet<Hold>,
}

#[derive(Clone, Copy)]
enum Sought {
    Values,
    Bytes,
}

impl Eraser {
    /// Searches the table's history, newest first.
    pub async fn remains(&mut self) -> Result<Remains, ReadError> {
        if self.search.wanted.all().len() == 0 {
            return Ok(Remains::default());
        }
        let scan = TableScan::open(&self.address).await?;
        let mut watch = ExpiryWatch::start(scan.table()).await;
        loop {
            match self.search_history(&scan).await {
                Err(_) if watch.should_retry().await => {}
                found => return found,
            }
        }
    }

    fn search_history<'a>(
        &'a mut self,
        scan: &'a TableScan,
    ) -> BoxFuture<'a, Result<Remains, ReadError>> {
        Box::pin(async move {
            let (table, failed) = (scan.table(), |error| scan.explain("read", error));
            let mut main = holders::main(table).await.map_err(failed)?;
            // Rows that came after the last search are no part of this erasure.
            main.retain(|snapshot| snapshot.id() <= self.searched);
            self.search.trusts_new_packs = false;
            let others = holders::beside_main(table).await.map_err(failed)?;
            // While no value has matched, a pack's unused record is innocent if any snapshot uses it.
            for history in [&main].into_iter().chain(others.iter().map(|it| &it.1)) {
                if scan.has_primary_key() && !self.search.wanted.has_matched() {
                    self.last_with(Sought::Values, scan, history).await?;
                }
            }
            let mut last_snapshot = self.last_with(Sought::Bytes, scan, &main).await?.unwrap_or(0);
            let mut held_by = BTreeSet::new();
            let consumers = consumer::active(table).await.map_err(scan.address().fault("read"))?;
            let behind =
                consumers.into_iter().filter(|it| last_snapshot > 0 && it.1 <= last_snapshot);
            held_by.extend(behind.map(|(id, _)| Hold::Consumer(id)));
            for (hold, history) in others {
                held_by.extend(self.last_with(Sought::Bytes, scan, &history).await?.map(|_| hold));
            }
            // A mistyped value must not cost the table its history.
            if last_snapshot > 0 && !self.search.wanted.has_matched() {
                held_by.insert(Hold::Snapshot(std::mem::take(&mut last_snapshot).to_string()));
            }
            Ok(Remains { last_snapshot, held_by })
        })
    }

    /// A snapshot has all the files of the one before unless it deletes some, so few are searched.
    async fn last_with(
        &mut self,
        sought: Sought,
        scan: &TableScan,
        history: &History,
    ) -> Result<Option<i64>, ReadError> {
        let (reader, mut is_covered) =
            (ManifestReader { table: scan.table(), must_exist: true }, false);
        for snapshot in history.iter().rev() {
            if !is_covered && self.has(sought, scan, snapshot).await? {
                return Ok(Some(snapshot.id()));
            }
            let delta = reader.in_lists(vec![snapshot.delta_manifest_list().to_owned()]).await;
            let delta = delta.map_err(|error| scan.explain("read", error))?;
            is_covered = delta.iter().all(|manifest| manifest.num_deleted_files() == 0);
        }
        Ok(None)
    }

    async fn has(
        &mut self,
        sought: Sought,
        scan: &TableScan,
        snapshot: &Snapshot,
    ) -> Result<bool, ReadError> {
        snapshots::check(scan.table(), snapshot).await.map_err(scan.fault())?;
        let (key, value) = ONE_GROUP_A_SPLIT;
        let table = scan.table().copy_with_options(HashMap::from([(key.into(), value.into())]));
        let table = table.copy_with_pinned_snapshot(snapshot);
        let plan = table.new_read_builder().new_scan().plan().await.map_err(scan.fault())?;
        if let Sought::Values = sought {
            return self.search.survey(scan, plan.splits()).await;
        }
        let found = self.search.among(scan, (snapshot.id(), false), plan.splits(), &|_, _| {});
        Ok(found.await?.has_remains)
    }
}
