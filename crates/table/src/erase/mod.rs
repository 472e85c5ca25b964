//! Takes down the BLOBs of chosen rows, by rewriting the files that hold them.
//!
//! It searches the latest snapshot, rewrites what it found, and searches again until nothing is
//! left. That also covers a kill, and a compaction that moved the rows meanwhile.

mod appended;
mod history;
mod keyed;
mod search;
mod wanted;

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow_schema::DataType;
use blobflow_blob::{RECORD_MAGIC, RECORD_TRAILER, SideColumn};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column;
use futures::future::try_join_all;
use paimon::spec::{self, CommitKind, SchemaChange, TableSchema};

pub use self::history::Remains;
use self::search::{Finding, Search, Work};
use self::wanted::Wanted;
use crate::blob_cells::has_blob_files;
use crate::holders::ExpiryWatch;
use crate::rewrite::check_rewritable;
use crate::{ReadError, Replacement, Rewriter, Scan, Table, snapshots};

/// What an erased BLOB's error column says.
const REASON: &str = "erased: taken down";
/// How often it searches before it gives up on a table whose matching rows keep changing.
const ROUNDS: usize = 20;
/// How many findings are rewritten at once, and how many go into one commit.
const REWRITES_AT_ONCE: usize = 4;
const COMMIT_SIZE: usize = 256;

/// Takes the number of steps done, and their total.
type Progress<'a> = &'a (dyn Fn(u64, u64) + Send + Sync);

/// What an erasure found in the table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Matches {
    /// The rows that match. In a primary-key table, each stored version counts.
    pub rows: u64,
    /// Those of them that were not erased yet.
    pub erased: u64,
    /// The size of their BLOBs, old layers and versions included.
    pub bytes: u64,
    /// The values that match no row.
    pub unmatched: u64,
    /// The rows that may have a BLOB, and cannot match because their value is NULL.
    pub unchecked: u64,
}

/// One erasure in one table.
pub struct Eraser {
    address: Table,
    search: Search,
    /// The snapshot of the last search.
    searched: i64,
}

impl Eraser {
    /// Chooses the rows whose `column` holds one of `values`. With `purges`, the records of a pack
    /// that no row points to count as erased bytes too, since nothing shows whose they were.
    pub async fn open(
        address: &Table,
        column: &str,
        values: &[ArrayRef],
        purges: bool,
    ) -> Result<Self, ReadError> {
        let scan = Scan::open(address).await?;
        check_rewritable(&scan)?;
        Columns::of(&scan)?;
        let wanted = Wanted::new(&scan, column, values)?;
        let has_values = wanted.unmatched() > 0;
        let search = Search::new(wanted, purges && has_values);
        Ok(Self { address: address.clone(), search, searched: 0 })
    }

    /// Erases the rows in the latest snapshot, or with `dry_run` only counts them.
    pub async fn run(
        &mut self,
        dry_run: bool,
        progress: Progress<'_>,
    ) -> Result<Matches, ReadError> {
        let table = self.address.open().await?;
        let (mut matches, mut watch) = (None, ExpiryWatch::start(&table).await);
        for _ in 0..ROUNDS {
            match Box::pin(self.round(&mut matches, dry_run, progress)).await {
                Ok(true) => return Ok(matches.unwrap_or_default()),
                Err(error) if !watch.should_retry().await => return Err(error),
                _ => {}
            }
        }
        Err(ReadError::Invalid(
            "other writers keep adding or moving rows that match; stop them, and erase again"
                .into(),
        ))
    }

    /// Returns whether nothing is left to do.
    async fn round(
        &mut self,
        matches: &mut Option<Matches>,
        dry_run: bool,
        progress: Progress<'_>,
    ) -> Result<bool, ReadError> {
        let scan = Scan::open(&self.address).await?;
        let latest = snapshots::span(scan.table()).await.map_err(scan.fault())?.1;
        let parts = scan.plan_whole(latest).await?;
        let mut found = self.search.among(&scan, &parts, progress).await?;
        matches.get_or_insert_with(|| self.search.total(&found));
        self.searched = latest;
        self.search.trust_new_packs(true);
        found.retain(Finding::needs_work);
        if found.is_empty() || dry_run {
            return Ok(true);
        }
        let missing = Columns::of(&scan)?.missing;
        let additions = |schema: &TableSchema| {
            let is_absent = |name: &&String| schema.fields().iter().all(|it| it.name() != *name);
            let text = || spec::DataType::VarChar(spec::VarCharType::string_type());
            let add = |name: &String| SchemaChange::add_column(name.clone(), text());
            Ok::<_, ReadError>(missing.iter().filter(is_absent).map(add).collect())
        };
        self.address.alter(scan.table().clone(), additions).await?;
        let mut rewriter = Rewriter::open(&self.address).await?;
        let rewritten = self.rewrite(&mut rewriter, &found, progress).await;
        rewriter.close().await;
        rewritten.map(|()| false)
    }

