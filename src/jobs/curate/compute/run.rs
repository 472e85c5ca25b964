//! Keeps a scan, a function and the commits all busy at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::takedown::Digest;
use blobflow_columns::batch::row_weight;
use blobflow_columns::column;
use blobflow_fetch::Failure;
use blobflow_table::{Editor, ErasedRows, ReadError, Table, TableScan};
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::calls::{Answer, Call, Calls, Worker};
use super::failures::{Failures, reason_of};
use super::outputs::Outputs;
use super::store::{Outcome, Store};
use super::{Compute, Computed, OnProgress};
use crate::jobs::error::Error;
use crate::jobs::scan::choice::RowTest;
use crate::jobs::scan::chosen::Cursor;
use crate::jobs::scan::stamps::Inputs;
use crate::jobs::scan::view::Run;
use crate::jobs::scan::{ScanBatch, ScanReader};

/// It moves on to the latest snapshot this often, so as not to keep old ones from expiring.
const REOPEN_EVERY: Duration = Duration::from_secs(1800);

type Saving = AbortOnDropHandle<(Store, Result<(), Error>)>;

/// Why a pass over a snapshot ended.
enum End {
    LastRow,
    /// It is to go on in the latest snapshot.
    OldSnapshot,
    /// The function gives other columns than were expected, so other rows are due.
    OtherOutputs,
    Stopped,
}

pub(super) struct Computation<'a> {
    settings: &'a Compute,
    table: Table,
    worker: Worker,
    progress: OnProgress<'a>,
    /// `None` until the function's first answer, unless the table records it.
    outputs: Option<Arc<Outputs>>,
    /// Whether the outputs are the function's own, and not just those of its namesake.
    is_confirmed: bool,
    inputs: Inputs,
    cursor: Cursor,
    calls: Calls,
    failures: Failures,
    /// What has been computed since the last checkpoint, and its size.
    outcomes: Vec<Outcome>,
    outcome_bytes: u64,
    /// One of these has the store, once the outputs are known.
    store: Option<Store>,
    saving: Option<Saving>,
    counts: Computed,
}

