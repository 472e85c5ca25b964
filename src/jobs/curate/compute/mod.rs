//! Runs a function over the rows that lack its values, and stores what it gives.
//!
//! Each module uses only those before it: `outputs`, `calls`, `results`, `store`, `failures`, `run`.

mod calls;
mod failures;
mod outputs;
mod results;
mod run;
mod store;

use std::collections::BTreeMap;
use std::time::Duration;

use arrow_array::RecordBatch;
use blobflow_runtime::{BoxError, CancellationToken};
use blobflow_table::Table;
use serde::Serialize;

pub use self::calls::{Answer, Call, Worker};
use self::outputs::Function;
pub(super) use self::outputs::{Outputs, Recorded};
use self::run::Computation;
use crate::jobs::error::Error;
use crate::jobs::scan::view::Wanted;
use crate::jobs::scan::{Scan, ScanSettings};

type OnProgress<'a> = &'a (dyn Fn(&Computed) + Send + Sync);

/// Computes columns of a table with a function, once for each row that has its BLOBs.
///
/// The rows come from a [`Scan`], which reads and transforms ahead of the function. The function's
/// columns are added to the table, with `NAME_error` and `NAME_version` for the first of them. A later
/// run takes only the rows that lack the version. A value is not stored if its row's bytes have been
/// replaced or erased meanwhile.
///
/// ```no_run
/// use std::sync::Arc;
/// use blobflow::arrow::array::{Int64Array, RecordBatch, cast::AsArray};
/// use blobflow::{curate::Compute, scan::Scan, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let rows = Scan::new(Table::new("lake", "pages")?).select(["blob"]);
/// let count_lines = |batch: &RecordBatch| {
///     let pages = batch.column(0).as_binary::<i64>().iter().flatten();
///     let lines = pages.map(|page| Ok(str::from_utf8(page)?.lines().count() as i64));
///     let lines: Vec<_> = lines.collect::<Result<_, std::str::Utf8Error>>()?;
///     Ok(RecordBatch::try_from_iter([("lines", Arc::new(Int64Array::from(lines)) as _)])?)
/// };
/// let done = Compute::new("count lines", rows).run(count_lines, |_done, _total| {}).await?;
/// println!("{} rows, of which these failed: {:?}", done.rows, done.nulls);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Compute {
    scan: ScanSettings,
    function: Function,
    /// Set if the columns are facts about a BLOB, and no user's.
    facts: Option<Outputs>,
    batch_size: usize,
    checkpoint_interval: Duration,
    max_failure_ratio: f64,
    stop: CancellationToken,
}

/// What a computation has done.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Computed {
    /// The rows whose values, or whose failure, it has committed.
    pub rows: u64,
    /// Those of them that failed, by reason. `function` is an error of the function.
    pub nulls: BTreeMap<String, u64>,
    /// The rows whose values were not stored, because their bytes had changed or they had values.
    pub skipped: u64,
    /// The columns that it fills, once they are known.
    pub columns: Vec<String>,
    /// Its last snapshot, if it made one.
    pub snapshot: Option<i64>,
    /// False if it was stopped before the last row.
    pub is_finished: bool,
    /// The rows that it has computed, committed or not.
    pub written_rows: u64,
    /// An estimate of those at the end.
    pub expected_rows: u64,
}

impl Compute {
    /// Computes over `rows`, which must be of a table's latest snapshot and in its own order. With
    /// [`Scan::shard`], several processes share the work.
    ///
    /// The table records which columns the function of this `name` gave. Under a new name, the function
    /// is called for one batch before it is known which rows lack those.
    pub fn new(name: impl Into<String>, rows: Scan) -> Self {
        Self {
            scan: rows.settings,
            function: Function { name: name.into(), version: None, retries_failed: false },
            facts: None,
            batch_size: 64,
            checkpoint_interval: Duration::from_secs(10),
            max_failure_ratio: 0.95,
            stop: CancellationToken::new(),
        }
    }

    pub(super) fn of_facts(rows: Scan, outputs: Outputs) -> Self {
        Self { facts: Some(outputs), batch_size: usize::MAX, ..Self::new("", rows) }
    }

    /// The most rows in a call of the function (64).
    pub fn batch_size(self, rows: usize) -> Self {
        Self { batch_size: rows.max(1), ..self }
    }

    /// Computes all rows again that have another version. The default is the last that was given, or `1`.
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.function.version = Some(version.into());
        self
    }

    /// Also takes the rows that have failed in earlier runs.
    pub fn retry_failed(mut self, retries: bool) -> Self {
        self.function.retries_failed = retries;
        self
    }

    /// The pause between checkpoints (10 s), which is the most work that a kill loses.
    pub fn checkpoint_every(self, checkpoint_interval: Duration) -> Self {
        Self { checkpoint_interval, ..self }
    }

    /// Fails once 256 rows have failed and are more than this share (0.95) of those since the first of
    /// them. None of those failures is stored. With 1 it never does.
    pub fn max_failure_ratio(self, max_failure_ratio: f64) -> Self {
        Self { max_failure_ratio, ..self }
    }

    /// Commits what is done and returns, once `stop` is cancelled.
    pub fn stop_on(self, stop: CancellationToken) -> Self {
        Self { stop, ..self }
    }

    /// Runs `function` on a thread of its own. It gives the new columns, with a row for each of the batch's.
    /// `progress` gets the rows done and an estimate of their total.
    ///
    /// A batch that gives an error is split to find the row, which gets NULL and the message. A panic,
    /// [`Cancelled`](crate::runtime::Cancelled), and running out of memory or disk fail the job instead.
    pub async fn run(
        &self,
        mut function: impl FnMut(&RecordBatch) -> Result<RecordBatch, BoxError> + Send + 'static,
        progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<Computed, Error> {
        let worker = Worker::on_thread(move |call| match call.with_bytes() {
            Ok(rows) => function(&rows).map_or_else(Answer::of_error, Answer::Values),
            Err(error) => Answer::Fatal(error.into()),
        });
        self.run_on(worker, &|it| progress(it.written_rows, it.expected_rows)).await
    }

    /// For a function that runs elsewhere.
    #[doc(hidden)]
    pub async fn run_on(
        &self,
        worker: Worker,
        progress: OnProgress<'_>,
    ) -> Result<Computed, Error> {
        Computation::run(self, worker, progress).await
    }

    fn table(&self) -> Result<&Table, Error> {
        let ScanSettings { dataset, version, choice, gives_sizes, .. } = &self.scan;
        let problem =
            if !matches!(version, Wanted::Latest) || choice.shuffle.is_some() || *gives_sizes {
                "a computation reads the bytes of the latest snapshot, in the table's own order"
            } else if choice.shard.is_some_and(|(index, count)| index >= count) {
                "a shard counts from 0, and must be below their number"
            } else if !(self.max_failure_ratio > 0.0 && self.max_failure_ratio <= 1.0) {
                "the share of failures must be above 0, and at most 1"
            } else if let Some(table) = dataset.table() {
                return Ok(table);
            } else {
                "only a table can get new columns; ingest the rows into one"
            };
        Err(Error::Invalid(problem.into()))
    }
}
