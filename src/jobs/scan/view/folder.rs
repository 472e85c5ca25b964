//! The shards that a folder had at one time.

use std::collections::VecDeque;
use std::sync::Arc;

use blobflow_runtime::ahead;
use blobflow_shards::index::KEY;
use blobflow_shards::read::{self, Reading, ShardFolder};
use blobflow_storage::{Folder, RangeReader};
use blobflow_table::Bookmark;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use super::{Batches, BlobColumn, Run, Store, Version, View, shuffled, turns_to_read};
use crate::jobs::error::Error;

/// How many shards' rows are read at once.
const SHARDS_AHEAD: usize = 4;
const BATCHES_AHEAD: usize = 2;

pub(crate) struct FolderView {
    pub shards: Arc<ShardFolder>,
    pub(super) files: Vec<Arc<RangeReader>>,
}

pub(crate) struct FolderPass {
    shards: Arc<ShardFolder>,
    columns: Arc<[String]>,
    /// The current shard, and how many of its rows have been passed.
    pub place: (usize, usize),
    /// How many of its rows have been read.
    read: usize,
    /// That shard's rows, and those of the next few.
    open: VecDeque<Batches>,
}

impl FolderView {
    pub(super) async fn open(folder: &Folder, version: Option<&str>) -> Result<View, Error> {
        let (name, listed, wanted) =
            (folder.root().display().to_string(), folder.clone(), version.map(str::to_owned));
        let open = move || {
            let Some(shards) = ShardFolder::open(&listed, wanted.as_deref())? else {
                return Ok(None);
            };
            shards.version().map(|found| Some((Arc::new(shards), found)))
        };
        let (shards, found) =
            spawn_blocking(open).await??.ok_or_else(|| Error::NoDownload(name.clone()))?;
        if version.is_some_and(|version| version != found) {
            return Err(Error::OtherRows);
        }
        let schema = shards.schema();
        let blob = |(name, urls): (&String, &String)| BlobColumn {
            name: name.clone(),
            urls: schema.index_of(urls).is_ok().then(|| urls.clone()),
            is_transformed: shards.is_transformed(name),
        };
        let files = (0..shards.shards()).map(|shard| shards.file(shard).into()).collect();
        Ok(View {
            name,
            version: Version::Shards(found),
            own_columns: schema.index_of(KEY)?,
            blobs: shards.blob_columns().map(blob).collect(),
            schema,
            identity: vec![KEY.to_owned()],
            is_remote: folder.is_remote(),
            reads: turns_to_read(folder.is_remote()),
            store: Store::Folder(Self { shards, files }),
        })
    }

    pub(super) fn expect_every_shard(&self) -> Result<(), Error> {
        if let Some(path) = self.shards.first_gone() {
            let cause =
                "its index is there, and the shard is gone; restore it, or remove that index too";
            return Err(Error::Unreadable {
                path: path.display().to_string(),
                cause: cause.into(),
            });
        }
        Ok(())
    }

    pub(super) fn pass(&self, columns: &[String], from: Bookmark) -> Result<FolderPass, Error> {
        self.expect_every_shard()?;
        let place = match from {
            Bookmark::Place(shard, rows) => (shard, rows),
            _ => (0, 0),
        };
        Ok(FolderPass {
            shards: self.shards.clone(),
            columns: columns.into(),
            place,
            read: 0,
            open: VecDeque::new(),
        })
    }

    pub(super) fn parts(&self, columns: &[String], searched: usize) -> Vec<Batches> {
        let (columns, parts) = (Arc::from(columns), shuffled((0..self.shards.parts()).collect()));
        let reading = |nth| if nth < searched { Reading::Rows } else { Reading::Sizes };
        parts
            .into_iter()
            .enumerate()
            .map(|(nth, part)| read_part(&self.shards, part, &columns, reading(nth)))
            .collect()
    }

    /// A part's samples and skipped rows.
    pub fn whole_part(&self, part: usize, columns: &[String]) -> Batches {
        read_part(&self.shards, part, &columns.into(), Reading::Rows)
    }
}

/// It does nothing until it is polled.
fn read_part(
    shards: &Arc<ShardFolder>,
    part: usize,
    columns: &Arc<[String]>,
    reading: Reading,
) -> Batches {
    let (shards, columns) = (shards.clone(), columns.clone());
    let step = move |open: Option<read::Batches>| {
        let (shards, columns) = (shards.clone(), columns.clone());
        let next = move || {
            let mut open = open.map_or_else(|| shards.read(part, &columns, reading), Ok)?;
            Ok(open.next().transpose()?.map(|rows| (rows, Some(open))))
        };
        async move { spawn_blocking(next).await? }
    };
    stream::try_unfold(None, step).boxed()
}

impl FolderPass {
    pub(super) async fn next(&mut self) -> Result<Option<Run>, Error> {
        loop {
            let last = self.shards.shards().min(self.place.0 + SHARDS_AHEAD);
            for shard in self.place.0 + self.open.len()..last {
                self.open.push_back(ahead(
                    read_part(&self.shards, shard, &self.columns, Reading::Samples),
                    BATCHES_AHEAD,
                ));
            }
            let Some(open) = self.open.front_mut() else { return Ok(None) };
            let Some(rows) = open.try_next().await? else {
                self.open.pop_front();
                (self.place, self.read) = ((self.place.0 + 1, 0), 0);
                continue;
            };
            self.read += rows.num_rows();
            if let new @ 1.. = self.read.saturating_sub(self.place.1) {
                return Ok(Some(Run { rows: rows.slice(rows.num_rows() - new, new), names: None }));
            }
        }
    }
}
