//! Gives the chosen rows in their order, with each BLOB as its place.
//!
//! They come as the dataset is read, unless their order needs a list of them all. A list counts the
//! rows of the snapshot alone, so that a later takedown moves no other row.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, UInt64Type};
use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::ArrowError;
use arrow_select::filter::filter_record_batch;
use blobflow_blob::Takedowns;
use blobflow_blob::takedown::Digest;
use blobflow_columns::order::{Order, derive_seed};
use blobflow_columns::row_store::RowStore;
use blobflow_runtime::{CancellationToken, lock};
use blobflow_table::Bookmark;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::choice::{Choice, Chooser, HIDDEN};
use super::schedule::{Epoch, share};
use super::view::{Pass, View};
use crate::jobs::error::Error;

/// How often it looks for new takedowns.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// Rows are taken from a list up to this size and this number at a time.
const TAKEN: (u64, u64) = (1 << 20, 4096);

/// Where the rows go on. It is stored in checkpoints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub bookmark: Bookmark,
    /// How many rows it has passed: of the dataset, or of its share of a list.
    pub passed: u64,
    /// How many it has given, for the limit.
    pub given: u64,
}

/// Some chosen rows.
pub(crate) struct Picked {
    pub rows: RecordBatch,
    /// Each row's number in the dataset.
    pub numbers: Vec<u64>,
    /// What takedowns call each row.
    pub names: Option<Vec<Digest>>,
    /// If these rows end one of an epoch's batches, how many rows all ranks have then taken.
    pub batch_end: Option<u64>,
}

pub(crate) struct ChosenRows {
    view: Arc<View>,
    /// The snapshot that it reads, which is a later one than the view's if that has expired.
    pub snapshot: i64,
    /// How many rows a list has, or else about how many the dataset has.
    pub total_rows: u64,
    pub cursor: Cursor,
    supply: Supply,
    /// Chosen rows that have not been given, with their hidden columns.
    waiting: RecordBatch,
    /// The record of takedowns, if it has changed since the view was opened.
    newer_takedowns: Option<Takedowns>,
    looked: Instant,
}

enum Supply {
    /// `run` is what has not been passed of the rows that `waiting` came from.
    Streamed { pass: Pass, chooser: Box<Chooser>, run: RecordBatch, limit: u64 },
    /// `left` are the positions of the share or the batch that are still to be taken.
    Listed { store: Arc<Mutex<RowStore>>, order: Order, left: Range<u64>, batches: Option<Batches> },
}

struct Batches {
    epoch: Epoch,
    /// Where the current step ends, and whether its last rows have been given.
    end: u64,
    is_given: bool,
}

impl ChosenRows {
    /// Its rows have the `kept` columns. A list may take `memory` bytes before it moves to `spill_dir`.
    pub async fn open(
        view: &Arc<View>,
        kept: &[String],
        choice: &Choice,
        (memory, spill_dir): (u64, &Path),
        cursor: Cursor,
    ) -> Result<Self, Error> {
        let chooser = Box::new(Chooser::new(view, kept, choice)?);
        let waiting = RecordBatch::new_empty(chooser.schema.clone());
        let pass = view.pass(&chooser.reads, cursor.bookmark.clone()).await?;
        let (snapshot, mut total_rows) = (pass.snapshot(), pass.total_rows());
        let supply = if !choice.needs_list() {
            Supply::Streamed {
                pass,
                chooser,
                run: waiting.clone(),
                limit: choice.limit.unwrap_or(u64::MAX),
            }
        } else if snapshot != view.version.snapshot() {
            return Err(view.explain(Error::OtherRows).await);
        } else {
            let store =
                list(pass, chooser, memory / (1 + u64::from(choice.distinct.is_some())), spill_dir)
                    .await?;
            total_rows = store.rows().min(choice.limit.unwrap_or(u64::MAX));
            let order = match (choice.shuffle, choice.epoch.as_ref().map_or(0, |it| it.number)) {
                (None, _) => Order::plain(store.rows()),
                (Some(seed), 0) => Order::shuffled(store.rows(), seed, choice.block),
                (Some(seed), epoch) => {
                    Order::shuffled(store.rows(), derive_seed(seed, epoch), choice.block)
                }
            };
            let batches = choice.epoch.clone().map(|epoch| Batches {
                end: epoch.start,
                is_given: true,
                epoch,
            });
            if choice.epoch.as_ref().and_then(|it| it.rows).is_some_and(|rows| rows != total_rows) {
                return Err(Error::OtherRows);
            }
            let (index, count) = choice.shard.unwrap_or((0, 1));
            let Range { start, end } =
                if batches.is_some() { 0..0 } else { share(total_rows, index, count) };
            Supply::Listed {
                store: Mutex::new(store).into(),
                order,
                left: end.min(start + cursor.passed)..end,
                batches,
            }
        };
        let (view, newer_takedowns, looked) = (view.clone(), None, Instant::now());
        Ok(Self { view, snapshot, total_rows, cursor, supply, waiting, newer_takedowns, looked })
    }

