//! Changing or checking each body between its fetch and its file.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, DataType, Field};
use blobflow_blob::{BlobValue, arrays, side_column};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::BoxError;
use bytes::Bytes;

use super::body_reader::BodyReader;
use super::working_memory::{Reservation, WorkingMemory};
use crate::base::{Fault, LinkError, LocalFault, Reason};
use crate::staging::Values;

/// Changes or checks each body of a BLOB column, and fills columns beside it.
///
/// It runs on a pool with a thread for each core, after the expected hash has been checked. A
/// checkpoint never waits for it, so after a restore it may see the same element again.
///
/// ```
/// use arrow_schema::{DataType, Field};
/// use blobflow_fetch::{Rejection, Transform, TransformInput, Transformed};
///
/// /// Keeps only text, and counts its words.
/// struct Words;
///
/// impl Transform for Words {
///     fn recipe(&self) -> String {
///         "words".into()
///     }
///
///     fn columns(&self) -> Vec<Field> {
///         vec![Field::new("words", DataType::Int64, true)]
///     }
///
///     fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
///         let text = str::from_utf8(input.bytes()).map_err(Rejection::filtered)?;
///         Ok(Transformed::same().with("words", text.split_whitespace().count()))
///     }
/// }
/// ```
pub trait Transform: Send + Sync + 'static {
    /// Names the transform and every setting that changes its output. The table records it, and
    /// refuses a job or a retry with another recipe for the same column. It must hold no secret.
    fn recipe(&self) -> String;

    /// The columns that it fills. `lines` beside the BLOB column `page` becomes `page_lines`, and
    /// beside a collection it is a collection of the same shape.
    fn columns(&self) -> Vec<Field> {
        Vec::new()
    }

    /// Whether it stores the same bytes as the recipe `earlier`, or with `None` the bytes as served,
    /// and fills at least the same columns. A sink that may add columns then lets it take over a
    /// BLOB column that was filled that way. The default is false.
    fn extends(&self, _earlier: Option<&str>) -> bool {
        false
    }

    /// The columns of the row that [`TransformInput::row`] gives.
    fn reads(&self) -> Vec<String> {
        Vec::new()
    }

    /// A larger body fails as `too_large`, because each is held in memory whole. So does one that
    /// exceeds half of the memory budget by 64 MiB. The default is 1 GiB.
    fn largest_input(&self) -> u64 {
        1 << 30
    }

    /// Whether it reads only through [`TransformInput::reader`]. A spilled body then stays on disk,
    /// and no memory budget limits its size. The default is false.
    fn reads_in_place(&self) -> bool {
        false
    }

    /// About how many bytes it makes of a body, if that is far more than the body. A scan then
    /// transforms fewer at a time.
    fn usual_output(&self) -> u64 {
        0
    }

    /// Handles one element. A panic is a fetch failure of that element alone.
    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection>;
}

impl<T: Transform + ?Sized> Transform for Arc<T> {
    fn recipe(&self) -> String {
        T::recipe(self)
    }

    fn columns(&self) -> Vec<Field> {
        T::columns(self)
    }

    fn extends(&self, earlier: Option<&str>) -> bool {
        T::extends(self, earlier)
    }

    fn reads(&self) -> Vec<String> {
        T::reads(self)
    }

    fn largest_input(&self) -> u64 {
        T::largest_input(self)
    }

    fn reads_in_place(&self) -> bool {
        T::reads_in_place(self)
    }

    fn usual_output(&self) -> u64 {
        T::usual_output(self)
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        T::apply(self, input)
    }
}

/// One whole body, and its row.
pub struct TransformInput<'a> {
    body: BodyReader,
    content_type: Option<&'a str>,
    call: &'a Call,
    memory: &'a WorkingMemory,
    reserved: Cell<Option<Reservation<'a>>>,
}

impl TransformInput<'_> {
    /// The bytes as served. They may be empty for a transform that
    /// [reads in place](Transform::reads_in_place).
    pub fn bytes(&self) -> &Bytes {
        &self.body.bytes
    }

    /// A reader of those bytes. If their disk fails, so does the job, whatever the transform returns.
    pub fn reader(&self) -> BodyReader {
        self.body.clone()
    }

    /// What the server declared.
    pub fn content_type(&self) -> Option<&str> {
        self.content_type
    }

    /// One row, with the columns that [`Transform::reads`] names.
    pub fn row(&self) -> RecordBatch {
        self.call.rows.slice(self.call.row, 1)
    }

    /// The element's position in its ARRAY or MAP, or 0.
    pub fn position(&self) -> usize {
        self.call.position
    }

    /// A seed for random choices. In a scan it follows from the scan's seed, the row and the element,
    /// and elsewhere it is 0.
    pub fn seed(&self) -> u64 {
        self.call.seed
    }

    /// Waits until this much working memory fits into the fetcher's budget, and holds it until
    /// [`Transform::apply`] returns. It replaces an earlier reservation. One that is larger than the
    /// budget waits until it is the only one.
    pub fn reserve(&self, bytes: u64) {
        // Two calls that each kept their earlier one could deadlock.
        self.reserved.set(None);
        self.reserved.set(Some(self.memory.work.reserve(bytes)));
    }

    /// Like [`Self::reserve`], but rejects the element as `too_large` if the budget cannot hold it.
    pub fn try_reserve(&self, bytes: u64) -> Result<(), Rejection> {
        let checked = self.memory.check(bytes.saturating_add(self.bytes().len() as u64));
        checked.map(|()| self.reserve(bytes)).map_err(|error| Rejection(Ok(error)))
    }
}

/// What to store for an element.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transformed {
    pub(crate) bytes: Option<Bytes>,
    pub(crate) values: Values,
}

