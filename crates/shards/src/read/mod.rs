//! Reads a folder that a download or an export wrote, with each BLOB as the place where it lies.
//!
//! `listing` finds the shards and their index files. `unindexed` makes up for an index that is
//! missing, or that has no ranges, from the shard itself. `columns` turns file names into places.
//! Everything here blocks.

mod columns;
pub(crate) mod listing;
pub(crate) mod unindexed;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::{SideColumn, arrays, side_column};
use blobflow_runtime::BoxError;
use blobflow_storage::{Folder, RangeReader};
use parquet::arrow::ProjectionMask;

use self::listing::{Container, Listing, ShardFile};
use self::unindexed::Unindexed;
use crate::format::{contents, parquet_reader};
use crate::index::{self, KEY, SHARD, holds_file_names};
use crate::ranges;

/// A batch of an index has about this many bytes, and at most this many rows.
const BATCH: (i64, i64) = (4 << 20, 8192);
const FILES_IN_VERSION: usize = 256;

/// A file of the folder that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}: {cause}")]
pub struct Unreadable {
    pub path: PathBuf,
    pub cause: BoxError,
}

fn unreadable<E: Into<BoxError>>(folder: &Folder, name: &str) -> impl Fn(E) -> Unreadable + use<E> {
    let path = folder.root().join(name);
    move |cause| Unreadable { path: path.clone(), cause: cause.into() }
}

/// What to read of a part.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// Its samples.
    Samples,
    /// Also its skipped rows.
    Rows,
    /// Those, but where an index has sizes and no ranges, the shard is not searched.
    Sizes,
}

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch, Unreadable>> + Send>;

/// The shards that a folder had at one time.
///
/// Its *parts* are its shards, and after them the index files that list only skipped rows.
pub struct ShardFolder {
    folder: Folder,
    pub(crate) listing: Listing,
    /// That of an index, without ranges.
    listed: SchemaRef,
    unindexed: Unindexed,
    /// The column whose text the samples have as `txt`, if the index says so.
    pub caption: Option<String>,
}

impl ShardFolder {
    /// Opens the shards of an earlier [version](Self::version), or else all. Gives `None` if there
    /// is nothing of a dataset in the folder.
    pub fn open(folder: &Folder, version: Option<&str>) -> Result<Option<Self>, Unreadable> {
        let (listing, unindexed) = (Listing::of(folder, version)?, Unindexed::new(folder));
        let mut indexes = listing.shards.iter().filter_map(|it| it.index.as_ref());
        let footer = |name: &str| {
            Ok(parquet_reader::open(folder, name)
                .map_err(unreadable(folder, name))?
                .schema()
                .clone())
        };
        let schema = match (indexes.next(), listing.shards.first(), listing.skipped.first()) {
            (Some(index), ..) | (_, None, Some(index)) => footer(index)?,
            (_, Some(shard), _) => {
                unindexed.schema(shard).map_err(unreadable(folder, &shard.name))?
            }
            _ => return Ok(None),
        };
        let is_own =
            |it: &&Arc<Field>| !ranges::holds_ranges(it) && ![KEY, SHARD].contains(&&**it.name());
        let mut fields: Vec<_> = schema.fields().iter().filter(is_own).cloned().collect();
        let key = schema.field_with_name(KEY).ok();
        let caption = key.and_then(|it| it.metadata().get(index::CAPTION_FROM)).cloned();
        let has_blobs = fields.iter().any(|field| holds_file_names(field));
        fields.extend([KEY, SHARD].map(|name| Field::new(name, DataType::Utf8, true).into()));
        let (folder, listed) = (folder.clone(), Schema::new(fields).into());
        Ok(has_blobs.then_some(Self { folder, listing, listed, unindexed, caption }))
    }

