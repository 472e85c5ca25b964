//! Rows as aligned text that fits the terminal.

use std::io;

use arrow_cast::display::{ArrayFormatter, FormatOptions};
use blobflow::arrow::array::cast::AsArray;
use blobflow::arrow::array::types::Int64Type;
use blobflow::arrow::array::{Array, ArrayRef, RecordBatch};
use blobflow::arrow::schema::{ArrowError, DataType, Field, Schema};
use blobflow_blob::{Layout, arrays};
use bytesize::ByteSize;
use console::{Alignment, measure_text_width, pad_str};

use super::summary::count;

/// The width of a line where there is no terminal to ask.
const USUAL_WIDTH: usize = 120;
/// No column is cut to less. Those for which there is then no room are left out.
const NARROWEST: usize = 10;
const GAP: &str = "  ";
/// The first rows decide how wide the columns are.
const FIRST_ROWS: usize = 200;
/// More of a cell could not be seen on any screen.
const MOST_LETTERS: usize = 1000;

/// It takes BLOB columns as sizes.
pub(crate) struct Grid {
    is_blob: Vec<bool>,
    /// The names, the types, and the rows that have not been written.
    lines: Vec<Vec<String>>,
    /// Each column's width, or 0 if it is left out. It is empty until the first rows are written.
    widths: Vec<usize>,
    left_out: Vec<String>,
}

impl Grid {
    pub(crate) fn new<'a>(schema: &Schema, blobs: impl Iterator<Item = &'a String>) -> Self {
        let blobs: Vec<_> = blobs.collect();
        let is_blob: Vec<_> = schema.fields().iter().map(|it| blobs.contains(&it.name())).collect();
        let names = schema.fields().iter().map(|field| printable(field.name())).collect();
        let types = schema
            .fields()
            .iter()
            .zip(&is_blob)
            .map(|(it, is_blob)| printable(&type_of(it, *is_blob)))
            .collect();
        Self { is_blob, lines: vec![names, types], widths: Vec::new(), left_out: Vec::new() }
    }

    /// Gives the text that is ready.
    pub(crate) fn add(&mut self, rows: &RecordBatch) -> Result<String, ArrowError> {
        let (first, options) = (self.lines.len(), FormatOptions::new().with_null("NULL"));
        self.lines.resize(first + rows.num_rows(), Vec::new());
        for (values, is_blob) in rows.columns().iter().zip(&self.is_blob) {
            let texts = ArrayFormatter::try_new(values, &options)?;
            for (row, line) in self.lines[first..].iter_mut().enumerate() {
                let is_size = *is_blob && values.is_valid(row);
                line.push(if is_size {
                    size_of(values, row)
                } else {
                    printable(&texts.value(row).try_to_string()?)
                });
            }
        }
        Ok(if self.widths.is_empty() && self.lines.len() < FIRST_ROWS {
            String::new()
        } else {
            self.flush()
        })
    }

    /// The rest of the text, after this many rows.
    pub(crate) fn finish(mut self, rows: u64, has_more: bool) -> String {
        let mut text = self.flush();
        text += &match has_more {
            true => format!("the first {}; --limit shows more\n", count(rows, "row")),
            false => format!("{}\n", count(rows, "row")),
        };
        if !self.left_out.is_empty() {
            text += &format!("no room for {}; --select shows them\n", self.left_out.join(", "));
        }
        text
    }

    fn flush(&mut self) -> String {
        if self.widths.is_empty() {
            let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|it| it.ws_col > 0);
            self.fit(size.map_or(USUAL_WIDTH, |size| size.ws_col.into()));
            self.lines.insert(2, self.widths.iter().map(|width| "-".repeat(*width)).collect());
        }
        self.lines.drain(..).map(|line| joined(&line, &self.widths)).collect()
    }

    /// Cuts the widest columns, and then leaves out the last that are no BLOBs.
    fn fit(&mut self, room: usize) {
        let mut wanted = widest(&self.lines);
        let total = |wanted: &[usize], most: usize| {
            let shown = wanted.iter().filter(|it| **it > 0).map(|it| most.min(*it) + GAP.len());
            shown.sum::<usize>().saturating_sub(GAP.len())
        };
        let mut least = total(&wanted, NARROWEST);
        for at in (1..wanted.len()).rev().filter(|at| !self.is_blob[*at]) {
            if least > room {
                least -= NARROWEST.min(std::mem::take(&mut wanted[at])) + GAP.len();
                self.left_out.insert(0, format!("{} ({})", self.lines[0][at], self.lines[1][at]));
            }
        }
        let most =
            (NARROWEST..room).rfind(|most| total(&wanted, *most) <= room).unwrap_or(NARROWEST);
        self.widths = wanted.into_iter().map(|width| width.min(most)).collect();
    }
}

