//! Whether a table's files are intact.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use arrow_cast::display::array_value_to_string;
use blobflow_blob::{Descriptor, Layout, arrays};
use blobflow_columns::column;
use blobflow_columns::secrets::without_secrets;
use blobflow_runtime::{BoxError, lock};
use blobflow_table::files::{PACK, SIDECAR, is_blob_file, name_of};
use blobflow_table::{
    ReadError, ResolveError, Resolver, TableError, TableScan, check_file, descriptors, is_local,
    sidecar,
};
use futures::{StreamExt, TryStreamExt, stream};
use paimon::DataSplit;
use paimon::spec::DataFileMeta;
use serde::Serialize;

use super::{AT_ONCE, Inspector};
use crate::jobs::error::Error;

pub(super) const MOST_ROWS_A_FILE: usize = 1000;

/// What [`Inspector::verify`] read, and what was wrong.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The snapshot that was checked, if the table has one.
    pub snapshot: Option<i64>,
    /// The rows that could be read.
    pub rows: u64,
    /// The data files that are intact.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// BLOBs that have no CRC to check, as in a folder that an earlier release wrote.
    pub unchecked: u64,
    /// Empty if the dataset is intact.
    pub problems: Vec<Problem>,
}

/// A file that is damaged or gone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// The file.
    pub path: String,
    /// What is wrong with it.
    pub reason: String,
    /// Up to 1,000 rows whose BLOB in it has a wrong CRC, each as `COLUMN=VALUE`.
    pub rows: Vec<String>,
}

impl Verification {
    /// Records one file's result. A local fault, such as running out of file descriptors, says
    /// nothing about the file and is returned as an error.
    fn note(&mut self, path: String, size: Result<u64, BoxError>) -> Result<(), BoxError> {
        match size {
            Ok(size) => (self.files, self.bytes) = (self.files + 1, self.bytes + size),
            Err(error) if is_local(&*error) => return Err(error),
            Err(error) => {
                self.problems.push(Problem { path, reason: error.to_string(), rows: Vec::new() })
            }
        }
        Ok(())
    }
}

/// The sizes of the files that have passed, so that a later snapshot costs only its new files.
#[derive(Default)]
struct Intact(Mutex<HashMap<String, u64>>);

impl Intact {
    async fn check(
        &self,
        scan: &TableScan,
        path: &str,
        listed: Option<&DataFileMeta>,
        layout: Option<Layout>,
    ) -> Result<u64, BoxError> {
        if let Some(size) = lock(&self.0).get(path) {
            return Ok(*size);
        }
        let size = check_file(scan.table(), path, listed, layout).await?;
        lock(&self.0).insert(path.to_owned(), size);
        Ok(size)
    }
}

impl Inspector {
    /// Reads the latest snapshot whole: each file's size, each BLOB record's CRC, each index and
    /// every row. It goes on after a problem. `progress` gets the bytes done and their total.
    ///
    /// If the snapshot expires and takes files with it, the one that is then the latest is checked.
    pub async fn verify(&self, progress: impl Fn(u64, u64)) -> Result<Verification, Error> {
        let intact = Intact::default();
        loop {
            let scan = TableScan::open(&self.table).await?;
            // Every job reads them first.
            self.table.takedowns().await?;
            let snapshot = scan.latest().await?.id;
            let found = self.verify_snapshot(&scan, snapshot, &intact, &progress).await;
            if found.as_ref().is_ok_and(|it| it.problems.is_empty())
                || !scan.has_expired(snapshot).await
            {
                return found;
            }
        }
    }

    async fn verify_snapshot(
        &self,
        scan: &TableScan,
        snapshot: i64,
        intact: &Intact,
        progress: &impl Fn(u64, u64),
    ) -> Result<Verification, Error> {
        let parts = scan.plan_whole(snapshot).await?;
        // A format that blobflow cannot read is no damage.
        parts.iter().try_for_each(|part| scan.read(part).map(drop))?;
        let size = |part: &DataSplit| -> u64 {
            part.data_files().iter().map(|file| file.file_size.cast_unsigned()).sum()
        };
        let (mut done, total) = (0, parts.iter().map(size).sum());
        let (mut all, mut packs) = (Verification::default(), BTreeSet::new());
        all.snapshot = Some(snapshot).filter(|id| *id > 0);

        let check = |part: DataSplit| {
            let (size, scan) = (size(&part), scan.clone());
            async move { (size, check_part(scan, part, intact).await) }
        };
        let mut checks = stream::iter(parts.clone()).map(check).buffer_unordered(AT_ONCE);
        while let Some((size, checked)) = checks.next().await {
            let (found, more_packs) = checked.map_err(self.table.fault("verify"))?;
            (all.rows, all.files) = (all.rows + found.rows, all.files + found.files);
            all.bytes += found.bytes;
            all.problems.extend(found.problems);
            packs.extend(more_packs);
            done += size;
            progress(done, total);
        }
        let check = async |path: String| {
            let size = intact.check(scan, &path, None, Some(Layout::Scalar)).await;
            (path, size)
        };
        let mut checks = stream::iter(packs).map(check).buffer_unordered(AT_ONCE);
        while let Some((path, size)) = checks.next().await {
            all.note(path, size).map_err(self.table.fault("verify"))?;
        }
        all.problems.sort();
        if all.problems.iter().any(|it| it.path.ends_with(".blob")) {
            for part in &parts {
                // A part that cannot be read is among the problems already.
                let _ = name_damaged_rows(scan, part, &mut all.problems).await;
            }
        }
        Ok(all)
    }
}

