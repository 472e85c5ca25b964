//! The `Fetch` operator, which adds fetched bytes to rows in the middle of a pipeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Schema, SchemaRef};
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::base::NullPolicy;
use crate::fetched::{Facts, FetchSettings, FetchedColumn, FetchedColumns, Record};
use crate::queue::{Body, Event, FetchedRow, Fetcher, Row, RowQueue};
use blobflow_blob::{BlobValue, arrays};
use blobflow_columns::batch::SavedRows;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::pending::{PendingRows, RowId};

/// An output batch ends at the row that takes it past this many bytes.
const BATCH_BYTES: u64 = 8 << 20;

/// Adds the fetched bytes to each row, so that a pipeline can hash or transform them.
///
/// Each column gives a `LargeBinary` column (or a list or map of them) and a `NAME_error` column.
/// Whole objects pass through memory, which the BLOB sink's own fetching avoids. Rows that are
/// unfinished at a checkpoint are saved in it and fetched again after a restore.
///
/// ```
/// # use arrow_array::RecordBatch;
/// # use blobflow_runtime::Stream;
/// use blobflow_fetch::{Fetch, Fetcher, NullPolicy};
///
/// fn with_images(rows: Stream<RecordBatch>, fetcher: Fetcher) -> Stream<RecordBatch> {
///     let fetch = Fetch::new(fetcher).column("url", "image").nulls(NullPolicy::new(true, false));
///     rows.apply("fetch", move || fetch.operator())
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Fetch {
    settings: FetchSettings,
    keep_order: bool,
}

impl Fetch {
    /// Fetches through `fetcher`, with no NULL policy.
    pub fn new(fetcher: Fetcher) -> Self {
        let mut settings = FetchSettings::default();
        settings.fetcher = Some(fetcher);
        Self { settings, keep_order: false }
    }

    /// Fetches the URLs or descriptors in `source` into the new column `target`.
    pub fn column(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.add_column(&source.into(), &target.into(), false);
        self
    }

    /// Which failures become NULL instead of failing the job.
    pub fn nulls(mut self, policy: NullPolicy) -> Self {
        self.settings.null_on_missing = Some(policy.missing);
        self.settings.null_on_fetch_failure = Some(policy.fetch_failure);
        self
    }

    /// Emits rows in input order. By default a row leaves as soon as it is fetched.
    pub fn keep_order(mut self, keep: bool) -> Self {
        self.keep_order = keep;
        self
    }

