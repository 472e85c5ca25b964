//! The `Fetch` operator, which adds fetched bytes to rows in the middle of a pipeline.

mod task;

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Schema, SchemaRef};
use blobflow_blob::{BlobValue, arrays};
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::{Operator, TaskError};

pub use self::task::{FetchPlan, FetchTask};
use crate::backlog::Backlog;
use crate::base::NullPolicy;
use crate::fetched::{Facts, FetchSettings, FetchedColumns, Record};
use crate::queue::{Body, Fetcher, QueueSettings};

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
        let settings = self.settings.clone();
        FetchTask::new(self.keep_order, move |input| {
            Ok(Arc::new(WithBytes::new(&settings, input)?))
        })
    }
}

/// Puts the bodies into further columns of their rows.
struct WithBytes {
    input: SchemaRef,
    output: SchemaRef,
    fetched: FetchedColumns,
}

impl WithBytes {
    fn new(settings: &FetchSettings, input: &Schema) -> Result<Self, TaskError> {
        let mut fetched = FetchedColumns::new(settings, &Record::default())?;
        // A later batch may allow NULL where the first does not.
        let mut fields: Vec<_> = input.fields().iter().map(column::nullable).collect();
        let input = Arc::new(Schema::new(fields.clone()));
        for column in &mut fetched.columns {
            column.fit(&input, None)?;
            for new in [column.field.clone()].into_iter().chain(column.beside()) {
                if fields.iter().any(|field| field.name() == new.name()) {
                    return Err(
                        ColumnError::new(new.name(), "it exists; fetch into another name").into()
                    );
                }
                fields.push(new.into());
            }
        }
        Ok(Self { input, output: Arc::new(Schema::new(fields)), fetched })
    }
}

impl FetchPlan for WithBytes {
    type Out = RecordBatch;
    const IS_JUDGED: bool = false;

    fn columns(&self) -> (&SchemaRef, &FetchedColumns) {
        (&self.input, &self.fetched)
    }

    fn queue(&self, _: usize) -> QueueSettings {
        self.fetched.queue_with_room_for(2 * self.fetched.fetcher.concurrency())
    }

    fn join(
        &self,
        rows: &RecordBatch,
        mut bodies: Vec<Vec<BlobValue<Body>>>,
        _: Option<&Arc<Backlog>>,
    ) -> Result<Vec<RecordBatch>, TaskError> {
        let mut columns = rows.columns().to_vec();
        for (nth, column) in self.fetched.columns.iter().enumerate() {
            let take = |row: &mut Vec<_>| std::mem::replace(&mut row[nth], BlobValue::Null);
            let values: Vec<_> = bodies.iter_mut().map(take).collect();
            let beside = column.describe(&values.iter().map(Facts::of).collect::<Vec<_>>())?;
            columns.push(to_bytes(values, column.field.data_type())?);
            columns.extend(beside.into_iter().map(|(_, values)| values));
        }
        Ok(vec![RecordBatch::try_new(self.output.clone(), columns)?])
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
