//! Walks through a table's snapshots, a batch at a time.

use arrow_array::{RecordBatch, StringArray};
use blobflow_runtime::{Counter, TaskContext};
use blobflow_table::{Change, Cursor, ReadError, Resolver, SnapshotMark, TableScan};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{SourceSettings, TableSource};
use crate::rows::with_column;

/// Where the reader is among the snapshots. Checkpoints store this type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Position {
    New,
    Inside(SnapshotProgress),
    After(SnapshotMark),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SnapshotProgress {
    mark: SnapshotMark,
    /// All of the snapshot's rows are wanted, and not only those that it added.
    is_whole: bool,
    /// A hash of the parts' files. The counts below mean nothing for other parts.
    plan: u64,
    parts_done: usize,
    /// The rows read from the next part.
    rows_done: usize,
}

impl Position {
    /// The oldest snapshot that is still to be read.
    pub fn next_snapshot(&self, follows: bool) -> Option<i64> {
        match self {
            Self::New => None,
            Self::Inside(progress) => Some(progress.mark.id),
            Self::After(mark) => follows.then_some(mark.id + 1),
        }
    }
}

pub(super) struct Reader {
    settings: SourceSettings,
    scan: TableScan,
    resolver: Option<Resolver>,
    position: Position,
    /// The place within the snapshot that is being read.
    cursor: Cursor,
    snapshot: Counter,
    skipped: Counter,
}

impl Reader {
    pub async fn open(
        settings: SourceSettings,
        context: &TaskContext,
        position: Position,
    ) -> Result<Self, ReadError> {
        if settings.changes_only && settings.follow.is_none() {
            return Err(ReadError::Invalid("`changes_only` reads nothing without `follow`".into()));
        }
        let mut scan = TableScan::open(&settings.table).await?;
        match &settings.columns {
            Some(names) if names.is_empty() => {
                return Err(ReadError::Invalid("name at least one column to read".into()));
            }
            Some(names) => scan = scan.project(names)?,
            None => {}
        }
        let custom = settings.resolver.as_ref();
        let resolver = scan.resolver(settings.as_descriptor, "blob-as-descriptor", custom)?;
        let (snapshot, skipped) =
            (context.counter("snapshot").gauge(), context.counter("skipped_rewrites"));
        let cursor = Cursor::new(&scan, Vec::new(), (0, 0));
        let mut reader = Self { settings, scan, resolver, position, cursor, snapshot, skipped };
        match reader.position.clone() {
            Position::New => reader.start().await?,
            Position::Inside(progress) => reader.resume(progress).await?,
            Position::After(mark) => reader.pass(mark),
        }
        Ok(reader)
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.position, Position::After(_)) && self.settings.follow.is_none()
    }

    /// Moves the position on, with or without rows.
    pub async fn step(&mut self) -> Result<Option<RecordBatch>, ReadError> {
        match self.position.clone() {
            Position::Inside(progress) => return self.read(progress).await,
            Position::After(mark) => self.follow(mark).await?,
            Position::New => self.start().await?,
        }
        Ok(None)
    }

    async fn start(&mut self) -> Result<(), ReadError> {
        let mark = match self.settings.snapshot {
            Some(id) => self.scan.mark(id).await?,
            None => self.scan.latest().await?,
        };
        if self.settings.changes_only {
            self.pass(mark);
            return Ok(());
        }
        self.enter(mark, true).await
    }

    async fn resume(&mut self, progress: SnapshotProgress) -> Result<(), ReadError> {
        if progress.mark.id > 0 {
            self.scan.check_history(&progress.mark).await?;
            self.scan.mark(progress.mark.id).await?;
        }
        let place = (progress.parts_done, progress.rows_done);
        if self.plan(&progress.mark, progress.is_whole, place).await? != progress.plan {
            return Err(ReadError::Replaced(self.settings.table.location().to_owned()));
        }
        Ok(())
    }

    async fn follow(&mut self, mark: SnapshotMark) -> Result<(), ReadError> {
        while self.scan.check_history(&mark).await? == mark.id {
            tokio::time::sleep(self.settings.follow.unwrap_or_default()).await;
        }
        let (next, change) = self.scan.step(&mark).await?;
        match change {
            Change::Added => return self.enter(next, false).await,
            Change::Nothing | Change::Reorganised { .. } => {}
            Change::Rewritten(change) => {
                let (table, snapshot) = (self.settings.table.location().to_owned(), next.id);
                if !self.settings.skip_rewrites {
                    return Err(ReadError::rewritten(table, snapshot, change));
                }
                tracing::warn!(table, snapshot, "skipping {change}");
                self.skipped.add(1);
            }
        }
        self.pass(next);
        Ok(())
    }

    async fn enter(&mut self, mark: SnapshotMark, is_whole: bool) -> Result<(), ReadError> {
        let plan = self.plan(&mark, is_whole, (0, 0)).await?;
        self.position = Position::Inside(SnapshotProgress {
            mark,
            is_whole,
            plan,
            parts_done: 0,
            rows_done: 0,
        });
        Ok(())
    }

    fn pass(&mut self, mark: SnapshotMark) {
        self.snapshot.set(mark.id.cast_unsigned());
        self.position = Position::After(mark);
        self.cursor = Cursor::new(&self.scan, Vec::new(), (0, 0));
    }

    /// Puts the cursor at `place` in a snapshot's parts, and returns their hash.
    async fn plan(
        &mut self,
        mark: &SnapshotMark,
        is_whole: bool,
        place: (usize, usize),
    ) -> Result<u64, ReadError> {
        let parts = match is_whole {
            true => self.scan.plan_whole(mark.id).await?,
            false => self.scan.plan_added(mark.id).await?,
        };
        let mut hash = Xxh3::new();
        for part in &parts {
            let mut names: Vec<_> = part.data_files().iter().map(|it| &*it.file_name).collect();
            names.sort_unstable();
            hash.update(names.join("/").as_bytes());
            hash.update(b"\n");
        }
        self.cursor = Cursor::new(&self.scan, parts, place);
        Ok(hash.digest())
    }

    async fn read(
        &mut self,
        mut progress: SnapshotProgress,
    ) -> Result<Option<RecordBatch>, ReadError> {
        let Some((mut rows, kinds)) = self.cursor.peek().await? else {
            self.pass(progress.mark);
            return Ok(None);
        };
        if let Some(resolver) = &self.resolver {
            rows = resolver.resolve_some(&rows, &self.scan.blob_columns()).await?;
        }
        if self.settings.follow.is_some() && self.scan.has_primary_key() {
            let count = rows.num_rows();
            let kinds = kinds.unwrap_or_else(|| StringArray::new_repeated("+I", count));
            rows = with_column(rows, TableSource::ROW_KIND, kinds.slice(0, count))?;
        }
        self.cursor.advance(rows.num_rows());
        (progress.parts_done, progress.rows_done) = self.cursor.place();
        self.position = Position::Inside(progress);
        Ok(Some(rows))
    }
}
