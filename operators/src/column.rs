//! Finding columns by name, and saying what is wrong with one.

use std::fmt::Display;

use arrow_schema::{Field, Schema};

/// A column that is absent, or does not fit where it should go.
#[derive(Debug, thiserror::Error)]
#[error("column `{column}` does not fit: {problem}")]
pub struct ColumnError {
    column: String,
    problem: String,
}

impl ColumnError {
    pub(crate) fn new(column: &str, problem: impl Display) -> Self {
        Self { column: column.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn at<E: Display>(column: &str) -> impl Fn(E) -> Self {
        move |problem| Self::new(column, problem)
    }

    /// The column's name.
    pub fn column(&self) -> &str {
        &self.column
    }
}

/// The column of exactly this name, or else the only one that differs in letter case.
pub(crate) fn position(schema: &Schema, name: &str) -> Option<usize> {
    schema.index_of(name).ok().or_else(|| {
        let names = schema.fields().iter().map(|field| field.name().to_lowercase());
        let mut alike = names.enumerate().filter(|(_, other)| *other == name.to_lowercase());
        alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
    })
}

pub(crate) fn find<'a>(schema: &'a Schema, name: &str) -> Result<(usize, &'a Field), ColumnError> {
    let index = position(schema, name).ok_or_else(|| lacking(schema, name))?;
    Ok((index, schema.field(index)))
}

pub(crate) fn lacking(input: &Schema, name: &str) -> ColumnError {
    ColumnError::new(name, format!("the input lacks it, and has {}", names(input)))
}

pub(crate) fn names(schema: &Schema) -> String {
    let names: Vec<_> = schema.fields().iter().map(|it| format!("`{}`", it.name())).collect();
    names.join(", ")
}

/// For operators that need all batches to have the columns of the first.
pub(crate) fn expect_same(first: &Schema, later: &Schema) -> Result<(), ColumnError> {
    let same = |at: &usize| match (first.fields().get(*at), later.fields().get(*at)) {
        (Some(one), Some(other)) => one == other,
        _ => false,
    };
    let longer = if first.fields().len() > later.fields().len() { first } else { later };
    match (0..longer.fields().len()).find(|at| !same(at)) {
        Some(at) => Err(ColumnError::new(longer.field(at).name(), "it differs between batches")),
        None => Ok(()),
    }
}
