//! What a folder of shards holds, and whether it is intact.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use blobflow_blob::{Place, SideColumn};
use blobflow_shards::index::KEY;
use blobflow_table::is_local;
use futures::{StreamExt, TryStreamExt, stream};

use super::failing_hosts::FailingHosts;
use super::verify::MOST_ROWS_A_FILE;
use super::{AT_ONCE, ColumnStatus, Inspector, Problem, Status, Verification};
use crate::jobs::error::Error;
use crate::jobs::scan::Dataset;
use crate::jobs::scan::bodies::StoredBlob;
use crate::jobs::scan::view::{FolderView, View, Wanted};
use crate::jobs::summary::SampleCounts;

/// BLOBs are checked in groups of about this size, and larger ones in chunks.
const GROUP_BYTES: u64 = 2 << 20;

impl Dataset {
    /// Counts what it holds, and reads no BLOB. For a table, see [`Inspector::status`].
    pub async fn status(&self) -> Result<Status, Error> {
        if let Some(table) = self.table() {
            return Inspector::new(table.clone()).status().await;
        }
        let view = View::open(self, &Wanted::Latest, None).await?;
        let errors: Vec<_> =
            view.blobs.iter().map(|it| SideColumn::Error.field(&it.name).name().clone()).collect();
        let beside = errors.iter().chain(view.blobs.iter().flat_map(|it| &it.urls));
        let mut names = view.blobs_among(None);
        names.extend(beside.filter(|name| view.schema.index_of(name).is_ok()).cloned());
        let column = |name| ColumnStatus { name, ..ColumnStatus::default() };
        let mut columns: Vec<_> = view.blobs_among(None).into_iter().map(column).collect();
        let (mut counts, mut hosts) = (SampleCounts::default(), FailingHosts::default());
        let mut batches = stream::iter(view.parts(&names, 0).await?.0).flatten_unordered(AT_ONCE);
        while let Some(rows) = batches.try_next().await? {
            let mut has_sample = vec![false; rows.num_rows()];
            for (at, column) in columns.iter_mut().enumerate() {
                for (row, has_sample) in has_sample.iter_mut().enumerate() {
                    for place in Place::all_in(rows.column(at), row) {
                        (column.objects, column.bytes, *has_sample) =
                            (column.objects + 1, column.bytes + place.size, true);
                    }
                }
                let Some(errors) =
                    rows.column_by_name(&errors[at]).and_then(|it| it.as_string_opt())
                else {
                    continue;
                };
                column.add_errors(errors);
                if let Some(urls) =
                    view.blobs[at].urls.as_ref().and_then(|it| rows.column_by_name(it))
                {
                    hosts.add(urls, errors)?;
                }
            }
            let samples = has_sample.into_iter().filter(|it| *it).count();
            counts.samples += samples as u64;
            counts.skipped += (rows.num_rows() - samples) as u64;
        }
        counts.shards = view.folder().map_or(0, |folder| folder.shards.shards() as u64);
        let (rows, failing_hosts) = (counts.samples + counts.skipped, hosts.worst_totals());
        Ok(Status { rows, columns, failing_hosts, samples: Some(counts), ..Status::default() })
    }

    /// Reads every BLOB and index, and checks their CRCs. It goes on after a problem. `progress` gets
    /// the bytes done and about their total. For a table, see [`Inspector::verify`].
    pub async fn verify(&self, progress: impl Fn(u64, u64)) -> Result<Verification, Error> {
        if let Some(table) = self.table() {
            return Inspector::new(table.clone()).verify(progress).await;
        }
        let (view, mut all) =
            (View::open(self, &Wanted::Latest, None).await?, Verification::default());
        let Some(folder) = view.folder() else { return Ok(all) };
        for path in folder.shards.left_out() {
            let (path, reason) = (path.display().to_string(), "it is gone with its index".into());
            all.problems.push(Problem { path, reason, rows: Vec::new() });
        }
        let parts = folder.shards.parts();
        let mut checks = stream::iter(0..parts)
            .map(|part| check_part(&view, folder, part))
            .buffered(AT_ONCE)
            .enumerate();
        while let Some((done, found)) = checks.next().await {
            let Verification { rows, files, bytes, unchecked, problems, .. } = found?;
            (all.rows, all.files, all.bytes) =
                (all.rows + rows, all.files + files, all.bytes + bytes);
            all.unchecked += unchecked;
            all.problems.extend(problems);
            progress(all.bytes, all.bytes / (done as u64 + 1) * parts as u64);
        }
        Ok(all)
    }
}

/// For each damaged file, the first reason and its rows.
#[derive(Default)]
struct Damage(BTreeMap<String, (String, Vec<String>)>);

impl Damage {
    /// A local fault says nothing about the file, and is returned.
    fn note(&mut self, error: Error, row: Option<String>) -> Result<(), Error> {
        match error {
            Error::Unreadable { path, cause } if !is_local(&*cause) => {
                let rows = &mut self.0.entry(path).or_insert((cause.to_string(), Vec::new())).1;
                rows.extend(row.filter(|_| rows.len() < MOST_ROWS_A_FILE));
                Ok(())
            }
            other => Err(other),
        }
    }
}

async fn check_part(
    view: &Arc<View>,
    folder: &FolderView,
    part: usize,
) -> Result<Verification, Error> {
    let (mut found, mut damage, shards) =
        (Verification::default(), Damage::default(), folder.shards.clone());
    let check = async {
        tokio::task::spawn_blocking(move || shards.check_frame(part)).await??;
        let mut batches =
            folder.whole_part(part, &[view.blobs_among(None), vec![KEY.into()]].concat());
        while let Some(rows) = batches.try_next().await? {
            found.rows += rows.num_rows() as u64;
            check_rows(view, &rows, &mut found, &mut damage).await?;
        }
        Ok(())
    };
    check.await.or_else(|error| damage.note(error, None))?;
    found.files = u64::from(damage.0.is_empty() && part < folder.shards.shards());
    found.problems.extend(damage.0.into_iter().map(|(path, (reason, rows))| Problem {
        path,
        reason,
        rows,
    }));
    Ok(found)
}

/// The last column of `rows` is the key, and the others are BLOBs.
async fn check_rows(
    view: &Arc<View>,
    rows: &RecordBatch,
    found: &mut Verification,
    damage: &mut Damage,
) -> Result<(), Error> {
    let Some((keys, columns)) = rows.columns().split_last() else { return Ok(()) };
    let of_row = |row| {
        columns.iter().flat_map(move |it| StoredBlob::all_in(it, row)).map(move |it| (row, it))
    };
    let mut left = (0..rows.num_rows()).flat_map(of_row).collect::<Vec<_>>().into_iter().peekable();
    while let Some(first) = left.next() {
        let (mut size, mut group) = (first.1.size(), vec![first]);
        while let Some(next) =
            left.next_if(|it| size.saturating_add(view.weight_of(it.1.size())) <= GROUP_BYTES)
        {
            size += view.weight_of(group.push_mut(next).1.size());
        }
        found.bytes += group.iter().map(|it| it.1.size()).sum::<u64>();
        found.unchecked += group.iter().filter(|it| !it.1.has_crc()).count() as u64;
        if size <= GROUP_BYTES
            && view.read_all(group.iter().map(|it| it.1.clone()).collect()).await.is_ok()
        {
            continue;
        }
        for (row, blob) in group {
            if let Err(error) = view.clone().stream(blob).try_for_each(async |_| Ok(())).await {
                damage
                    .note(error, Some(format!("{KEY}={}", keys.as_string::<i32>().value(row))))?;
            }
        }
    }
    Ok(())
}
