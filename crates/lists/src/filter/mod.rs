//! [`RowFilter`], a SQL condition over Arrow batches.

mod compute;
mod condition;
mod evaluate;
mod like;
mod parse;
#[cfg(test)]
mod tests;
mod values;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::{DataType, SchemaRef};
use arrow_select::filter::filter_record_batch;

#[doc(hidden)]
pub use self::compute::blob_stand_in;
use self::condition::{Condition, Operand};
use self::evaluate::Evaluation;

/// Keeps the rows for which a SQL condition is true.
///
/// It supports comparisons, `IN`, `BETWEEN`, `LIKE`, `ILIKE`, `IS NULL`, `AND`, `OR` and `NOT`,
/// the operators `+ - * / %`, and `length()`, `lower()` and `upper()`. Division keeps its fraction.
/// A text cell that is compared with a number is read as a number. A word such as `n/a` counts as
/// NULL. Any other cell that cannot be read is an error, unless the rest of the condition decides.
///
/// A text cell that is compared with a number may have a decimal point or comma, and an ambiguous
/// one such as `1,234` makes a bad record. `<` and `>` between two text columns compare cells as
/// numbers where both are numbers.
///
/// ```
/// use std::sync::Arc;
/// use arrow_array::{RecordBatch, StringArray};
/// use blobflow_lists::RowFilter;
///
/// let widths = Arc::new(StringArray::from(vec![Some("64"), Some("1024"), None]));
/// let rows = RecordBatch::try_from_iter([("WIDTH", widths as _)])?;
///
/// let filter: RowFilter = "width >= 256".parse()?;
/// assert_eq!(filter.columns(), ["width"]);
/// assert_eq!(filter.apply(&rows)?, rows.slice(1, 1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct RowFilter(Arc<Parsed>);

#[derive(Debug)]
struct Parsed {
    condition: Condition,
    columns: Vec<String>,
    text: String,
}

/// Why a condition cannot be parsed, or cannot be applied to some columns.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FilterError(String);

impl RowFilter {
    /// The condition that `column` equals `value`, which is read in the column's type.
    pub fn equals(column: &str, value: &str) -> Self {
        let (name, literal) =
            (Operand::Column(column.into()), parse::literal(DataType::Utf8, value));
        let condition = Condition::Compare(name, Ordering::Equal, literal);
        let text = format!("{column:?} = '{}'", value.replace('\'', "''"));
        Self(Arc::new(Parsed { condition, columns: vec![column.into()], text }))
    }

    /// The columns that the condition reads, each once. They match in any letter case.
    pub fn columns(&self) -> &[String] {
        &self.0.columns
    }

    /// Fails if `schema` lacks a column, or has one of a type that the condition cannot compare.
    pub fn check(&self, schema: &SchemaRef) -> Result<(), FilterError> {
        self.matches(&RecordBatch::new_empty(schema.clone())).map(drop)
    }

    /// For each row, whether the condition is true. The result has no NULLs.
    pub fn matches(&self, batch: &RecordBatch) -> Result<BooleanArray, FilterError> {
        let (matches, mut undecided) = self.judge(batch)?;
        undecided.pop_first().map_or(Ok(matches), |(_, problem)| Err(FilterError(problem)))
    }

    /// Also gives the rows that an unreadable cell leaves undecided, each with its problem.
    pub(crate) fn judge(
        &self,
        batch: &RecordBatch,
    ) -> Result<(BooleanArray, BTreeMap<usize, String>), FilterError> {
        let evaluation = Evaluation { batch, unreadable: Default::default() };
        let truths = evaluation.truths(&self.0.condition)?;
        let mut undecided = evaluation.unreadable.into_inner();
        undecided.retain(|row, _| truths[*row].is_none());
        let matches: Vec<_> = truths.into_iter().map(|truth| truth == Some(true)).collect();
        Ok((matches.into(), undecided))
    }

    /// The rows for which the condition is true.
    pub fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch, FilterError> {
        filter_record_batch(batch, &self.matches(batch)?).map_err(|it| FilterError(it.to_string()))
    }
}

impl FromStr for RowFilter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let (condition, columns, text) = parse::parse(text)?;
        Ok(Self(Arc::new(Parsed { condition, columns, text })))
    }
}

/// Shows the condition with its spacing and letter case normalised. A job can save this text, and
/// compare it when it resumes.
impl fmt::Display for RowFilter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.text)
    }
}
