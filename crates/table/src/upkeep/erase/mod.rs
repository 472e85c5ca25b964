//! Takes down the BLOBs of chosen rows, by rewriting the files that hold them.
//!
//! It searches the latest snapshot, records what it found, rewrites it, and searches again until
//! nothing is left. That also covers a kill, and a compaction that moved the rows meanwhile.

mod appended;
mod columns;
mod history;
mod inferred;
mod keyed;
mod late;
mod refusals;
mod rows;
mod search;
mod takedowns;
mod traces;
mod wanted;

use std::ops::Range;

use arrow_array::ArrayRef;
use blobflow_blob::takedown::{Takedown, TakedownFiles};
use blobflow_blob::{RECORD_MAGIC, RECORD_TRAILER};
use futures::future::{BoxFuture, try_join_all};
use paimon::DataSplit;
use paimon::spec::{self, CommitKind, SchemaChange, TableSchema};

use self::columns::Columns;
use self::search::{Search, Work};
use self::wanted::Wanted;
use super::OnProgress;
use crate::base::batch_size;
use crate::metadata::snapshots::{self, ExpiryWatch};
use crate::{ReadError, Replacement, Rewriter, Table, TableScan};

pub use self::columns::{DERIVED_OPTION, derived_columns};
pub use self::history::Remains;
pub use self::takedowns::ErasedRows;
pub use self::traces::Copies;

/// How often it searches before it gives up on a table whose matching rows keep changing.
const ROUNDS: usize = 20;
/// How many findings go into one commit.
const COMMIT_SIZE: usize = 256;

/// What an erasure found in the table.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    /// The rows that match. In a primary-key table, each stored version counts.
    pub rows: u64,
    /// Those of them that were not erased yet.
    pub erased: u64,
    /// The size of their BLOBs, old layers and versions included.
    pub bytes: u64,
    /// The rows that cannot be compared with a hash, because they have none and a transform may
    /// have changed their bytes.
    pub unchecked: u64,
    /// The other rows with the same URL or bytes.
    pub copies: Copies,
}

impl Matches {
    fn add(&mut self, other: &Self) {
        (self.rows, self.erased) = (self.rows + other.rows, self.erased + other.erased);
        (self.bytes, self.unchecked) = (self.bytes + other.bytes, self.unchecked + other.unchecked);
    }
}

/// One erasure in one table, or its lifting.
pub struct Eraser {
    address: Table,
    search: Search,
    /// The snapshot of the last search.
    searched: i64,
    dry_run: bool,
}

impl Eraser {
    /// Chooses the rows whose `column` holds one of `values`. A dry run changes nothing.
    pub async fn open(
        address: &Table,
        column: &str,
        values: &[ArrayRef],
        dry_run: bool,
    ) -> Result<Self, ReadError> {
        let search = Search::new(Wanted::new(&TableScan::open(address).await?, column, values)?);
        Ok(Self { address: address.clone(), search, searched: 0, dry_run })
    }

    /// The values that have matched nothing so far, sorted.
    pub fn unmatched(&self) -> Vec<String> {
        self.search.wanted.unmatched()
    }

    /// Erases the rows in the latest snapshot.
    pub async fn run(&mut self, progress: OnProgress<'_>) -> Result<Matches, ReadError> {
        let scan = TableScan::open(&self.address).await?;
        refusals::check_table(&scan)?;
        self.read_record().await?.0.values().for_each(|file| self.search.wanted.learn(file));
        let (mut matches, mut watch) = (None, ExpiryWatch::start(scan.table()).await);
        for _ in 0..ROUNDS {
            match self.round(&mut matches, progress).await {
                Ok(true) => {
                    // Nothing tells which rows those values were computed from.
                    if self.search.wanted.has_matched() && !self.dry_run {
                        self.address.remove_pending(&self.address.pending_names().await?).await?;
                    }
                    return Ok(matches.unwrap_or_default());
                }
                Err(error) if !watch.should_retry().await => return Err(error),
                _ => {}
            }
        }
        Err(ReadError::Overtaken)
    }

    /// Takes the values out of the record, with their URLs and bodies. Returns how many were in it.
    pub async fn lift(&mut self, progress: OnProgress<'_>) -> Result<u64, ReadError> {
        let (record, mut found) =
            (self.read_record().await?, Takedown::new(self.search.wanted.column.clone()));
        // An inferred takedown knows only URLs, so the rows must tell which belong to the values.
        if record.0.values().any(|file| file.is_inferred && !file.values.is_empty()) {
            let scan = TableScan::open(&self.address).await?;
            let latest = scan.latest().await?.id;
            let parts = scan.plan_whole(latest).await?;
            found =
                self.search.among(&scan, (latest, true), &parts, progress).await?.traces.takedown;
        }
        let lift = self.search.wanted.lift(&record, &found);
        if !self.dry_run && !lift.lifts.is_empty() {
            self.address.save_takedown(lift.encode()).await?;
        }
        Ok((self.search.wanted.all().len() - self.unmatched().len()) as u64)
    }