impl<'a> Computation<'a> {
    pub fn run(
        settings: &'a Compute,
        worker: Worker,
        progress: OnProgress<'a>,
    ) -> BoxFuture<'a, Result<Computed, Error>> {
        let run = async move {
            let table = settings.table()?.clone();
            let scan = TableScan::open(&table).await?;
            scan.check_editable(Some(&[]))?;
            Editor::new(&table).prepare_for_many().await?;
            let outputs =
                settings.facts.clone().or_else(|| Outputs::recorded(&scan, &settings.function));
            // Rows that have failed before are expected to fail again.
            let max_ratio =
                if settings.function.retries_failed { 1.0 } else { settings.max_failure_ratio };
            let mut this = Self {
                settings,
                table,
                worker,
                progress,
                outputs: outputs.map(Arc::new),
                is_confirmed: settings.facts.is_some(),
                inputs: Inputs {
                    blobs: Vec::new(),
                    plain: upserted_inputs(settings, &scan).await?,
                },
                cursor: Cursor::default(),
                calls: Calls::default(),
                failures: Failures::new(max_ratio),
                outcomes: Vec::new(),
                outcome_bytes: 0,
                store: None,
                saving: None,
                counts: Computed::default(),
            };
            let ended = this.compute_all().await;
            // What was computed before a failure is good.
            let saved = this.commit_all().await;
            this.counts.is_finished = ended?;
            saved?;
            Editor::new(&this.table).make_indexable(&this.counts.columns).await?;
            Ok(this.counts)
        };
        run.boxed()
    }

    /// Returns false if it was stopped.
    async fn compute_all(&mut self) -> Result<bool, Error> {
        loop {
            let (mut scan, table) = match self.open().await {
                Err(Error::Read(ReadError::Expired { .. })) => continue,
                open => open?,
            };
            let ended = self.pass(&mut scan, &table).await;
            scan.close().await;
            match ended? {
                End::OldSnapshot => {}
                End::OtherOutputs => {
                    self.commit_all().await?;
                    self.cursor = Cursor::default();
                }
                End::Stopped => return Ok(false),
                End::LastRow => break,
            }
        }
        self.outcomes.extend(self.failures.finish(self.outputs.is_some())?);
        if let (None, Some(Outcome { values: Err(reason), .. })) =
            (&self.outputs, self.outcomes.first())
        {
            let rows = self.outcomes.len() as u64;
            return Err(Error::MostlyFailing { failed: rows, rows, reason: reason.clone() });
        }
        Ok(true)
    }

    /// Starts to read the rows that are due, and gives the table as it was just before.
    async fn open(&mut self) -> Result<(ScanReader, TableScan), Error> {
        let (table, mut settings) =
            (TableScan::open(&self.table).await?, self.settings.scan.clone());
        let (outputs, share) = (self.outputs.clone(), settings.choice.shard.take());
        let (reads, has_key) =
            (outputs.iter().flat_map(|it| it.tested()).collect(), table.has_primary_key());
        let test = move |Run { rows, names }: &Run| {
            let mut are_due =
                outputs.as_ref().map_or(vec![true; rows.num_rows()], |it| it.are_due(rows));
            for (is_due, name) in are_due.iter_mut().zip(names.iter().flatten()) {
                *is_due &=
                    share.is_none_or(|(index, count)| share_of(*name, has_key, count) == index);
            }
            are_due
        };
        settings.choice.to_compute =
            Some(RowTest { reads, stamped: self.inputs.plain.clone(), test: Arc::new(test) });
        if let (None, Some(outputs)) = (&settings.columns, &self.outputs) {
            let is_own = |name: &String| {
                outputs.columns.contains(name) || outputs.marks().any(|it| it == name)
            };
            let all = table.schema().fields().iter().map(|field| field.name().clone());
            let mut all: Vec<_> =
                all.filter(|name| !is_own(name) || outputs.has_foreign_values()).collect();
            all.extend(settings.transform_columns(&table));
            settings.columns = Some(all);
        }
        let mut scan = ScanReader::resume(&settings, None, self.cursor.clone()).await?;
        self.inputs.blobs = scan.read_blobs();
        if self.store.is_none() && self.saving.is_none() && self.open_store().await? {
            // The values that were pending have just gone into their rows.
            scan.close().await;
            scan = ScanReader::resume(&settings, None, self.cursor.clone()).await?;
        }
        Ok((scan, table))
    }

    /// Returns whether it has stored values of an earlier run.
    async fn open_store(&mut self) -> Result<bool, Error> {
        let Some(outputs) = self.outputs.clone() else { return Ok(false) };
        let store =
            Store::open(&self.table, outputs, self.inputs.clone(), self.settings.scan.memory / 2)
                .await?;
        let has_stored = store.counts.rows > 0;
        self.take_back(store);
        Ok(has_stored)
    }

    async fn pass(&mut self, scan: &mut ScanReader, table: &TableScan) -> Result<End, Error> {
        let (opened, memory, mut end) = (Instant::now(), self.settings.scan.memory, None);
        let mut due = Box::pin(sleep(self.settings.checkpoint_interval));
        loop {
            if end.is_some() {
                self.calls.close_last();
            }
            // The first answer may show that other rows are due.
            let has_room = self.calls.send(&self.worker, !self.is_confirmed, memory / 8);
            if self.calls.rows() == 0
                && let Some(end) = end
            {
                return Ok(end);
            }
            if self.outcome_bytes > memory / 8 {
                self.start_checkpoint();
            }
            let reads = end.is_none() && has_room && self.outcome_bytes <= memory / 8;
            let may_save = self.saving.is_none();
            tokio::select! {
                biased;
                () = self.settings.stop.cancelled() => return Ok(End::Stopped),
                Some(saved) = OptionFuture::from(self.saving.as_mut()) => self.finish_checkpoint(saved?)?,
                () = &mut due, if may_save => {
                    self.start_checkpoint();
                    due = Box::pin(sleep(self.settings.checkpoint_interval));
                }
                answer = self.worker.answers.recv() => {
                    let (Some(answer), Some(call)) = (answer, self.calls.answered()) else { return Ok(End::Stopped) };
                    if self.take_answer(&call, answer, table).await? {
                        self.calls = Calls::default();
                        return Ok(End::OtherOutputs);
                    }
                }
                step = scan.next_step(), if reads => match step {
                    Ok(Some(step)) => {
                        self.take_step(step)?;
                        end = (opened.elapsed() > REOPEN_EVERY).then_some(End::OldSnapshot);
                    }
                    Ok(None) => end = Some(End::LastRow),
                    Err(Error::Read(ReadError::Expired { .. })) => end = Some(End::OldSnapshot),
                    Err(error) => return Err(error),
                },
            }
            self.show(scan.total_rows());
        }
    }

    fn take_step(&mut self, step: ScanBatch) -> Result<(), Error> {
        let ScanBatch { made, stamps, cursor, .. } = step;
        self.cursor = cursor;
        let Some(mut stamps) = stamps else { return Ok(()) };
        if !made.dropped.is_empty() {
            let mut stays = vec![true; stamps.num_rows()];
            for (row, failures) in &made.dropped {
                stays[*row] = false;
                let reason = Failure::describe(failures).unwrap_or_default();
                let outcome = Outcome { stamps: stamps.slice(*row, 1), values: Err(reason) };
                // Once images have been decoded, one that is not is at fault itself.
                let is_plain =
                    self.outputs.is_some() || failures.iter().all(|it| it.reason.is_filter());
                self.counts.written_rows += 1;
                let outcome = if is_plain { Some(outcome) } else { self.failures.hold(outcome)? };
                self.outcomes.extend(outcome);
            }
            stamps = filter_record_batch(&stamps, &BooleanArray::from(stays))?;
        }
        self.calls.push(&made, &stamps, self.settings.batch_size);
        // Facts need no full batches, and their BLOBs may be large.
        if self.settings.facts.is_some() {
            self.calls.close_last();
        }
        Ok(())
    }

    /// Returns whether the scan must start again. `table` is as that scan has seen it.
    async fn take_answer(
        &mut self,
        call: &Call,
        answer: Answer,
        table: &TableScan,
    ) -> Result<bool, Error> {
        let values = match answer {
            Answer::Values(values) => values,
            Answer::Fatal(cause) => return Err(Error::Function(cause)),
            Answer::Failed(_) if call.rows > 1 => {
                self.calls.split(call);
                return Ok(false);
            }
            Answer::Failed(message) => {
                self.counts.written_rows += 1;
                let failure = Outcome { stamps: call.stamps()?, values: Err(reason_of(&message)) };
                self.outcomes.extend(self.failures.hold(failure)?);
                return Ok(false);
            }
        };
        if values.num_rows() != call.rows {
            let problem = format!(
                "it gave {} values for {} rows; give one for each",
                values.num_rows(),
                call.rows
            );
            return Err(Error::Function(problem.into()));
        }
        let starts_again = self.confirm(&values, table).await?;
        self.counts.written_rows += call.rows as u64;
        self.outcome_bytes += (row_weight(&values) + 64) * call.rows as u64;
        self.outcomes.push(Outcome { stamps: call.stamps()?, values: Ok(values) });
        self.outcomes.extend(self.failures.after_success(call.rows));
        Ok(starts_again)
    }

    /// Checks the function's columns, or learns them. Returns whether other rows are due than it took.
    async fn confirm(&mut self, values: &RecordBatch, table: &TableScan) -> Result<bool, Error> {
        let names: Vec<_> =
            values.schema_ref().fields().iter().map(|it| it.name().clone()).collect();
        let was_confirmed = std::mem::replace(&mut self.is_confirmed, true);
        match &self.outputs {
            Some(outputs) if outputs.has_columns(&names) => return Ok(false),
            Some(outputs) if was_confirmed => {
                let problem =
                    format!("it gave the columns {:?}, and now {names:?}", outputs.columns);
                return Err(Error::Function(problem.into()));
            }
            _ => {}
        }
        let had_none = self.outputs.is_none();
        if !had_none {
            // Those failures were of the rows that the other columns lack.
            (self.outcomes, self.failures) = (Vec::new(), self.failures.emptied());
            self.commit_all().await?;
            self.store = None;
        }
        let learnt =
            Outputs::learn(&TableScan::open(&self.table).await?, &self.settings.function, &names)
                .await?;
        let is_new = !learnt
            .columns
            .iter()
            .chain(learnt.marks())
            .any(|it| column::position(table.schema(), it).is_some());
        self.outputs = Some(learnt.into());
        Ok(self.open_store().await? || !(had_none && is_new))
    }

    fn start_checkpoint(&mut self) {
        let Some(mut store) = self.store.take() else { return };
        let outcomes = std::mem::take(&mut self.outcomes);
        self.outcome_bytes = 0;
        self.saving = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let saved = store.checkpoint(outcomes, false).await;
            (store, saved)
        })));
    }

    fn finish_checkpoint(
        &mut self,
        (store, saved): (Store, Result<(), Error>),
    ) -> Result<(), Error> {
        self.saving = None;
        saved.map(|()| self.take_back(store))
    }

    fn take_back(&mut self, store: Store) {
        let Computed { written_rows, expected_rows, .. } = self.counts;
        self.counts = Computed { written_rows, expected_rows, ..store.counts.clone() };
        self.store = Some(store);
    }

    async fn commit_all(&mut self) -> Result<(), Error> {
        if let Some(saving) = self.saving.take() {
            self.finish_checkpoint(saving.await?)?;
        }
        let Some(mut store) = self.store.take() else { return Ok(()) };
        self.outcome_bytes = 0;
        store.checkpoint(std::mem::take(&mut self.outcomes), true).await?;
        self.take_back(store);
        Ok(())
    }

    fn show(&mut self, total_rows: u64) {
        let choice = &self.settings.scan.choice;
        let unread =
            total_rows.saturating_sub(self.cursor.passed) / choice.shard.map_or(1, |it| it.1);
        let expected = self.counts.written_rows + self.calls.rows() as u64 + unread;
        self.counts.expected_rows =
            expected.min(choice.limit.unwrap_or(u64::MAX)).max(self.counts.written_rows);
        (self.progress)(&self.counts);
    }
}