    /// Names these shards, so that those which are written later can be left out. It ends with a
    /// checksum of their names, their sizes and the first samples, which tells it from another folder's.
    pub fn version(&self) -> Result<String, Unreadable> {
        let (mut sum, shards) = (crc32fast::Hasher::new(), &self.listing.shards);
        let mut sizes = HashMap::new();
        if shards.iter().any(|shard| matches!(shard.container, Container::Tar | Container::Parquet))
        {
            sizes.extend(
                self.folder.sizes_in("").map_err(|it| unreadable(&self.folder, "")(it.cause))?,
            );
        }
        for shard in shards {
            sum.update(
                format!("{} {}\n", shard.stem, sizes.get(&shard.name).unwrap_or(&0)).as_bytes(),
            );
        }
        // Damage is for a read to report.
        let blobs: Vec<_> = self.blob_columns().map(|it| it.0.clone()).collect();
        let first = shards.first().and_then(|it| self.read_index(it.index.as_ref()?, &blobs).ok());
        let (batches, column) = (first.into_iter().flatten().map_while(Result::ok), blobs.first());
        let files = batches.flat_map(|rows| ranges::files_in(&rows, 0));
        for file in files.filter(|it| Some(it.column.name()) == column).take(FILES_IN_VERSION) {
            sum.update(
                format!("{} {}\n", file.name, file.range.and_then(|it| it.crc).unwrap_or(0))
                    .as_bytes(),
            );
        }
        Ok(format!("{},{:08x}", self.listing.last_stems(), sum.finalize()))
    }

    /// Its columns, the last of which are [`KEY`] and [`SHARD`]. A BLOB column holds [places](blobflow_blob::Place).
    pub fn schema(&self) -> SchemaRef {
        let field = |field: &Arc<Field>| match holds_file_names(field) {
            true => {
                Field::new(field.name(), arrays::with_elements(field, DataType::LargeBinary), true)
            }
            false => Field::new(field.name(), field.data_type().clone(), true),
        };
        Schema::new(self.listed.fields().iter().map(field).collect::<Vec<_>>()).into()
    }

    /// Each BLOB column's name, and that of its URL column or an empty one.
    pub fn blob_columns(&self) -> impl Iterator<Item = (&String, &String)> {
        self.listed
            .fields()
            .iter()
            .filter_map(|it| Some((it.name(), it.metadata().get(index::FILES_FROM)?)))
    }

    /// Whether a BLOB column's files may differ from the bytes that were served.
    pub fn is_transformed(&self, blob: &str) -> bool {
        let has_facts = self.listed.index_of(&side_column::name(blob, "original_width")).is_ok();
        let marks = self.listed.field_with_name(blob).map(Field::metadata).ok();
        marks.and_then(|it| it.get(index::TRANSFORMED)).map_or(has_facts, |it| it == "true")
    }

    pub fn shards(&self) -> usize {
        self.listing.shards.len()
    }

    pub fn parts(&self) -> usize {
        self.shards() + self.listing.skipped.len()
    }

    /// The name of the file or folder that holds a shard.
    pub fn shard_name(&self, shard: usize) -> &str {
        &self.listing.shards[shard].name
    }

    /// The first shard that an index lists and that is gone.
    pub fn first_gone(&self) -> Option<PathBuf> {
        let gone = self.listing.shards.iter().find(|it| it.container == Container::Gone)?;
        Some(self.folder.root().join(&gone.name))
    }

    /// The first shard of each gap in the numbers.
    pub fn left_out(&self) -> Vec<PathBuf> {
        self.listing.gaps().iter().map(|stem| self.folder.root().join(stem)).collect()
    }

    /// Checks what a part has around its BLOBs: a tar's headers and end, or a Parquet file's footer.
    pub fn check_frame(&self, part: usize) -> Result<(), Unreadable> {
        let Some(ShardFile { name, container, .. }) = self.listing.shards.get(part) else {
            return Ok(());
        };
        let checked = match container {
            Container::Tar => contents::of_tar(&self.folder, name, &mut |_, _, _| Ok(())),
            Container::Parquet => parquet_reader::open(&self.folder, name).map(drop),
            Container::Files => Ok(()),
            Container::Gone => Err("it is gone".into()),
        };
        checked.map_err(unreadable(&self.folder, name))
    }

