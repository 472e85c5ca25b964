//! One version of a dataset, open for reading. Its rows hold each BLOB as a
//! [`Place`](blobflow_blob::Place), so the rest of a scan is the same for tables and folders.

mod folder;
mod table;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use blobflow_blob::takedown::Digest;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::order::derive_seed;
use blobflow_storage::RangeReader;
use blobflow_table::{Bookmark, SnapshotMark};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub(crate) use self::folder::FolderView;
pub(crate) use self::table::TableView;
use super::dataset::{Dataset, Location};
use crate::jobs::error::Error;

/// The most reads that wait for a bucket at once, and for a disk.
const REMOTE_READS: usize = 256;
const LOCAL_READS: usize = 32;

/// The version that the user asks for.
#[derive(Clone, Debug)]
pub(crate) enum Wanted {
    Latest,
    Snapshot(i64),
    Tag(String),
}

/// The version that was opened. It is stored in checkpoints and in a loader's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    Snapshot(SnapshotMark),
    Shards(String),
}

impl Version {
    /// 0 for a folder, and for a table with no snapshot.
    pub(crate) fn snapshot(&self) -> i64 {
        match self {
            Self::Snapshot(mark) => mark.id,
            Self::Shards(_) => 0,
        }
    }
}

pub(crate) struct BlobColumn {
    pub name: String,
    /// The column of its URLs.
    pub urls: Option<String>,
    /// Whether its bytes may differ from those that were served.
    pub is_transformed: bool,
}

pub(crate) struct View {
    pub name: String,
    pub version: Version,
    /// All that can be read: the dataset's own columns, and then those such as `_ROW_ID`.
    pub schema: SchemaRef,
    own_columns: usize,
    pub blobs: Vec<BlobColumn>,
    /// The columns that tell a row from all others, also in later versions.
    pub identity: Vec<String>,
    pub is_remote: bool,
    /// The turns of the reads that have to wait.
    pub reads: Semaphore,
    store: Store,
}

enum Store {
    Table(Box<TableView>),
    Folder(FolderView),
}

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch, Error>>;

/// Some of the dataset's rows, in its own order.
pub(crate) struct Run {
    pub rows: RecordBatch,
    /// What a record of takedowns calls each row.
    pub names: Option<Vec<Digest>>,
}

/// A pass over all rows, which can go on from a bookmark.
pub(crate) enum Pass {
    Table(Box<table::TablePass>),
    Folder(folder::FolderPass),
}

impl View {
    /// Opens the version that an earlier run `saved`, or else the `wanted` one.
    pub async fn open(
        dataset: &Dataset,
        wanted: &Wanted,
        saved: Option<&Version>,
    ) -> Result<Arc<Self>, Error> {
        let view = match (&dataset.0, saved) {
            (Location::Table(table), None) => TableView::open(table, wanted, None).await,
            (Location::Table(table), Some(Version::Snapshot(mark))) => {
                TableView::open(table, wanted, Some(mark)).await
            }
            (Location::Folder(_), _) if !matches!(wanted, Wanted::Latest) => {
                Err(Error::Invalid("a folder has no snapshots or tags; name none".into()))
            }
            (Location::Folder(folder), None) => FolderView::open(folder, None).await,
            (Location::Folder(folder), Some(Version::Shards(last))) => {
                FolderView::open(folder, Some(last)).await
            }
            _ => Err(Error::OtherRows),
        };
        view.map(Arc::new)
    }

    pub fn table(&self) -> Option<&TableView> {
        match &self.store {
            Store::Table(table) => Some(table),
            Store::Folder(_) => None,
        }
    }

    pub fn folder(&self) -> Option<&FolderView> {
        match &self.store {
            Store::Folder(folder) => Some(folder),
            Store::Table(_) => None,
        }
    }

    /// The names of the dataset's own columns.
    pub fn own_columns(&self) -> Vec<String> {
        self.schema.fields()[..self.own_columns].iter().map(|it| it.name().clone()).collect()
    }

    /// The dataset's spelling of a column's name.
    pub fn column(&self, name: &str) -> Result<String, ColumnError> {
        let kind = if self.table().is_some() { "table" } else { "folder" };
        let problem = || format!("the {kind} lacks it, and has {}", column::names(&self.schema));
        let at = column::position(&self.schema, name.trim())
            .ok_or_else(|| ColumnError::new(name, problem()))?;
        Ok(self.schema.field(at).name().clone())
    }

