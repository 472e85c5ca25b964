//! Writes computed values to those rows that still have the bytes which they were computed from.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, LargeBinaryArray, RecordBatch, StringArray, UInt64Array};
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
use crate::jobs::scan::stamps::{self, Inputs, Stamps};

/// A result's position, and the place of the BLOBs that its row has now.
type Moved = (usize, u64);

pub(super) struct Results {
    outputs: Arc<Outputs>,
    inputs: Inputs,
    /// The stamps, and then the columns to set but for the version.
    batch: RecordBatch,
    /// Each row's name with the position of its last result, sorted.
    by_name: Vec<(u128, usize)>,
    is_stored: Vec<AtomicBool>,
    /// Whether BLOBs in another place have the same bytes, and those for which that is not known yet.
    verdicts: Mutex<HashMap<Moved, bool>>,
    unknown: Mutex<HashMap<Moved, Vec<Descriptor>>>,
}

impl Results {
    pub fn new(outputs: Arc<Outputs>, inputs: Inputs, batch: RecordBatch) -> Arc<Self> {
        let mut by_name: Vec<_> = Stamps(&batch).names().map(|it| it.0).zip(0..).collect();
        by_name.sort_unstable_by_key(|(name, result)| (*name, Reverse(*result)));
        by_name.dedup_by_key(|it| it.0);
        let is_stored = (0..batch.num_rows()).map(|_| AtomicBool::new(false)).collect();
        let (verdicts, unknown) = Default::default();
        Arc::new(Self { outputs, inputs, batch, by_name, is_stored, verdicts, unknown })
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
        let reads = [&self.inputs.blobs[..], &self.inputs.plain].concat();
        let mut edit = Edit::set(reads, sets, move |stored| this.choose(stored));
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
        for row in self.by_name.iter().map(|it| it.1) {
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
        let blobs = self.inputs.blobs.iter().filter_map(|name| rows.column_by_name(name));
        let blobs: Vec<_> = blobs.map(|it| (it, arrays::elements(it).as_binary())).collect();
        let (places, mut next) = (Stamps(&self.batch).places(), 0);
        let (cells, cells_then) =
            (stamps::cells(rows, &self.inputs.plain)?, Stamps(&self.batch).cells());
        // A BLOB that is no image is due each time, and gets no new fact.
        let adds = |row, result| {
            let is_new = |(name, new): (&String, &ArrayRef)| {
                new.is_valid(result) && rows.column_by_name(name).is_some_and(|it| it.is_null(row))
            };
            self.outputs.version().is_some() || self.values().any(is_new)
        };
        let (are_due, mut chosen, mut results) =
            (self.outputs.are_due(rows), Vec::new(), Vec::new());
        for (row, name) in names.iter().enumerate().filter(|it| are_due[it.0]) {
            let Some(result) = self.find(*name, &mut next).filter(|it| adds(row, *it)) else {
                continue;
            };
            if cells[row] == cells_then[result]
                && self.has_same_bytes((result, places[result]), &blobs, row)?
            {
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

    /// The result for a row. It looks at `next` first, since an append table's names ascend.
    fn find(&self, Digest(name): Digest, next: &mut usize) -> Option<usize> {
        let name_at = |at: usize| self.by_name.get(at).map(|it| it.0);
        let is_next = name_at(*next).is_none_or(|it| name <= it)
            && next.checked_sub(1).and_then(name_at) < Some(name);
        if !is_next {
            *next = self.by_name.partition_point(|it| it.0 < name);
        }
        let (_, result) = self.by_name.get(*next).filter(|it| it.0 == name)?;
        *next += 1;
        Some(*result)
    }

    /// `blobs` has each column with its elements.
    fn has_same_bytes(
        &self,
        (result, place_then): (usize, u64),
        blobs: &[(&ArrayRef, &LargeBinaryArray)],
        row: usize,
    ) -> Result<bool, BoxError> {
        let stored = || {
            blobs.iter().flat_map(move |(column, descriptors)| {
                arrays::present(column, row).map(move |at| descriptors.value(at))
            })
        };
        let mut place = 0;
        for descriptor in stored() {
            let (uri, offset, _) = Descriptor::parts_of(descriptor)?;
            place = stamps::add_place(place, uri, offset);
        }
        if place == place_then {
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
