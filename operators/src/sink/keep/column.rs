//! Chooses the older bytes that one row keeps in one BLOB column.

use std::collections::{BTreeMap, HashMap};

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::ArrowError;
use blobflow_blob::takedown::trim_invisible;
use blobflow_blob::{BlobValue, Descriptor, Layout, arrays};
use blobflow_fetch::{Facts, Failure, parse_column};
use blobflow_runtime::TaskError;
use blobflow_table::descriptors;

use crate::sink::files::sealed::Upserts;
use crate::sink::files::segment::ClosedSegment;

/// A BLOB column. The numbers are indexes among the columns that the keeper reads.
pub(super) struct Column {
    pub blob: usize,
    /// Its place among each row's written values, unless the job leaves it out.
    pub filled: Option<usize>,
    pub urls: Option<usize>,
    /// The other columns on which its bytes depend, such as an expected hash.
    pub inputs: Vec<usize>,
    pub beside: Vec<usize>,
    pub error: Option<usize>,
    pub size: Option<usize>,
}

/// One version of a key: a row of the table, or one that waits for its commit.
#[derive(Clone, Copy)]
pub(super) struct Version<'a> {
    pub rows: &'a RecordBatch,
    pub row: usize,
    pub is_committed: bool,
}

/// An element's bytes, and whether they lie in an older file.
pub(super) type Element = (Descriptor, bool);

/// What is to change in a segment's rows.
#[derive(Default)]
pub(super) struct Edits {
    /// By column and row, as arrays of one value.
    pub cells: BTreeMap<usize, BTreeMap<usize, ArrayRef>>,
    pub blobs: Vec<(usize, usize, BlobValue<Element>)>,
    /// The failures that are left in a row's written value.
    pub failures: Vec<(usize, usize, Vec<Failure>)>,
    /// Whether bytes of another URL were given up.
    pub has_doubt: bool,
    pub upserts: Upserts,
}

impl Edits {
    pub fn set(&mut self, column: usize, row: usize, value: ArrayRef) {
        self.cells.entry(column).or_default().insert(row, value);
    }
}

impl Version<'_> {
    fn cell(&self, column: usize) -> ArrayRef {
        self.rows.column(column).slice(self.row, 1)
    }

    fn is_null(&self, column: usize) -> bool {
        self.rows.column(column).is_null(self.row)
    }

    fn texts(&self, column: usize) -> Result<BlobValue<String>, ArrowError> {
        let column = self.rows.column(column);
        let text = |_, at| array_value_to_string(arrays::elements(column), at).ok();
        Ok(arrays::positions(column, self.row)?.filter_map(text))
    }

    fn elements(&self, blob: usize) -> Result<BlobValue<Element>, TaskError> {
        Ok(descriptors(self.rows.column(blob), self.row)?.map(|it| (it, self.is_committed)))
    }

    /// Whether this version says nothing else in `column` than `old` does.
    fn agrees(&self, old: &Version, column: usize) -> bool {
        self.is_null(column) || self.cell(column) == old.cell(column)
    }
}

/// A value's elements by their positions.
fn by_position<T>(value: BlobValue<T>) -> BTreeMap<usize, T> {
    let mut all = BTreeMap::new();
    value.filter_map(|position, element| all.insert(position, element));
    all
}