/// Which of `count` shares a row is in. It must not depend on the snapshot, since each share has its own.
///
/// Shares that commit to the same file overtake each other, so an append table is dealt in runs of
/// rows. They grow with the row ids, which spreads a small table too.
fn share_of(Digest(name): Digest, has_key: bool, count: u64) -> u64 {
    let run_bits = match has_key {
        true => 0,
        false => {
            (name.max(1).ilog2().saturating_sub(count.next_power_of_two().ilog2() + 2)).min(16)
        }
    };
    ((name >> run_bits) % u128::from(count)) as u64
}

/// The list's columns that the function gets. An upsert may change them and keep the bytes, and its row
/// must not get the value of the row before.
async fn upserted_inputs(settings: &Compute, table: &TableScan) -> Result<Vec<String>, Error> {
    if !table.has_primary_key() {
        return Ok(Vec::new());
    }
    let (ErasedRows { errors, cleared, .. }, blobs) =
        (ErasedRows::of(table).await?, table.blob_columns());
    let is_given = |name: &String| {
        let selected = settings.scan.columns.as_ref();
        selected.is_none_or(|all| all.iter().any(|it| column::is_same(it.trim(), name)))
    };
    let plain = table.schema().fields().iter().enumerate().filter(|it| !blobs.contains(&it.0));
    let names = plain.map(|it| it.1.name().clone());
    Ok(names.filter(|it| is_given(it) && !errors.contains(it) && !cleared.contains(it)).collect())
}
