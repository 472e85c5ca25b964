//! Writes computed values to those rows that still have the bytes which they were computed from.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, UInt64Array};
use arrow_select::interleave::interleave;
use arrow_select::take::take;
use blobflow_blob::takedown::Digest;
use blobflow_blob::{Descriptor, ErrorLine, arrays};
use blobflow_runtime::{BoxError, lock};
use blobflow_table::files::AT_ONCE;
use blobflow_table::{
    Chosen, Edit, Edited, Editor, ReadError, ResolveError, Resolver, Scope, StoredRows, TableScan,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::Computed;
use super::outputs::Outputs;
use crate::jobs::curate::edit_error;
use crate::jobs::error::Error;
use crate::jobs::scan::stamps::{self, Stamps};

/// A result's position, and the place of the BLOBs that its row has now.
type Moved = (usize, u64);

pub(super) struct Results {
    outputs: Arc<Outputs>,
    blobs: Vec<String>,
    /// The stamps, and then the columns to set but for the version.
    batch: RecordBatch,
    by_name: HashMap<Digest, usize>,
    is_stored: Vec<AtomicBool>,
    /// Whether BLOBs in another place have the same bytes, and those for which that is not known yet.
    verdicts: Mutex<HashMap<Moved, bool>>,
    unknown: Mutex<HashMap<Moved, Vec<Descriptor>>>,
}

impl Results {
    pub fn new(outputs: Arc<Outputs>, blobs: Vec<String>, batch: RecordBatch) -> Arc<Self> {
        let by_name = Stamps(&batch).names().zip(0..).collect();
        let is_stored = (0..batch.num_rows()).map(|_| AtomicBool::new(false)).collect();
        let (verdicts, unknown) = Default::default();
        Arc::new(Self { outputs, blobs, batch, by_name, is_stored, verdicts, unknown })
    }

    fn values(&self) -> impl Iterator<Item = (&String, &ArrayRef)> {
        let all =
            self.batch.schema_ref().fields().iter().map(|it| it.name()).zip(self.batch.columns());
        all.skip(stamps::COLUMNS.len())
    }

    /// Adds what it stored to `counts`, and gives what that cost.
    pub async fn commit(
        self: Arc<Self>,
        table: &TableScan,
        counts: &mut Computed,
    ) -> Result<Edited, Error> {
        let sets =
            self.values().map(|it| it.0).chain(self.outputs.marks().nth(1)).cloned().collect();
        let (this, stamps) = (self.clone(), Stamps(&self.batch));
        let mut edit = Edit::set(self.blobs.clone(), sets, move |stored| this.choose(stored));
        edit.scope = Scope::of(table, stamps.names(), std::slice::from_ref(stamps.keys()))?;
        let mut edited;
        loop {
            edited =
                Editor::new(table.address()).run(&edit, &|_, _| {}).await.map_err(edit_error)?;
            counts.snapshot = edited.snapshot.or(counts.snapshot);
            if !self.judge_moved(&Resolver::of(table.table())).await? {
                break;
            }
        }
        let errors = self.outputs.marks().next().and_then(|name| self.batch.column_by_name(name));
        let errors = errors.and_then(|it| it.as_string_opt::<i32>());
        for row in self.by_name.values().copied() {
            let is_stored = self.is_stored[row].load(Relaxed);
            *(if is_stored { &mut counts.rows } else { &mut counts.skipped }) += 1;
            let error = errors.filter(|it| is_stored && it.is_valid(row)).map(|it| it.value(row));
            for line in error.into_iter().flat_map(ErrorLine::all_in).take(1) {
                *counts.nulls.entry(line.code.to_owned()).or_default() += 1;
            }
        }
        Ok(edited)
    }

    fn choose(&self, StoredRows { rows, names, .. }: &StoredRows) -> Result<Chosen, BoxError> {
        let blobs: Vec<_> =
            self.blobs.iter().filter_map(|name| rows.column_by_name(name)).collect();
        let (are_due, mut chosen, mut results) =
            (self.outputs.are_due(rows), Vec::new(), Vec::new());
        for (row, name) in names.iter().enumerate().filter(|it| are_due[it.0]) {
            let Some(&result) = self.by_name.get(name) else { continue };
            if self.has_same_bytes(result, &blobs, row)? {
                self.is_stored[result].store(true, Relaxed);
                chosen.push(row);
                results.push(result);
            }
        }
        let (mut values, taken) =
            (Vec::new(), UInt64Array::from_iter_values(results.iter().map(|it| *it as u64)));
        for (name, new) in self.values() {
            let old = rows.column(rows.schema_ref().index_of(name)?);
            values.push(match self.outputs.version() {
                Some(_) => take(new, &taken, None)?,
                // A fact that the fetch has noted may be of the bytes as served.
                None => {
                    let source = |(row, result): (&usize, &usize)| {
                        if old.is_valid(*row) { (0, *row) } else { (1, *result) }
                    };
                    interleave(
                        &[old, new],
                        &chosen.iter().zip(&results).map(source).collect::<Vec<_>>(),
                    )?
                }
            });
        }
        if let Some(version) = self.outputs.version() {
            values.push(Arc::new(StringArray::from_iter_values(chosen.iter().map(|_| version))));
        }
        Ok(Chosen { rows: chosen, values })
    }

    fn has_same_bytes(
        &self,
        result: usize,
        blobs: &[&ArrayRef],
        row: usize,
    ) -> Result<bool, BoxError> {
        let stored = || {
            blobs.iter().flat_map(move |column| {
                let descriptors = arrays::elements(column).as_binary::<i64>();
                arrays::present(column, row).map(move |at| descriptors.value(at))
            })
        };
        let mut place = 0;
        for descriptor in stored() {
            let (uri, offset, _) = Descriptor::parts_of(descriptor)?;
            place = stamps::add_place(place, uri, offset);
        }
        if place == Stamps(&self.batch).place(result) {
            return Ok(true);
        }
        let verdict = lock(&self.verdicts).get(&(result, place)).copied();
        if verdict.is_none() && place != 0 {
            let descriptors = stored().map(Descriptor::from_bytes).collect::<Result<_, _>>()?;
            lock(&self.unknown).insert((result, place), descriptors);
        }
        Ok(verdict == Some(true))
    }

    /// Reads the BLOBs that have moved, and returns whether the edit is worth another try.
    async fn judge_moved(&self, resolver: &Resolver) -> Result<bool, ReadError> {
        let unknown = std::mem::take(&mut *lock(&self.unknown));
        let read = |(moved, blobs): (Moved, Vec<Descriptor>)| async move {
            (moved, content_of(resolver, blobs).await)
        };
        let (mut all, mut is_worthwhile) =
            (stream::iter(unknown).map(read).buffer_unordered(AT_ONCE), false);
        while let Some((moved, content)) = all.next().await {
            let is_same = match content {
                // They have moved again, and the next try finds where to.
                Err(ResolveError::Missing(_)) => {
                    is_worthwhile = true;
                    false
                }
                content => content? == Stamps(&self.batch).content(moved.0),
            };
            lock(&self.verdicts).insert(moved, is_same);
            is_worthwhile |= is_same;
        }
        Ok(is_worthwhile)
    }
}

async fn content_of(resolver: &Resolver, blobs: Vec<Descriptor>) -> Result<u64, ResolveError> {
    let mut sum = 0;
    for blob in blobs {
        let (mut chunks, mut crc, mut size) =
            (resolver.stream(&blob).await?, crc32fast::Hasher::new(), 0);
        while let Some(chunk) = chunks.try_next().await? {
            crc.update(&chunk);
            size += chunk.len() as u64;
        }
        sum = stamps::add_content(sum, size, crc.finalize());
    }
    Ok(sum)
}
