//! Evaluates a condition over one batch, with SQL's three truth values.
//!
//! Arrow's kernels do the casts, but not the comparisons, which need one type on both sides. Here each
//! text cell is read as the number that it is, and 64-bit ids and fractions both compare exactly.
//! Its three-valued AND and OR are in `arrow-arith`, which is too much to build for one loop.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, UInt64Array};
use arrow_cast::display::array_value_to_string;
use arrow_schema::DataType;
use arrow_select::take::take;
use blobflow_columns::column;
use blobflow_columns::secrets::without_secrets;

use super::FilterError;
use super::compute::{array_of, stands_for_blobs};
use super::condition::{Computation, Condition, Function, Literals, Operand};
use super::values::{Domain, Value};

/// `None` is SQL's UNKNOWN, which a comparison with NULL gives.
type Truth = Option<bool>;

/// What spreadsheets, pandas and databases write for a value that is missing, in lower case.
const MISSING: [&str; 14] = [
    "", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "unknown",
    "\\n",
];

pub(super) struct Evaluation<'a> {
    pub batch: &'a RecordBatch,
    /// The rows with a cell that could not be read, each with the first such problem.
    pub unreadable: RefCell<BTreeMap<usize, String>>,
}

/// One side of a comparison: a column's cells, or literals as text.
struct Side<'a> {
    column: Option<&'a str>,
    cells: ArrayRef,
    /// For literals, the type that they were written as.
    data_type: DataType,
}

impl Side<'_> {
    fn of_literals(literals: &Literals) -> Self {
        let cells = Arc::new(StringArray::from_iter_values(&literals.texts));
        Self { column: None, cells, data_type: literals.kind.clone() }
    }

    /// Where a row's value is in `cells`. A literal stands for every row.
    fn index(&self, row: usize) -> usize {
        if self.column.is_some() { row } else { 0 }
    }

    fn describe(&self) -> String {
        match self.column {
            Some(name) if stands_for_blobs(&self.data_type) => format!("the BLOBs of `{name}`"),
            Some(name) => format!("the column `{name}` of type {}", self.data_type),
            None => format!("the value {}", self.text(0)),
        }
    }

    fn text(&self, index: usize) -> String {
        let text = array_value_to_string(&self.cells, index).unwrap_or_default();
        format!("{:.80}", without_secrets(&text))
    }

    fn prepare(&self, domain: &Domain) -> Result<ArrayRef, FilterError> {
        domain.prepare(&self.cells).map_err(|cause| {
            FilterError(format!("the condition cannot read {}: {cause}", self.describe()))
        })
    }
}