    pub fn leading_key(&self) -> Option<String> {
        self.table()?.scan.leading_key()
    }

    pub fn is_blob(&self, name: &str) -> bool {
        self.blobs.iter().any(|blob| blob.name == name)
    }

    /// The BLOB columns among `names`, or all if there is none.
    pub fn blobs_among(&self, names: Option<&[String]>) -> Vec<String> {
        let is_named =
            |blob: &&String| names.into_iter().flatten().any(|it| column::is_same(it.trim(), blob));
        let all = || self.blobs.iter().map(|blob| &blob.name);
        let has_any = all().any(|blob| is_named(&blob));
        all().filter(|blob| !has_any || is_named(blob)).cloned().collect()
    }

    /// The file with the number that a place gives.
    pub fn file(&self, number: u32) -> Arc<RangeReader> {
        match &self.store {
            Store::Table(table) => table.file(number),
            Store::Folder(folder) => folder.files[number as usize].clone(),
        }
    }

    /// A pass whose rows begin with these `columns`, which are spelled as the dataset has them.
    pub async fn pass(self: &Arc<Self>, columns: &[String], from: Bookmark) -> Result<Pass, Error> {
        Ok(match &self.store {
            Store::Table(table) => Pass::Table(table.pass(columns, from).await?.into()),
            Store::Folder(folder) => Pass::Folder(folder.pass(columns, from)?),
        })
    }

    /// Its parts in a fixed random order, and about how many rows they have if that is known. A
    /// table's lack its erased rows. A folder's have its skipped rows too, and where an index has no
    /// ranges, only the BLOBs of the first few, which are `searched`, can be read.
    pub async fn parts(
        &self,
        columns: &[String],
        searched: usize,
    ) -> Result<(Vec<Batches>, Option<u64>), Error> {
        match &self.store {
            Store::Table(table) => table.parts(columns).await,
            Store::Folder(folder) => {
                folder.expect_every_shard().map(|()| (folder.parts(columns, searched), None))
            }
        }
    }

    /// Gives the expiry of the snapshot in place of an `error` that it explains.
    pub async fn explain(&self, error: Error) -> Error {
        match self.table() {
            Some(table) if table.scan.has_expired(table.mark.id).await => {
                table.scan.expired(table.mark.id).into()
            }
            _ => error,
        }
    }
}

impl Pass {
    /// The next rows, or `None` at the end. [`Pass::advance`] must move past them all before the next call.
    pub async fn next(&mut self) -> Result<Option<Run>, Error> {
        match self {
            Self::Table(pass) => pass.next().await,
            Self::Folder(pass) => pass.next().await,
        }
    }

    /// Moves the bookmark past more `rows` of the last run.
    pub fn advance(&mut self, rows: &RecordBatch) -> Result<(), Error> {
        match self {
            Self::Table(pass) => pass.walk.advance(rows)?,
            Self::Folder(pass) => pass.place.1 += rows.num_rows(),
        }
        Ok(())
    }

    pub fn bookmark(&self) -> Bookmark {
        match self {
            Self::Table(pass) => pass.walk.bookmark().clone(),
            Self::Folder(pass) => Bookmark::Place(pass.place.0, pass.place.1),
        }
    }

    /// The snapshot that it reads, which is a later one than the view's if that has expired.
    pub fn snapshot(&self) -> i64 {
        match self {
            Self::Table(pass) => pass.walk.snapshot,
            Self::Folder(_) => 0,
        }
    }

    /// About how many rows it has, or 0 if that is unknown.
    pub fn total_rows(&self) -> u64 {
        match self {
            Self::Table(pass) => pass.walk.total_rows,
            Self::Folder(_) => 0,
        }
    }
}

fn shuffled<T>(items: Vec<T>) -> Vec<T> {
    let mut ranked: Vec<_> = (0..).map(|nth| derive_seed(0, nth)).zip(items).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, item)| item).collect()
}

fn turns_to_read(is_remote: bool) -> Semaphore {
    Semaphore::new(if is_remote { REMOTE_READS } else { LOCAL_READS })
}