    /// Makes one task's operator, for [`Stream::apply`](blobflow_runtime::Stream::apply).
    pub fn operator(&self) -> impl Operator<In = RecordBatch, Out = RecordBatch> + use<> {
        let (report, reports) = mpsc::unbounded_channel();
        FetchOperator {
            settings: self.clone(),
            task: None,
            fetched_columns: None,
            shape: None,
            pending: PendingRows::default(),
            fetched: BTreeMap::new(),
            emitted: 0,
            input_ended: false,
            report,
            reports,
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Stored {
    V1(SavedRows),
}

struct Shape {
    input: SchemaRef,
    output: SchemaRef,
    columns: Vec<FetchedColumn>,
}

impl Shape {
    fn new(input: SchemaRef, columns: &mut [FetchedColumn]) -> Result<Self, ColumnError> {
        // A later batch may allow NULL where the first does not.
        let mut fields: Vec<_> = input.fields().iter().map(column::nullable).collect();
        let input = Arc::new(Schema::new(fields.clone()));
        for column in &mut *columns {
            column.fit(&input, None)?;
            for new in [column.field.clone()].into_iter().chain(column.beside()) {
                if fields.iter().any(|field| field.name() == new.name()) {
                    return Err(ColumnError::new(new.name(), "it exists; fetch into another name"));
                }
                fields.push(new.into());
            }
        }
        Ok(Self { input, output: Arc::new(Schema::new(fields)), columns: columns.to_vec() })
    }
}

struct FetchOperator {
    settings: Fetch,
    task: Option<(TaskContext, RowQueue<RowId>)>,
    fetched_columns: Option<FetchedColumns>,
    shape: Option<Shape>,
    pending: PendingRows,
    /// Rows that wait to be emitted.
    fetched: BTreeMap<RowId, FetchedRow<RowId>>,
    emitted: u64,
    input_ended: bool,
    report: mpsc::UnboundedSender<Event<RowId>>,
    reports: mpsc::UnboundedReceiver<Event<RowId>>,
}

impl FetchOperator {
    fn note(&mut self, event: Event<RowId>) {
        if let Event::Fetched(row) = event {
            self.fetched.insert(row.ticket, row);
        }
    }

    fn start_fetches(&mut self) {
        self.task.iter_mut().for_each(|(_, queue)| queue.start_rows(self.input_ended));
    }

    fn can_emit(&self) -> bool {
        let first = self.fetched.keys().next();
        first.is_some_and(|id| !self.settings.keep_order || *id == self.emitted)
    }
}

#[async_trait]
impl Operator for FetchOperator {
    type In = RecordBatch;
    type Out = RecordBatch;

    async fn open(&mut self, context: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        let columns = FetchedColumns::new(&self.settings.settings, &Record::default())?;
        let room = columns.queue_with_room_for(2 * columns.fetcher.concurrency());
        let report = self.report.clone();
        // Nobody listens once the task has ended.
        let queue =
            RowQueue::new(columns.session(context), room, move |event| drop(report.send(event)))?;
        (self.task, self.fetched_columns) = (Some((context.clone(), queue)), Some(columns));
        for Stored::V1(rows) in saved.share()? {
            self.process(rows.decode()?).await?;
        }
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        let (Some((context, queue)), Some(fetched)) = (&mut self.task, &mut self.fetched_columns)
        else {
            return Err(TaskError::Cancelled);
        };
        let shape = match (&self.shape, batches.first()) {
            (Some(shape), _) => shape,
            (None, Some(first)) => {
                self.shape.insert(Shape::new(first.schema(), &mut fetched.columns)?)
            }
            (None, None) => return Ok(Vec::new()),
        };
        fetched.judge_hosts(&batches, context).await?;
        for batch in batches {
            let batch = column::as_schema(&shape.input, batch)?;
            let values = fetched.elements(&batch)?;
            let rows = self.pending.add(batch).zip(values);
            queue.push(&(), rows.map(|(ticket, values)| Row { ticket, values, key: None }));
        }
        self.start_fetches();
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        // Save nothing when idle, so that the next run may leave this node out.
        if self.load() != Load::Idle {
            snapshot.put(&Stored::V1(self.pending.save()?))?;
        }
        Ok(())
    }

    fn load(&self) -> Load {
        self.task.as_ref().map_or(Load::Idle, |(_, queue)| queue.load())
    }

    fn end_of_input(&mut self) {
        self.input_ended = true;
        self.start_fetches();
    }

    async fn ready(&mut self) {
        if !self.can_emit()
            && let Some(event) = self.reports.recv().await
        {
            self.note(event);
        }
    }

    async fn advance(&mut self) -> Result<Vec<RecordBatch>, TaskError> {
        while let Ok(event) = self.reports.try_recv() {
            self.note(event);
        }
        self.start_fetches();
        let (mut ids, mut rows, mut size) = (Vec::new(), Vec::new(), 0);
        while size < BATCH_BYTES
            && self.can_emit()
            && let Some((id, FetchedRow { values, bytes, .. })) = self.fetched.pop_first()
        {
            size += bytes;
            ids.push(id);
            rows.push(values);
            self.emitted += 1;
        }
        let (Some((context, queue)), Some(shape), false) =
            (&mut self.task, &self.shape, ids.is_empty())
        else {
            return Ok(Vec::new());
        };
        let mut columns = self.pending.gather(&ids)?.columns().to_vec();
        let (output, fetched) = (shape.output.clone(), shape.columns.clone());
        let batch = context.blocking(move || {
            for (nth, column) in fetched.iter().enumerate() {
                let take = |row: &mut Vec<_>| std::mem::replace(&mut row[nth], BlobValue::Null);
                let values: Vec<_> = rows.iter_mut().map(take).collect();
                let beside = column.describe(&values.iter().map(Facts::of).collect::<Vec<_>>())?;
                columns.push(to_bytes(values, column.field.data_type())?);
                columns.extend(beside.into_iter().map(|(_, values)| values));
            }
            Ok::<_, TaskError>(RecordBatch::try_new(output, columns)?)
        });
        let batch = batch.await??;
        queue.finish(ids.len());
        self.pending.remove(ids);
        self.start_fetches();
        Ok(vec![batch])
    }
}

/// Reads the bodies into a column.
fn to_bytes(values: Vec<BlobValue<Body>>, data_type: &DataType) -> Result<ArrayRef, TaskError> {
    let mut fault = None;
    let mut read = |_, body| {
        let Body::Staged(staged) = body else { return None };
        let read = staged.read().and_then(|bytes| staged.release().map(|()| bytes));
        read.map_err(|error| fault = Some(error)).ok()
    };
    let loaded: Vec<_> = values.into_iter().map(|value| value.filter_map(&mut read)).collect();
    fault.map_or(Ok(()), Err)?;
    Ok(arrays::build(&loaded, data_type)?)
}