/// Lines in columns, of which none is cut.
pub(crate) fn aligned(lines: &[impl AsRef<[String]>]) -> String {
    let lines: Vec<Vec<_>> =
        lines.iter().map(|line| line.as_ref().iter().map(|it| printable(it)).collect()).collect();
    let widths = widest(&lines);
    lines.iter().map(|line| joined(line, &widths)).collect()
}

fn widest(lines: &[Vec<String>]) -> Vec<usize> {
    let width =
        |at: usize| lines.iter().map(|line| measure_text_width(&line[at])).fold(1, usize::max);
    (0..lines.first().map_or(0, Vec::len)).map(width).collect()
}

fn joined(cells: &[String], widths: &[usize]) -> String {
    let shown = cells.iter().zip(widths).filter(|it| *it.1 > 0);
    let cut = |(cell, &width): (&String, &usize)| {
        let tail = (measure_text_width(cell) > width).then_some("…");
        pad_str(cell, width, Alignment::Left, tail).into_owned()
    };
    format!("{}\n", shown.map(cut).collect::<Vec<_>>().join(GAP).trim_end())
}

/// A row's text comes from the web, and must not move the cursor or turn the line around.
fn printable(text: &str) -> String {
    let is_odd = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let shown = |it: char| if is_odd(it) { it.escape_default().to_string() } else { it.into() };
    text.chars().take(MOST_LETTERS).map(shown).collect()
}

fn size_of(sizes: &ArrayRef, row: usize) -> String {
    let all = arrays::elements(sizes).as_primitive::<Int64Type>();
    let own: Vec<_> = arrays::present(sizes, row).map(|at| all.value(at).cast_unsigned()).collect();
    let total = ByteSize(own.iter().sum());
    if sizes.data_type().is_nested() {
        format!("{} of {total}", own.len())
    } else {
        total.to_string()
    }
}

/// As SQL names it.
fn type_of(field: &Field, is_blob: bool) -> String {
    use DataType::*;
    match (arrays::shape(field), field.data_type()) {
        ((Layout::Array, _, item), _) => format!("ARRAY<{}>", type_of(item, is_blob)),
        ((_, Some(key), value), _) => format!(
            "MAP<{}, {}>",
            type_of(&Field::new("", key.clone(), false), false),
            type_of(value, is_blob)
        ),
        _ if is_blob => "BLOB".into(),
        (_, Utf8 | LargeUtf8 | Utf8View) => "STRING".into(),
        (_, Binary | LargeBinary | BinaryView) => "BYTES".into(),
        (_, Int8) => "TINYINT".into(),
        (_, Int16) => "SMALLINT".into(),
        (_, Int32) => "INT".into(),
        (_, Int64) => "BIGINT".into(),
        (_, Float32) => "FLOAT".into(),
        (_, Float64) => "DOUBLE".into(),
        (_, Date32) => "DATE".into(),
        (_, Timestamp(..)) => "TIMESTAMP".into(),
        (_, Decimal128(precision, scale)) => format!("DECIMAL({precision}, {scale})"),
        (_, Struct(_)) => "ROW".into(),
        (_, other) => other.to_string().to_uppercase(),
    }
}