    async fn rewrite(
        &self,
        rewriter: &mut Rewriter,
        found: &[Finding],
        progress: Progress<'_>,
    ) -> Result<(), ReadError> {
        let (columns, wanted) = (&Columns::of(rewriter.scan())?, &self.search.wanted);
        let mut done = 0;
        for commit in found.chunks(COMMIT_SIZE) {
            let mut replacements = Vec::new();
            for some in commit.chunks(REWRITES_AT_ONCE) {
                let rewrites = some.iter().map(|it| it.work.rewrite(rewriter, columns, wanted));
                let rewrites: Vec<_> = rewrites.collect();
                replacements.extend(try_join_all(rewrites).await?.into_iter().flatten());
                done += some.len() as u64;
                progress(done, found.len() as u64);
            }
            // The next search finds those that another writer kept out.
            rewriter.commit(replacements, CommitKind::OVERWRITE).await?;
        }
        Ok(())
    }
}

impl Work {
    async fn rewrite(
        &self,
        rewriter: &Rewriter,
        columns: &Columns,
        wanted: &Wanted,
    ) -> Result<Vec<Replacement>, ReadError> {
        match self {
            Self::Appended(rows) => Ok(vec![rows.rewrite(rewriter, columns, wanted).await?]),
            Self::Keyed(files) => files.rewrite(rewriter, columns, wanted).await,
        }
    }
}

/// The columns that an erasure changes.
struct Columns {
    blobs: Vec<String>,
    /// Their error columns.
    errors: Vec<String>,
    /// The error columns that the table lacks. Without them, `retry` would fetch the BLOBs again.
    missing: Vec<String>,
}

impl Columns {
    fn of(scan: &Scan) -> Result<Self, ReadError> {
        let (table, schema) = (scan.definition(), scan.schema());
        let refuse = |problem: String| Err(ReadError::Invalid(format!("cannot erase: {problem}")));
        let mut this = Self { blobs: Vec::new(), errors: Vec::new(), missing: Vec::new() };
        for blob in table.fields().iter().filter(|field| has_blob_files(table, field)) {
            if !blob.data_type().is_nullable() {
                return refuse(format!("the column {:?} is NOT NULL; drop that", blob.name()));
            }
            let error = SideColumn::Error.field(blob.name());
            match column::position(schema, error.name()).map(|at| schema.field(at)) {
                None => this.missing.push(error.name().clone()),
                Some(found) if found.data_type().is_string() => {
                    this.errors.push(found.name().clone())
                }
                Some(found) => {
                    return refuse(format!(
                        "the column {:?} holds no text; rename it",
                        found.name()
                    ));
                }
            }
            this.blobs.push(blob.name().to_owned());
        }
        if this.blobs.is_empty() {
            return refuse("the table stores no BLOBs; check its name".into());
        }
        Ok(this)
    }

    /// Whether every error column of a row says that it is erased.
    fn says_erased(&self, rows: &RecordBatch, row: usize) -> bool {
        let says = |name: &String| {
            let texts = rows.column_by_name(name).and_then(|it| it.as_string_opt::<i32>());
            texts.is_some_and(|texts| texts.is_valid(row) && texts.value(row) == REASON)
        };
        self.missing.is_empty() && self.errors.iter().all(says)
    }

    /// Whether a row's error columns leave it possible that it has a BLOB.
    fn may_have_blob(&self, rows: &RecordBatch, row: usize) -> bool {
        let has_no_error =
            |name: &String| rows.column_by_name(name).is_none_or(|it| it.is_null(row));
        !self.missing.is_empty() || self.errors.iter().any(has_no_error)
    }

    /// Gives the matching rows their reason, and NULL in those BLOB columns that the batch has.
    fn erase(&self, rows: RecordBatch, wanted: &Wanted) -> Result<RecordBatch, ReadError> {
        let matches = wanted.matches_in(&rows)?;
        let (schema, mut arrays, _) = rows.into_parts();
        for (field, array) in schema.fields().iter().zip(&mut arrays) {
            if self.blobs.contains(field.name()) {
                *array = arrow_select::nullif::nullif(array, &matches)?;
            } else if self.errors.contains(field.name()) {
                let old = cast_strictly(array, &DataType::Utf8)?;
                let pairs = old.as_string::<i32>().iter().zip(matches.values());
                let new: StringArray =
                    pairs.map(|(old, hit)| hit.then_some(REASON).or(old)).collect();
                *array = cast_strictly(&(Arc::new(new) as ArrayRef), field.data_type())?;
            }
        }
        Ok(RecordBatch::try_new(schema, arrays)?)
    }
}

/// The size of a record without its magic number and trailer.
fn payload_size(record: &std::ops::Range<u64>) -> u64 {
    record.end - record.start - RECORD_MAGIC.len() as u64 - RECORD_TRAILER
}