impl Column {
    /// The failures of a row that needs older bytes. There are none if the job leaves the column out.
    pub fn lacks_bytes<'a>(&self, segment: &'a ClosedSegment, row: usize) -> Option<&'a [Failure]> {
        let Some(nth) = self.filled else { return Some(&[]) };
        let Facts { failures, .. } = &segment.rows[row].values[nth].facts;
        failures.iter().any(|failure| !failure.reason.is_filter()).then_some(failures)
    }

    pub fn keep(
        &self,
        new: Version,
        failures: &[Failure],
        versions: &[Version],
        edits: &mut Edits,
    ) -> Result<(), TaskError> {
        let fits = |old: &&Version| self.inputs.iter().all(|input| new.agrees(old, *input));
        let donors = versions.iter().rev().filter(fits);
        let is_scalar = arrays::shape(new.rows.schema_ref().field(self.blob)).0 == Layout::Scalar;
        let kept = match self.filled {
            Some(nth) if !is_scalar => self.keep_elements(new, nth, failures, donors, edits)?,
            _ => self.keep_value(new, donors, edits)?,
        };
        edits.upserts.kept += kept;
        let mut had_bytes = false;
        for old in versions.last().into_iter().filter(|_| kept == 0) {
            had_bytes = old.elements(self.blob)?.elements().next().is_some();
            edits.has_doubt |= had_bytes || self.urls.is_some_and(|urls| !new.agrees(old, urls));
        }
        edits.upserts.replaced +=
            u64::from(had_bytes && new.elements(self.blob)?.elements().next().is_none());
        Ok(())
    }

    /// Takes the whole value, with its columns, from the latest version with the same URLs.
    fn keep_value<'a>(
        &self,
        new: Version,
        donors: impl Iterator<Item = &'a Version<'a>>,
        edits: &mut Edits,
    ) -> Result<u64, TaskError> {
        let has_same_urls = |old: &&Version| self.urls.is_none_or(|urls| new.agrees(old, urls));
        let mut donors = donors.filter(has_same_urls);
        // A dead link's URL and reason are worth keeping too, but only in a column that is left out.
        let with_bytes = donors.by_ref().find(|old| {
            let is_dead =
                self.filled.is_none() && self.error.is_some_and(|error| !old.is_null(error));
            is_dead || !old.is_null(self.blob)
        });
        let Some(old) = with_bytes else { return Ok(0) };
        for &at in self.urls.iter().chain(&self.inputs).chain(&self.beside) {
            if new.is_null(at) || Some(at) == self.error {
                edits.set(at, new.row, old.cell(at));
            }
        }
        let value = old.elements(self.blob)?;
        let kept = value.elements().count() as u64;
        edits.blobs.push((self.blob, new.row, value));
        edits.failures.extend(self.filled.map(|nth| (new.row, nth, Vec::new())));
        Ok(kept)
    }

    /// Takes each failed element of a collection from the latest version that has bytes for its URL.
    fn keep_elements<'a>(
        &self,
        new: Version,
        nth: usize,
        failures: &[Failure],
        donors: impl Iterator<Item = &'a Version<'a>>,
        edits: &mut Edits,
    ) -> Result<u64, TaskError> {
        let Some(urls_at) = self.urls else { return Ok(0) };
        let mut stored = HashMap::new();
        for old in donors {
            let mut urls = by_position(old.texts(urls_at)?);
            for (position, element) in by_position(old.elements(self.blob)?) {
                if let Some(url) = urls.remove(&position) {
                    stored.entry(url).or_insert((old, position, element));
                }
            }
        }
        let (urls, mut elements) = (new.texts(urls_at)?, by_position(new.elements(self.blob)?));
        let (mut origins, mut failures, mut left) = (BTreeMap::new(), failures.iter(), Vec::new());
        for (position, url) in by_position(urls.as_ref()) {
            if elements.contains_key(&position) || trim_invisible(url).is_empty() {
                continue;
            }
            match (failures.next(), stored.get(url)) {
                (Some(failure), Some((old, at, element))) if !failure.reason.is_filter() => {
                    elements.insert(position, element.clone());
                    origins.insert(position, (*old, *at));
                }
                (failure, _) => left.extend(failure.cloned()),
            }
        }
        let size: u64 = elements.values().filter_map(|(descriptor, _)| descriptor.length()).sum();
        for &at in self.beside.iter().filter(|_| !origins.is_empty()) {
            let texts = if Some(at) == self.error {
                Failure::describe(&left).map_or(BlobValue::Null, BlobValue::Scalar)
            } else if Some(at) == self.size {
                BlobValue::Scalar(size.to_string())
            } else {
                let mut texts = by_position(new.texts(at)?);
                for (position, (old, from)) in &origins {
                    texts
                        .extend(by_position(old.texts(at)?).remove(from).map(|it| (*position, it)));
                }
                urls.as_ref().filter_map(|position, _| texts.remove(&position))
            };
            edits.set(at, new.row, parse_column(&[texts], new.rows.schema_ref().field(at))?);
        }
        let value = urls.filter_map(|position, _| elements.remove(&position));
        edits.blobs.push((self.blob, new.row, value));
        edits.failures.push((new.row, nth, left));
        Ok(origins.len() as u64)
    }
}