impl Transformed {
    /// The bytes as served.
    pub fn same() -> Self {
        Self::default()
    }

    /// These bytes in their place.
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: Some(bytes.into()), values: Values::new() }
    }

    /// Gives one of the [columns](Transform::columns) a value, which is parsed into its type. The
    /// others are NULL.
    pub fn with(mut self, column: &'static str, value: impl Display) -> Self {
        self.values.push((column, value.to_string()));
        self
    }
}

/// Why a transform stores nothing for an element.
#[derive(Debug)]
pub struct Rejection(Result<LinkError, LocalFault>);

impl From<Rejection> for Fault {
    fn from(rejection: Rejection) -> Self {
        rejection.0.map_or_else(Self::Local, Self::Link)
    }
}

impl Rejection {
    /// The body is unwanted, which is no failure. It is always NULL, with the reason `filtered`,
    /// and a retry leaves it alone.
    pub fn filtered(detail: impl Display) -> Self {
        Self::because(Reason::Filtered, detail)
    }

    /// The body is bad. It is a fetch failure with the reason `transform`.
    pub fn failed(detail: impl Display) -> Self {
        Self::because(Reason::Transform, detail)
    }

    /// Like those, with a more exact reason.
    pub fn because(reason: Reason, detail: impl Display) -> Self {
        // The error column has a line for each element.
        Self(Ok(LinkError::new(reason, detail.to_string().replace(['\n', '\r'], " "))))
    }

    /// Whether the body is at fault, and not this machine or its memory.
    #[doc(hidden)]
    pub fn is_of_body(&self) -> bool {
        self.0.as_ref().is_ok_and(|error| !error.is_over_budget())
    }

    /// This machine is at fault, so the job fails and nothing becomes NULL.
    pub fn local(cause: impl Into<BoxError>) -> Self {
        Self(Err(LocalFault::new("transform the body", cause, "Fix the cause and run again")))
    }
}

/// A transform, with the row of the element that it is to run on.
#[derive(Clone)]
pub struct Call {
    pub(crate) transform: Arc<dyn Transform>,
    rows: Arc<RecordBatch>,
    row: usize,
    position: usize,
    pub(crate) seed: u64,
}

impl Call {
    /// Transforms bytes that were not fetched, on this thread. Gives the
    /// bytes to store and the columns' values, or why the element is NULL.
    pub fn run(
        &self,
        bytes: Bytes,
        memory: &WorkingMemory,
    ) -> Result<Result<(Bytes, Values), LinkError>, LocalFault> {
        match self.apply(bytes.clone().into(), None, memory) {
            Ok(output) => Ok(Ok((output.bytes.unwrap_or(bytes), output.values))),
            Err(Rejection(Ok(error))) => Ok(Err(error)),
            Err(Rejection(Err(fault))) => Err(fault),
        }
    }

    /// The memory that a staged body of this size takes once it is loaded.
    pub(crate) fn memory_for(&self, size: u64) -> u64 {
        if self.transform.reads_in_place() { 0 } else { size }
    }

    pub(crate) fn apply(
        &self,
        body: BodyReader,
        content_type: Option<&str>,
        memory: &WorkingMemory,
    ) -> Result<Transformed, Rejection> {
        let input =
            TransformInput { body, content_type, call: self, memory, reserved: Cell::new(None) };
        let applied = catch_unwind(AssertUnwindSafe(|| self.transform.apply(&input)));
        if let Some(fault) = input.body.disk_fault() {
            return Err(Rejection::local(format!("its spill file cannot be read: {fault}")));
        }
        applied.unwrap_or_else(|_| Err(Rejection::failed("the transform panicked")))
    }
}

/// A transform as one BLOB column uses it.
#[derive(Clone)]
pub struct ColumnTransform(Arc<dyn Transform>);

impl ColumnTransform {
    /// Wraps a user's transform.
    pub fn new(transform: impl Transform) -> Self {
        Self(Arc::new(transform))
    }

    /// The fields of its columns beside `blob`, whose shape they take.
    pub fn fields(&self, blob: &Field) -> Vec<Field> {
        let beside = |field: Field| {
            let data_type = arrays::with_elements(blob, field.data_type().clone());
            Field::new(side_column::name(blob.name(), field.name()), data_type, true)
        };
        self.0.columns().into_iter().map(beside).collect()
    }

    /// Makes the call for an element from its row among `rows` and its position in that row's value.
    pub fn calls(
        &self,
        rows: &RecordBatch,
    ) -> Result<impl Fn(usize, usize) -> Call + use<>, ColumnError> {
        let place = |name: &String| Ok(column::find(rows.schema_ref(), name)?.0);
        let places = self.0.reads().iter().map(place).collect::<Result<Vec<_>, ColumnError>>()?;
        let read = rows.project(&places).map_err(ColumnError::at(""))?;
        let (transform, rows) = (self.0.clone(), Arc::new(read));
        Ok(move |row, position| Call {
            transform: transform.clone(),
            rows: rows.clone(),
            row,
            position,
            seed: 0,
        })
    }
}

impl std::fmt::Debug for ColumnTransform {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.recipe())
    }
}

impl std::ops::Deref for ColumnTransform {
    type Target = dyn Transform;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// Parses texts into a column of `field`'s type.
pub fn parse_column(texts: &[BlobValue<String>], field: &Field) -> Result<ArrayRef, ColumnError> {
    let parse = || -> Result<_, ArrowError> {
        let text = arrays::build(texts, &arrays::with_elements(field, DataType::Utf8))?;
        cast_strictly(&text, field.data_type())
    };
    parse().map_err(ColumnError::at(field.name()))
}