    /// The file or folder that a place of this shard means.
    pub fn file(&self, shard: usize) -> RangeReader {
        self.folder.range_reader(self.shard_name(shard).trim_start_matches('.'))
    }

    /// How many samples a shard has. Only the index of an export, which lists no other rows, tells it at once.
    pub fn samples_in(
        self: &Arc<Self>,
        shard: usize,
        lists_every_row: bool,
    ) -> Result<u64, Unreadable> {
        let Some(index) = self.listing.shards[shard].index.as_ref().filter(|_| !lists_every_row)
        else {
            return self
                .read(shard, &[KEY.to_owned()], Reading::Samples)?
                .map(|rows| Ok(rows?.num_rows() as u64))
                .sum();
        };
        let file =
            parquet_reader::open(&self.folder, index).map_err(unreadable(&self.folder, index))?;
        Ok(file.metadata().file_metadata().num_rows().cast_unsigned())
    }

    /// These `columns` of a part.
    pub fn read(
        self: &Arc<Self>,
        part: usize,
        columns: &[String],
        reading: Reading,
    ) -> Result<Batches, Unreadable> {
        let shard = self.listing.shards.get(part);
        let index = shard
            .map_or_else(|| self.listing.skipped.get(part - self.shards()), |it| it.index.as_ref());
        let name = index.or(shard.map(|it| &it.name)).cloned().unwrap_or_default();
        let (fault, mut found) = (unreadable::<BoxError>(&self.folder, &name), None);
        let listed: Box<dyn Iterator<Item = Result<_, BoxError>> + Send> = match shard
            .filter(|_| index.is_none())
        {
            Some(shard) => {
                let (rows, ranges) = self.unindexed.rows(shard, &self.listed).map_err(&fault)?;
                found = Some(ranges);
                Box::new(rows.into_iter().map(Ok))
            }
            None => Box::new(self.read_index(&name, columns).map_err(&fault)?),
        };
        let (this, columns) = (self.clone(), columns.to_vec());
        Ok(Box::new(listed.map(move |rows| {
            let rows = rows.and_then(|it| {
                Ok(if reading == Reading::Samples { index::samples_in(&it)? } else { it })
            });
            let rows = rows.map_err(&fault)?;
            let column = |name: &String| this.column((part, reading), &rows, name, &mut found);
            let arrays = columns.iter().map(column).collect::<Result<Vec<_>, _>>()?;
            let columns = columns.iter().zip(arrays).map(|(name, array)| (name, array, true));
            RecordBatch::try_from_iter_with_nullable(columns).map_err(|it| fault(it.into()))
        })))
    }

    fn read_index(
        &self,
        name: &str,
        columns: &[String],
    ) -> Result<impl Iterator<Item = Result<RecordBatch, BoxError>> + use<>, BoxError> {
        let file = index::open_file(&self.folder, name)?;
        let is_needed = |field: &Field| {
            let is_for = |name: &String| {
                [name, &ranges::column_name(name), SideColumn::Size.field(name).name()]
                    .contains(&field.name())
            };
            holds_file_names(field) || columns.iter().any(is_for)
        };
        let needed = file.schema().fields().iter().enumerate().filter(|it| is_needed(it.1));
        let mask = ProjectionMask::roots(file.parquet_schema(), needed.map(|it| it.0));
        let widths = file.metadata().row_groups().iter().map(|group| {
            let size = |it: &parquet::file::metadata::ColumnChunkMetaData| {
                it.uncompressed_size().max(it.unencoded_byte_array_data_bytes().unwrap_or(0))
            };
            group.columns().iter().map(size).fold(0, i64::saturating_add) / group.num_rows().max(1)
        });
        let rows = (BATCH.0 / widths.fold(1, i64::max)).clamp(1, BATCH.1) as usize;
        Ok(file.with_projection(mask).with_batch_size(rows).build()?.map(|rows| Ok(rows?)))
    }
}