    /// The next rows, or `None` at the end. `cut` says how many of those at hand to give. There may
    /// be none, so that the cursor moves also where no row is chosen.
    pub async fn next(
        &mut self,
        cut: impl FnOnce(&RecordBatch) -> usize,
    ) -> Result<Option<Picked>, Error> {
        if self.looked.elapsed() > LOOK_EVERY {
            self.look_for_takedowns().await?;
        }
        if self.waiting.num_rows() == 0 && !self.refill().await? {
            return Ok(None);
        }
        let at_hand = self.waiting.num_rows();
        let mut count = if at_hand > 0 { cut(&self.waiting).clamp(1, at_hand) } else { 0 };
        let mut batch_end = None;
        match &mut self.supply {
            Supply::Streamed { pass, run, limit, .. } => {
                count =
                    count.min(usize::try_from(*limit - self.cursor.given).unwrap_or(usize::MAX));
                let passed = match count == at_hand {
                    true => run.num_rows(),
                    false => {
                        (numbers_of(&self.waiting)[count - 1] + 1 - self.cursor.passed) as usize
                    }
                };
                pass.advance(&run.slice(0, passed))?;
                *run = run.slice(passed, run.num_rows() - passed);
                self.cursor.bookmark = pass.bookmark();
                self.cursor.passed += passed as u64;
                self.cursor.given += count as u64;
                if self.cursor.given >= *limit {
                    self.waiting = self.waiting.slice(0, count);
                }
            }
            Supply::Listed { left, batches, .. } => {
                self.cursor.passed += count as u64;
                if let Some(batches) =
                    batches.as_mut().filter(|_| count == at_hand && left.is_empty())
                {
                    (batches.is_given, batch_end) = (true, Some(batches.end));
                }
            }
        }
        let rows = self.waiting.slice(0, count);
        self.waiting = self.waiting.slice(count, self.waiting.num_rows() - count);
        let mut rows = self.without_withdrawn(&rows)?;
        let (numbers, kept) = (numbers_of(&rows).to_vec(), rows.num_columns() - HIDDEN);
        let names = names_of(&rows).collect();
        (0..HIDDEN).for_each(|_| drop(rows.remove_column(kept)));
        Ok(Some(Picked { rows, numbers, names, batch_end }))
    }

    /// Returns false at the end.
    async fn refill(&mut self) -> Result<bool, Error> {
        match &mut self.supply {
            Supply::Streamed { limit, .. } if self.cursor.given >= *limit => return Ok(false),
            Supply::Streamed { pass, chooser, run, .. } => {
                let Some(next) = pass.next().await? else { return Ok(false) };
                let chosen = chooser.choose(&next, self.cursor.passed)?;
                *run = next.rows;
                self.waiting = self.without_withdrawn(&chosen)?;
            }
            Supply::Listed { store, order, left, batches } => {
                if let Some(batches) = batches.as_mut().filter(|it| it.is_given) {
                    let Some(next) = batches.epoch.batch(batches.end, self.total_rows) else {
                        return Ok(false);
                    };
                    ((*left, batches.end), batches.is_given) = (next, false);
                } else if left.is_empty() {
                    return Ok(false);
                }
                let count = (TAKEN.0 / lock(store).row_weight().max(1)).clamp(1, TAKEN.1) as usize;
                let numbers: Vec<_> =
                    left.take(count).map(|position| order.row_at(position)).collect();
                let (is_spilled, store) = (lock(store).is_spilled(), store.clone());
                let take = move || lock(&store).take(&numbers).map_err(spill_fault);
                self.waiting = if is_spilled { spawn_blocking(take).await? } else { take() }?;
            }
        }
        Ok(true)
    }

    async fn look_for_takedowns(&mut self) -> Result<(), Error> {
        if let Some(table) = self.view.table() {
            let known = self.newer_takedowns.as_ref().unwrap_or(&table.erased.takedowns);
            if let Some(newer) = table.scan.address().newer_takedowns(known).await? {
                self.newer_takedowns = Some(newer);
            }
        }
        self.looked = Instant::now();
        Ok(())
    }

    fn without_withdrawn(&self, rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let flags = rows.column(rows.num_columns() - 1).as_boolean().values();
        let mut stays = !flags;
        if let Some(newer) = &self.newer_takedowns {
            let snapshot = self.view.version.snapshot();
            let is_erased = names_of(rows).zip(newer.erased_rows(rows)?).map(|(name, by_value)| {
                by_value || name.is_some_and(|it| newer.has_row(it, snapshot))
            });
            stays = &stays & &is_erased.map(|it| !it).collect();
        }
        filter_record_batch(rows, &BooleanArray::from(stays))
    }
}

fn numbers_of(rows: &RecordBatch) -> &[u64] {
    rows.column(rows.num_columns() - HIDDEN).as_primitive::<UInt64Type>().values()
}

fn names_of(rows: &RecordBatch) -> impl Iterator<Item = Option<Digest>> {
    let names = rows.column(rows.num_columns() - HIDDEN + 1).as_primitive::<Decimal128Type>();
    names.iter().map(|name| Some(Digest(name?.cast_unsigned())))
}

fn spill_fault(error: ArrowError) -> Error {
    match error {
        ArrowError::IoError(_, cause) => Error::Spill(cause),
        other => other.into(),
    }
}

async fn list(
    mut pass: Pass,
    mut chooser: Box<Chooser>,
    memory: u64,
    folder: &Path,
) -> Result<RowStore, Error> {
    let stop = CancellationToken::new();
    let _stops_when_dropped = stop.clone().drop_guard();
    chooser.remember_in(memory, folder, stop);
    let (mut store, mut first) = (RowStore::new(chooser.schema.clone(), memory, folder.into()), 0);
    while let Some(run) = pass.next().await? {
        pass.advance(&run.rows)?;
        let (count, may_block) =
            (run.rows.num_rows() as u64, store.is_spilled() || chooser.may_block());
        let add = move || {
            store.push(chooser.choose(&run, first)?).map_err(spill_fault)?;
            Ok::<_, Error>((store, chooser))
        };
        (store, chooser) = if may_block { spawn_blocking(add).await? } else { add() }?;
        first += count;
    }
    Ok(store)
}