/// Checks one part's files and rows. Also returns the `.managed.blob` files that its rows point to.
async fn check_part(
    scan: TableScan,
    part: DataSplit,
    intact: &Intact,
) -> Result<(Verification, BTreeSet<String>), BoxError> {
    let mut found = Verification::default();
    for file in part.data_files() {
        let column = file.write_cols.iter().flatten().next();
        let column = column.and_then(|name| scan.schema().field_with_name(name).ok());
        // The records of a column that was dropped or renamed still have their CRCs.
        let layout = column.map_or(Layout::Scalar, |column| arrays::shape(column).0);
        let path = part.data_file_path(file);
        let size =
            intact.check(&scan, &path, Some(file), is_blob_file(file).then_some(layout)).await;
        found.note(path, size)?;
        for name in &file.extra_files {
            let path = file.aligned_file_path(part.bucket_path(), name);
            if let Err(error) = check_extra_file(&scan, &path).await {
                found.note(path, Err(error))?;
            }
        }
    }
    if let Some(vector) = part.data_deletion_files().into_iter().flatten().flatten().next()
        && let Err(error) = scan.deleted_in(&part).await
    {
        found.note(vector.path().to_owned(), Err(unwrapped(error)))?;
    }
    if !found.problems.is_empty() {
        return Ok((found, BTreeSet::new()));
    }
    let plain = part.data_files().iter().filter(|file| !is_blob_file(file));
    let plain: Vec<_> = plain.map(|file| part.data_file_path(file)).collect();
    // In a task of its own, so that parts are decoded on all cores.
    let read = tokio::spawn(read_rows(scan, part)).await;
    match read.map_err(BoxError::from).and_then(|read| read.map_err(unwrapped)) {
        Ok((rows, packs)) => Ok((Verification { rows, ..found }, packs)),
        Err(error) => {
            found.files -= plain.len() as u64;
            found.note(plain.join(" or "), Err(error))?;
            Ok((found, BTreeSet::new()))
        }
    }
}

/// Checks a file that goes with a data file, such as its list of packs or its index.
async fn check_extra_file(scan: &TableScan, path: &str) -> Result<(), BoxError> {
    check_file(scan.table(), path, None, None).await?;
    if path.ends_with(SIDECAR) {
        let bytes = scan.table().file_io().new_input(path)?.read().await?;
        sidecar::decode(&bytes).ok_or("its CRC is wrong")?;
    }
    Ok(())
}

/// Takes out a storage error's cause, which `is_local` could not reach through `source`.
fn unwrapped(error: ReadError) -> BoxError {
    match error {
        ReadError::Table(TableError::Storage { cause, .. }) => cause,
        other => other.into(),
    }
}

async fn read_rows(scan: TableScan, part: DataSplit) -> Result<(u64, BTreeSet<String>), ReadError> {
    let (mut chunks, mut rows, mut packs) = (scan.read(&part)?, 0, BTreeSet::new());
    while let Some((batch, _)) = chunks.try_next().await? {
        rows += batch.num_rows() as u64;
        for column in scan.blob_columns().into_iter().filter(|_| scan.has_primary_key()) {
            for row in 0..batch.num_rows() {
                let blobs = descriptors(batch.column(column), row)?;
                let uris = blobs.elements().map(|blob| blob.uri());
                packs.extend(uris.filter(|uri| uri.ends_with(PACK)).map(str::to_owned));
            }
        }
    }
    Ok((rows, packs))
}

/// Adds the rows of `part` to the problems of their files, so that a user can erase them and fetch
/// them again.
async fn name_damaged_rows(
    scan: &TableScan,
    part: &DataSplit,
    problems: &mut [Problem],
) -> Result<(), ReadError> {
    let (resolver, blob_columns) = (Resolver::of(scan.table()), scan.blob_columns());
    let key = scan.definition().primary_keys().last();
    let key = key.and_then(|name| column::position(scan.schema(), name));
    let first_plain = (0..scan.schema().fields().len()).find(|at| !blob_columns.contains(at));
    let Some(naming) = key.or(first_plain) else { return Ok(()) };
    let mut chunks = scan.read(part)?;
    while let Some((batch, _)) = chunks.try_next().await? {
        for row in 0..batch.num_rows() {
            for column in &blob_columns {
                for blob in descriptors(batch.column(*column), row)?.elements() {
                    let file = name_of(blob.uri());
                    let problem = problems.iter_mut().find(|it| name_of(&it.path) == file);
                    if let Some(problem) = problem.filter(|it| it.rows.len() < MOST_ROWS_A_FILE)
                        && let Err(ResolveError::Damaged { .. }) = read_blob(&resolver, blob).await
                    {
                        let value = array_value_to_string(batch.column(naming), row)?;
                        let name = scan.schema().field(naming).name();
                        problem.rows.push(format!("{name}={}", without_secrets(&value)));
                        problem.rows.dedup();
                    }
                }
            }
        }
    }
    Ok(())
}

async fn read_blob(resolver: &Resolver, blob: &Descriptor) -> Result<(), ResolveError> {
    resolver.stream(blob).await?.try_for_each(|_| std::future::ready(Ok(()))).await
}
