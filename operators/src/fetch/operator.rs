//! Fetching as a step of its own.

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_runtime::{Load, Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::rows::{Body, ColumnReader, Element, Failure, fetch_row};
use super::{Content, Fetcher, LocalFault, NullPolicy, SPILL_HEADER, Session, Staged};
use crate::batch::SavedRows;
use crate::batch::ledger::{Ledger, RowId};
use crate::blob::{BlobValue, arrays};
use crate::column::ColumnError;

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
/// use blobflow_operators::fetch::{Fetch, Fetcher, NullPolicy};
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
            ledger: Ledger::default(),
            queued: VecDeque::new(),
            fetched: BTreeMap::new(),
            started: 0,
            emitted: 0,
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
            input.fields().iter().map(crate::column::nullable).collect::<Vec<_>>(),
        ));
        let (mut fields, mut readers) = (input.fields().to_vec(), Vec::new());
        for (source, target) in columns {
            let (index, field) = crate::column::find(&input, source)?;
            let bytes =
                Field::new(target, arrays::with_elements(field, DataType::LargeBinary), true);
            let reader = ColumnReader::new(field, &bytes, false);
            readers.push((index, reader.map_err(|problem| ColumnError::new(source, problem))?));
            for new in [bytes, Field::new(format!("{target}_error"), DataType::Utf8, true)] {
                if fields.iter().any(|field| field.name() == new.name()) {
                    return Err(ColumnError::new(new.name(), "it exists; fetch into another name"));
                }
                fields.push(new.into());
            }
        }
        Ok(Self { input, output: Arc::new(Schema::new(fields)), readers })
    }
}

type Fetched = (RowId, Vec<BlobValue<Body>>);

struct FetchOperator {
    settings: Fetch,
    task: Option<(TaskContext, Session)>,
    shape: Option<Shape>,
    ledger: Ledger,
    queued: VecDeque<(RowId, Vec<BlobValue<Element>>)>,
    fetched: BTreeMap<RowId, Vec<BlobValue<Body>>>,
    /// Rows that are being fetched or wait to be emitted.
    started: usize,
    emitted: u64,
    report: mpsc::UnboundedSender<Fetched>,
    reports: mpsc::UnboundedReceiver<Fetched>,
}

impl FetchOperator {
    fn look_ahead(&self) -> usize {
        2 * self.settings.fetcher.concurrency()
    }

    fn start_fetches(&mut self) {
        while let Some((context, session)) = &self.task
            && self.started < self.look_ahead()
            && let Some((id, values)) = self.queued.pop_front()
        {
            let (session, report) = (session.clone(), self.report.clone());
            self.started += 1;
            context.spawn(async move {
                let _ = report.send((id, fetch_row(&session, values).await?));
                Ok(())
            });
        }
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
        let session = self.settings.fetcher.session(context, self.settings.policy);
        self.task = Some((context.clone(), session));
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
            let batch = crate::column::as_schema(&shape.input, batch)?;
            let mut rows: Vec<_> = (0..batch.num_rows()).map(|_| Vec::new()).collect();
            for (index, reader) in &shape.readers {
                let name = shape.input.field(*index).name();
                let values = reader.read(batch.column(*index)).map_err(ColumnError::at(name))?;
                rows.iter_mut().zip(values).for_each(|(row, value)| row.push(value));
            }
            self.queued.extend(self.ledger.add(batch).zip(rows));
        }
        self.start_fetches();
        Ok(Vec::new())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V1(self.ledger.save()?))?)
    }

    fn load(&self) -> Load {
        Load::of(self.started + self.queued.len(), self.look_ahead())
    }

    async fn ready(&mut self) {
        if !self.can_emit() {
            self.fetched.extend(self.reports.recv().await);
        }
    }

    async fn advance(&mut self) -> Result<Vec<RecordBatch>, TaskError> {
        self.fetched.extend(std::iter::from_fn(|| self.reports.try_recv().ok()));
        let (mut ids, mut rows, mut size) = (Vec::new(), Vec::new(), 0);
        while size < BATCH_BYTES
            && self.can_emit()
            && let Some((id, values)) = self.fetched.pop_first()
        {
            size += values.iter().flat_map(BlobValue::elements).map(Body::len).sum::<u64>();
            ids.push(id);
            rows.push(values);
            self.emitted += 1;
        }
        let (Some((context, _)), Some(shape), false) = (&self.task, &self.shape, ids.is_empty())
        else {
            return Ok(Vec::new());
        };
        let mut columns = self.ledger.gather(&ids)?.columns().to_vec();
        let (output, task) = (shape.output.clone(), context.clone());
        let batch = context.blocking(move || {
            for nth in 0..(output.fields().len() - columns.len()) / 2 {
                let values =
                    rows.iter_mut().map(|row| std::mem::replace(&mut row[nth], BlobValue::Null));
                columns.extend(to_columns(values, output.field(columns.len()).data_type(), &task)?);
            }
            Ok::<_, TaskError>(RecordBatch::try_new(output, columns)?)
        });
        let batch = batch.await??;
        self.started -= ids.len();
        self.ledger.remove(ids);
        self.start_fetches();
        Ok(vec![batch])
    }
}

/// The bytes and the errors.
fn to_columns(
    values: impl Iterator<Item = BlobValue<Body>>,
    data_type: &DataType,
    context: &TaskContext,
) -> Result<[ArrayRef; 2], TaskError> {
    let (mut loaded, mut errors) = (Vec::new(), Vec::new());
    for value in values {
        let (mut failures, mut fault) = (Vec::new(), None);
        loaded.push(value.filter_map(|_, body| match body {
            Body::Inline(bytes) => Some(bytes),
            Body::Staged(staged) => load(staged, context).map_err(|error| fault = Some(error)).ok(),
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

fn load(staged: Staged, context: &TaskContext) -> Result<Bytes, LocalFault> {
    let bytes = match staged.content() {
        Content::Memory([chunk]) => chunk.clone(),
        Content::Memory(chunks) => chunks.concat().into(),
        Content::Spilled { path, .. } => {
            let mut bytes = vec![0; staged.len() as usize];
            let mut read = || {
                context.fail_point("stage.read")?;
                let mut file = std::fs::File::open(path)?;
                file.seek(SeekFrom::Start(SPILL_HEADER))?;
                file.read_exact(&mut bytes)
            };
            read().map_err(|cause| {
                LocalFault::new("read a spill file", cause, "Check the spill disk")
            })?;
            bytes.into()
        }
    };
    staged.release().map(|()| bytes)
}
