//! The `Fetch` operator, which adds fetched bytes to rows in the middle of a pipeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::column::ColumnReader;
use super::element::{Body, Failure};
use super::error::NullPolicy;
use super::event::{Event, FetchedRow};
use super::fetcher::Fetcher;
use super::queue::{QueueSettings, Row, RowQueue};
use blobflow_blob::{BlobValue, SideColumn, arrays};
use blobflow_columns::batch::SavedRows;
use blobflow_columns::column::ColumnError;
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
    fetcher: Fetcher,
    columns: Vec<(String, String)>,
    policy: NullPolicy,
    keep_order: bool,
}

impl Fetch {
    /// Fetches through `fetcher`, with no NULL policy.
    pub fn new(fetcher: Fetcher) -> Self {
        Self { fetcher, columns: Vec::new(), policy: NullPolicy::default(), keep_order: false }
    }

    /// Fetches the URLs or descriptors in `source` into the new column `target`.
    pub fn column(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.columns.push((source.into(), target.into()));
        self
    }

    /// Which failures become NULL instead of failing the job.
    pub fn nulls(mut self, policy: NullPolicy) -> Self {
        self.policy = policy;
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
    readers: Vec<(usize, ColumnReader)>,
}

impl Shape {
    fn new(input: SchemaRef, columns: &[(String, String)]) -> Result<Self, ColumnError> {
        // A later batch may allow NULL where the first does not.
        let input = Arc::new(Schema::new(
            input.fields().iter().map(blobflow_columns::column::nullable).collect::<Vec<_>>(),
        ));
        let (mut fields, mut readers) = (input.fields().to_vec(), Vec::new());
        for (source, target) in columns {
            let (index, field) = blobflow_columns::column::find(&input, source)?;
            let bytes =
                Field::new(target, arrays::with_elements(field, DataType::LargeBinary), true);
            let reader = ColumnReader::new(field, &bytes, false);
            readers.push((index, reader.map_err(|problem| ColumnError::new(source, problem))?));
            for new in [bytes, SideColumn::Error.field(target)] {
                if fields.iter().any(|field| field.name() == new.name()) {
                    return Err(ColumnError::new(new.name(), "it exists; fetch into another name"));
                }
                fields.push(new.into());
            }
        }
        Ok(Self { input, output: Arc::new(Schema::new(fields)), readers })
    }
}

struct FetchOperator {
    settings: Fetch,
    task: Option<(TaskContext, RowQueue<RowId>)>,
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
        let (Fetch { fetcher, policy, .. }, report) = (&self.settings, self.report.clone());
        let room = QueueSettings::with_room_for(2 * fetcher.concurrency());
        // Nobody listens once the task has ended.
        let queue = RowQueue::new(fetcher.session(context, *policy), room, move |event| {
            drop(report.send(event))
        })?;
        self.task = Some((context.clone(), queue));
        for Stored::V1(rows) in saved.share()? {
            self.process(rows.decode()?).await?;
        }
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        for batch in batches {
            let shape = match &self.shape {
                Some(shape) => shape,
                None => self.shape.insert(Shape::new(batch.schema(), &self.settings.columns)?),
            };
            let batch = blobflow_columns::column::as_schema(&shape.input, batch)?;
            let mut rows: Vec<_> = (0..batch.num_rows()).map(|_| Vec::new()).collect();
            for (index, reader) in &shape.readers {
                let name = shape.input.field(*index).name();
                let values = reader.read(batch.column(*index)).map_err(ColumnError::at(name))?;
                rows.iter_mut().zip(values).for_each(|(row, value)| row.push(value));
            }
            let rows = self.pending.add(batch).zip(rows).map(|(ticket, values)| Row {
                ticket,
                values,
                key: None,
            });
            if let Some((_, queue)) = &mut self.task {
                queue.push(&(), rows);
            }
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
        let output = shape.output.clone();
        let batch = context.blocking(move || {
            for nth in 0..(output.fields().len() - columns.len()) / 2 {
                let values =
                    rows.iter_mut().map(|row| std::mem::replace(&mut row[nth], BlobValue::Null));
                columns.extend(to_columns(values, output.field(columns.len()).data_type())?);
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

/// Builds one fetched column's array of bytes, and its error column.
fn to_columns(
    values: impl Iterator<Item = BlobValue<Body>>,
    data_type: &DataType,
) -> Result<[ArrayRef; 2], TaskError> {
    let (mut loaded, mut errors) = (Vec::new(), Vec::new());
    for value in values {
        let (mut failures, mut fault) = (Vec::new(), None);
        loaded.push(value.filter_map(|_, body| match body {
            Body::Inline(bytes) => Some(bytes),
            Body::Staged(staged) => {
                let read = staged.read().and_then(|bytes| staged.release().map(|()| bytes));
                read.map_err(|error| fault = Some(error)).ok()
            }
            Body::Streamed(..) => None,
            Body::Null(failure) => {
                failures.push(failure);
                None
            }
        }));
        fault.map_or(Ok(()), Err)?;
        errors.push(Failure::describe(&failures));
    }
    Ok([arrays::build(&loaded, data_type)?, Arc::new(StringArray::from(errors))])
}