impl Evaluation<'_> {
    pub fn truths(&self, condition: &Condition) -> Result<Vec<Truth>, FilterError> {
        let rows = 0..self.batch.num_rows();
        Ok(match condition {
            Condition::And(parts) => self.combine(parts, false)?,
            Condition::Or(parts) => self.combine(parts, true)?,
            Condition::Not(inner) => self.truths(inner)?.into_iter().map(|it| Some(!it?)).collect(),
            Condition::IsNull(value) => {
                let value = self.side(value)?;
                let nulls = value.cells.logical_nulls();
                let is_null = |row| nulls.as_ref().is_some_and(|it| it.is_null(value.index(row)));
                rows.map(|row| Some(is_null(row))).collect()
            }
            Condition::Compare(left, wanted, right) => {
                self.compare(&self.side(left)?, *wanted, &self.side(right)?)?
            }
            Condition::In(value, list) => {
                self.search(&self.side(value)?, &Side::of_literals(list))?
            }
            Condition::Like(value, pattern) => {
                let value = self.side(value)?;
                if Domain::of(&value.data_type, &DataType::Utf8) != Some(Domain::Text) {
                    let found = value.describe();
                    return Err(FilterError(format!("LIKE needs text, and not {found}")));
                }
                let texts = value.prepare(&Domain::Text)?;
                let (texts, mut buffer) = (texts.as_string::<i32>(), Vec::new());
                let truths: Vec<_> =
                    texts.iter().map(|it| Some(pattern.matches(it?, &mut buffer))).collect();
                rows.map(|row| truths[value.index(row)]).collect()
            }
        })
    }

    /// One part with the value `decisive` settles the result: false for AND, and true for OR.
    fn combine(&self, parts: &[Condition], decisive: bool) -> Result<Vec<Truth>, FilterError> {
        let mut results = vec![Some(!decisive); self.batch.num_rows()];
        for part in parts {
            for (result, truth) in results.iter_mut().zip(self.truths(part)?) {
                if *result != Some(decisive) && truth != Some(!decisive) {
                    *result = truth;
                }
            }
        }
        Ok(results)
    }

    fn compare(
        &self,
        left: &Side,
        wanted: Ordering,
        right: &Side,
    ) -> Result<Vec<Truth>, FilterError> {
        let domain = common_domain(left, right)?;
        let arrays = [left.prepare(&domain)?, right.prepare(&domain)?];
        let lefts = self.values(left, &arrays[0], &domain)?;
        let rights = self.values(right, &arrays[1], &domain)?;
        // Every CSV column is text, and `width > height` must not put 99 above 100.
        let tries_numbers = wanted.is_ne() && left.column.is_some() && right.column.is_some();
        let truth = |row| {
            let (mut left, mut right) = (lefts[left.index(row)]?, rights[right.index(row)]?);
            if let (true, Value::Text(one), Value::Text(other)) = (tries_numbers, left, right)
                && let Some(numbers) = Value::parse_number(one).zip(Value::parse_number(other))
            {
                (left, right) = numbers;
            }
            Some(left.compare(&right) == wanted)
        };
        Ok((0..self.batch.num_rows()).map(truth).collect())
    }

    fn search(&self, value: &Side, list: &Side) -> Result<Vec<Truth>, FilterError> {
        let domain = common_domain(value, list)?;
        let arrays = [value.prepare(&domain)?, list.prepare(&domain)?];
        let values = self.values(value, &arrays[0], &domain)?;
        let mut list: Vec<_> =
            self.values(list, &arrays[1], &domain)?.into_iter().flatten().collect();
        list.sort_unstable_by(Value::compare);
        let is_listed = |value| list.binary_search_by(|item| item.compare(&value)).is_ok();
        Ok((0..self.batch.num_rows()).map(|row| values[value.index(row)].map(is_listed)).collect())
    }

    /// A literal that cannot be read in `domain` is an error. Such a cell is NULL, and is noted.
    fn values<'v>(
        &self,
        side: &Side,
        prepared: &'v ArrayRef,
        domain: &Domain,
    ) -> Result<Vec<Option<Value<'v>>>, FilterError> {
        let (values, noun) = (domain.values(prepared), domain.noun());
        let mut missing = (0..values.len()).filter(|&index| values[index].is_none());
        let Some(name) = side.column else {
            return match missing.next().map(|index| side.text(index)) {
                Some(text) => {
                    Err(FilterError(format!("the condition has '{text}' where it needs {noun}")))
                }
                None => Ok(values),
            };
        };
        let nulls = side.cells.logical_nulls();
        for row in missing.filter(|row| nulls.as_ref().is_none_or(|it| it.is_valid(*row))) {
            let text = side.text(row);
            if !MISSING.contains(&text.trim().to_lowercase().as_str()) {
                let problem =
                    format!("the column `{name}` holds {text:?} where the condition needs {noun}");
                self.unreadable.borrow_mut().entry(row).or_insert(problem);
            }
        }
        Ok(values)
    }

    fn side<'c>(&self, operand: &'c Operand) -> Result<Side<'c>, FilterError> {
        match operand {
            Operand::Literal(literal) => Ok(Side::of_literals(literal)),
            Operand::Column(name) => {
                let cells = self.column(name)?.clone();
                Ok(Side { column: Some(name), data_type: cells.data_type().clone(), cells })
            }
            Operand::Computed(computation, text) => {
                let (cells, data_type) = self.compute(computation, text)?;
                Ok(Side { column: Some(text), cells, data_type })
            }
        }
    }

    /// A value for each row, and the type that they count as.
    fn compute(
        &self,
        computation: &Computation,
        text: &str,
    ) -> Result<(ArrayRef, DataType), FilterError> {
        let rows = 0..self.batch.num_rows();
        let refuse = |side: &Side, wanted| {
            FilterError(format!("{text} needs {wanted}, and not {}", side.describe()))
        };
        match computation {
            Computation::Arithmetic(left, operator, right) => {
                let sides = [self.side(left)?, self.side(right)?];
                let prepare = |side: &Side| match Domain::of(&side.data_type, &DataType::Float64) {
                    Some(_) => side.prepare(&Domain::Number),
                    None => Err(refuse(side, "numbers")),
                };
                let ([left, right], arrays) = (&sides, [prepare(&sides[0])?, prepare(&sides[1])?]);
                let lefts = self.values(left, &arrays[0], &Domain::Number)?;
                let rights = self.values(right, &arrays[1], &Domain::Number)?;
                let result =
                    |row| operator.apply(lefts[left.index(row)]?, rights[right.index(row)]?);
                Ok((array_of(&rows.map(result).collect::<Vec<_>>()), DataType::Float64))
            }
            Computation::Call(function, argument) => {
                let side = self.side(argument)?;
                let wanted =
                    if *function == Function::Length { "text, bytes or a list" } else { "text" };
                let results = function.apply(&side.cells).ok_or_else(|| refuse(&side, wanted))?;
                let at = UInt64Array::from_iter_values(rows.map(|row| side.index(row) as u64));
                let results =
                    take(&results, &at, None).map_err(|it| FilterError(it.to_string()))?;
                Ok((results.clone(), results.data_type().clone()))
            }
        }
    }

    fn column(&self, name: &str) -> Result<&ArrayRef, FilterError> {
        let schema = self.batch.schema_ref();
        let index = column::position(schema, name).ok_or_else(|| {
            FilterError(format!(
                "the condition names the column `{name}`, which is none of {}. If it is a text, \
                 put it in single quotes, and a name with signs such as - in double quotes",
                column::names(schema)
            ))
        })?;
        Ok(self.batch.column(index))
    }
}

fn common_domain(left: &Side, right: &Side) -> Result<Domain, FilterError> {
    Domain::of(&left.data_type, &right.data_type).ok_or_else(|| {
        FilterError(format!(
            "the condition cannot compare {} with {}; write dates and texts in single quotes, and \
             test nested or binary columns only with IS NULL",
            left.describe(),
            right.describe()
        ))
    })
}