    async fn read_record(&self) -> Result<TakedownFiles, ReadError> {
        let (files, unsaved) = self.address.takedown_files().await?;
        if let Some(inferred) = unsaved.filter(|_| !self.dry_run) {
            self.address.save_takedown(inferred).await?;
        }
        Ok(files)
    }

    /// Returns whether nothing is left to do.
    fn round<'a>(
        &'a mut self,
        matches: &'a mut Option<Matches>,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<bool, ReadError>> {
        Box::pin(async move {
            let scan = TableScan::open(&self.address).await?;
            let latest = snapshots::span(scan.table()).await.map_err(scan.fault())?.1;
            let parts = scan.plan_whole(latest).await?;
            let mut found = self.search.among(&scan, (latest, true), &parts, progress).await?;
            self.searched = latest;
            // The only work is then in packs with unused records, which may be an old snapshot's rows.
            if !found.work.is_empty() && !self.search.wanted.has_matched() {
                let is_clean = self.remains().await?.held_by.is_empty();
                if is_clean && !self.search.wanted.has_matched() {
                    found.work.clear();
                }
            }
            self.search.trusts_new_packs = true;
            if !found.work.is_empty() {
                refusals::check_indexes(&scan, latest).await?;
            }
            let (takedown, copies) = found.traces.finish(&scan, &parts).await?;
            matches.get_or_insert(Matches { copies, ..found.matches });
            self.record(Takedown { snapshot: latest, ..takedown }).await?;
            if found.work.is_empty() || self.dry_run {
                return Ok(true);
            }
            // Without an error column, `retry` would take the NULLs for dead links.
            let missing = Columns::of(&scan).missing;
            let additions = |schema: &TableSchema| {
                let is_absent =
                    |name: &&String| schema.fields().iter().all(|it| it.name() != *name);
                let text = || spec::DataType::VarChar(spec::VarCharType::string_type());
                let add = |name: &String| SchemaChange::add_column(name.clone(), text());
                Ok::<_, ReadError>(missing.iter().filter(is_absent).map(add).collect())
            };
            self.address.alter(scan.table().clone(), additions).await?;
            let mut rewriter = Rewriter::open(&self.address).await?;
            let kind = if self.search.wanted.has_matched() {
                CommitKind::OVERWRITE
            } else {
                CommitKind::COMPACT
            };
            let rewritten = match rewrite(&mut rewriter, &found.work, kind, progress).await {
                Err(_) if rewriter.is_revoked().await => Ok(()),
                rewritten => rewritten,
            };
            rewriter.close().await;
            rewritten.map(|()| false)
        })
    }

    /// A value that matches nothing is recorded too, since its row may be still to come.
    async fn record(&mut self, mut takedown: Takedown) -> Result<(), ReadError> {
        let pairs = takedown.urls.iter().chain(&takedown.bodies).chain(&takedown.rows);
        takedown.values = pairs.map(|it| it.0).chain(self.search.wanted.unrecorded()).collect();
        if !self.dry_run && !takedown.values.is_empty() {
            self.address.save_takedown(takedown.encode()).await?;
        }
        self.search.wanted.learn(&takedown);
        Ok(())
    }
}

async fn rewrite(
    rewriter: &mut Rewriter,
    work: &[Work],
    kind: CommitKind,
    progress: OnProgress<'_>,
) -> Result<(), ReadError> {
    let (columns, mut done) = (&Columns::of(rewriter.scan()), 0);
    for commit in work.chunks(COMMIT_SIZE) {
        let mut replacements = Vec::new();
        for some in batch_size::handfuls(rewriter.scan().schema(), commit, Work::parts) {
            let rewrites: Vec<_> = some.iter().map(|it| it.rewrite(rewriter, columns)).collect();
            replacements.extend(try_join_all(rewrites).await?.into_iter().flatten());
            done += some.len() as u64;
            progress(done, work.len() as u64);
        }
        // The next search finds those that another writer kept out.
        rewriter.commit(replacements, kind.clone()).await?;
    }
    Ok(())
}

impl Work {
    fn parts(&self) -> Vec<&DataSplit> {
        match self {
            Self::Appended(rows) => vec![&rows.part],
            Self::Keyed(files) => files.parts().collect(),
        }
    }

    async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
    ) -> Result<Vec<Replacement>, ReadError> {
        match self {
            Self::Appended(rows) => Ok(vec![rows.rewrite(rewriter, columns).await?]),
            Self::Keyed(files) => files.rewrite(rewriter, columns).await,
        }
    }
}

/// The offset and size of a record without its magic number and trailer.
fn payload_of(record: &Range<u64>) -> (u64, u64) {
    let start = record.start + RECORD_MAGIC.len() as u64;
    (start, record.end.saturating_sub(start + RECORD_TRAILER))
}
