//! Puts rows with the same or a near hash into groups, and chooses the row that each group keeps.

use std::io;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::DataType;
use blobflow_blob::takedown::Digest;
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::ColumnError;
use blobflow_columns::groups::{Groups, Hashed};
use blobflow_columns::order::derive_seed;
use blobflow_lists::{ValueHash, ValueIndex, ValueIndexBuilder};
use blobflow_runtime::CancellationToken;
use blobflow_table::StoredRows;

use super::Duplicates;
use crate::jobs::error::Error;

/// The names of the columns that a search reads and writes.
#[derive(Clone)]
pub(super) struct Columns {
    pub sha256: String,
    /// `None` unless near images are searched.
    pub phash: Option<String>,
    /// Pairs of a width and a height. The first that a row has counts.
    pub sides: Vec<[String; 2]>,
    pub group: String,
    pub duplicate: String,
}

/// What a row's BLOB is compared by.
#[derive(Clone, Copy)]
pub(super) enum Likeness {
    Body(Digest),
    Picture(u64),
}

impl Likeness {
    fn bits(self) -> u128 {
        match self {
            Self::Body(digest) => digest.0,
            Self::Picture(bits) => bits.into(),
        }
    }

    /// Stands for the row of this name while it has this BLOB.
    pub fn in_row(self, name: Digest) -> ValueHash {
        ValueHash::of_key([name.0, self.bits()].map(u128::to_le_bytes).as_flattened(), 0)
    }
}

/// All images of one plain colour have the same hash, but for its first bit.
fn is_plain(phash: u64) -> bool {
    phash << 1 == 0
}

impl Columns {
    pub fn hashes(&self) -> Vec<String> {
        self.phash.iter().chain([&self.sha256]).cloned().collect()
    }

    /// That of each row that has a hash.
    pub fn likenesses(&self, rows: &RecordBatch) -> Result<Vec<Option<Likeness>>, ColumnError> {
        let texts = |name: &String| {
            let texts = rows.column_by_name(name).map(|it| {
                it.as_string_opt::<i32>()
                    .ok_or_else(|| ColumnError::new(name, "it holds no text; rename it"))
            });
            texts.transpose()
        };
        let (bodies, pictures) =
            (texts(&self.sha256)?, self.phash.as_ref().map(texts).transpose()?.flatten());
        let of_row = |row| {
            let [body, picture] = [bodies, pictures]
                .map(|it| it.filter(|it| it.is_valid(row)).map(|it| it.value(row)));
            let picture = picture.and_then(|hex| u64::from_str_radix(hex, 16).ok());
            let picture = picture.filter(|bits| !is_plain(*bits) || body.is_none());
            picture.map(Likeness::Picture).or(body.map(|hex| Likeness::Body(Digest::of_hex(hex))))
        };
        Ok((0..rows.num_rows()).map(of_row).collect())
    }
}

/// The memory for each row, beside three indexes that take an eighth of the budget each.
pub(super) fn row_bytes(is_near: bool) -> u64 {
    if is_near { 28 } else { 20 }
}

/// Gathers the rows. Every method may block.
pub(super) struct Grouper {
    columns: Columns,
    has_key: bool,
    by_row: ValueIndexBuilder,
    by_body: ValueIndexBuilder,
    by_group: ValueIndexBuilder,
    pictures: Vec<Hashed>,
    /// For each row, its pixels and then a bit that is set if an earlier run kept it.
    ranks: Vec<u32>,
    /// For each row its earlier group, or the complement of the id that a group would get from it.
    ids: Vec<i64>,
    stop: CancellationToken,
}

/// Each row's group, and whether it is a duplicate.
pub(super) struct Grouped {
    by_row: ValueIndex,
    roots: Vec<u32>,
    /// For each root, its group's id and the row that it keeps.
    ids: Vec<i64>,
    kept: Vec<u32>,
}

fn hash_of_group(id: i64) -> ValueHash {
    ValueHash::of_key(&id.to_le_bytes(), 0)
}

impl Grouper {
    pub fn new(
        columns: Columns,
        has_key: bool,
        rows: usize,
        (memory, folder): (u64, &Path),
        stop: &CancellationToken,
    ) -> Self {
        let [by_row, by_body, by_group] =
            [(); 3].map(|()| ValueIndexBuilder::new(memory / 8, folder.into(), stop.clone()));
        let pictures = Vec::with_capacity(if columns.phash.is_some() { rows } else { 0 });
        let (ranks, ids) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        Self {
            columns,
            has_key,
            by_row,
            by_body,
            by_group,
            pictures,
            ranks,
            ids,
            stop: stop.clone(),
        }
    }

    pub fn push(
        &mut self,
        StoredRows { rows, names, are_current }: &StoredRows,
    ) -> Result<(), Error> {
        let numbers = |name: &String| {
            let cast = rows.column_by_name(name).map(|it| cast_strictly(it, &DataType::Int64));
            cast.transpose().map_err(ColumnError::at(name))
        };
        let number = |column: &Option<ArrayRef>, row| {
            column
                .as_ref()
                .filter(|it| it.is_valid(row))
                .map(|it| it.as_primitive::<Int64Type>().value(row))
        };
        let sides = self
            .columns
            .sides
            .iter()
            .map(|[width, height]| Ok([numbers(width)?, numbers(height)?]));
        let sides = sides.collect::<Result<Vec<_>, ColumnError>>()?;
        let (groups, duplicates) =
            (numbers(&self.columns.group)?, numbers(&self.columns.duplicate)?);
        for (row, likeness) in self.columns.likenesses(rows)?.into_iter().enumerate() {
            let Some(likeness) = likeness.filter(|_| are_current[row]) else { continue };
            let (own, name) = (self.ids.len() as u64, names[row]);
            let pixels = sides.iter().find_map(|[width, height]| {
                Some(number(width, row)?.saturating_mul(number(height, row)?))
            });
            let pixels = pixels.unwrap_or(0).clamp(0, i32::MAX.into()) as u32;
            self.ranks.push(pixels << 1 | u32::from(number(&duplicates, row) == Some(0)));
            let earlier = number(&groups, row).filter(|id| *id >= 0);
            let new = match self.has_key {
                true => derive_seed(name.0 as u64, likeness.bits() as u64) >> 1,
                false => name.0 as u64,
            };
            self.ids.push(earlier.unwrap_or(!new.cast_signed()));
            let mut index = || {
                self.by_row.insert(likeness.in_row(name), own)?;
                earlier.map_or(Ok(()), |id| self.by_group.insert(hash_of_group(id), own))?;
                match likeness {
                    Likeness::Body(digest) => {
                        self.by_body.insert(ValueHash::of_key(&digest.0.to_le_bytes(), 0), own)?
                    }
                    Likeness::Picture(bits) if is_plain(bits) => {}
                    Likeness::Picture(bits) => self.pictures.push(Hashed { bits, row: own as u32 }),
                }
                Ok(())
            };
            index().map_err(Error::Spill)?;
        }
        Ok(())
    }

    pub fn finish(self, distance: u32) -> io::Result<(Grouped, Duplicates)> {
        let Self { by_row, by_body, by_group, mut pictures, ranks, mut ids, stop, .. } = self;
        let (mut groups, by_group) = (Groups::new(ids.len() as u32), by_group.finish()?);
        for index in [&by_group, &by_body.finish()?] {
            for pair in index.repeats()? {
                let (first, repeat) = pair?;
                groups.join(first as u32, repeat as u32);
            }
        }
        groups.join_near(&mut pictures, distance, &stop).map_err(io::Error::other)?;
        drop(pictures);

        let (roots, mut kept) = (groups.into_roots(), Vec::from_iter(0..ids.len() as u32));
        let mut found = Duplicates { rows: ids.len() as u64, ..Duplicates::default() };
        for (row, root) in
            roots.iter().map(|root| *root as usize).enumerate().filter(|it| it.0 != it.1)
        {
            if ranks[row] > ranks[kept[root] as usize] {
                kept[root] = row as u32;
            }
            // Of earlier groups that are joined, that of the first row goes on.
            match (ids[root], ids[row]) {
                (..0, 0..) => ids[root] = ids[row],
                (0.., earlier @ 0..) => found.regrouped += u64::from(earlier != ids[root]),
                _ => {}
            }
        }
        let mut sizes = ranks;
        sizes.fill(0);
        roots.iter().for_each(|root| sizes[*root as usize] += 1);
        for (root, size) in sizes.into_iter().enumerate().filter(|it| it.1 > 0) {
            (found.groups, found.largest) = (found.groups + 1, found.largest.max(size.into()));
            if ids[root] < 0 {
                ids[root] = !ids[root];
                // An earlier group may have its id from this row, as that was then.
                while by_group.get(hash_of_group(ids[root]))?.is_some() {
                    ids[root] = (derive_seed(0, ids[root].cast_unsigned()) >> 1).cast_signed();
                }
            }
        }
        found.duplicates = found.rows - found.groups;
        Ok((Grouped { by_row: by_row.finish()?, roots, ids, kept }, found))
    }
}

impl Grouped {
    /// A row's group and whether it is a duplicate, unless its BLOB is another by now. It may block.
    pub fn get(&self, row: ValueHash) -> io::Result<Option<(i64, bool)>> {
        Ok(self.by_row.get(row)?.map(|row| {
            let root = self.roots[row as usize] as usize;
            (self.ids[root], u64::from(self.kept[root]) != row)
        }))
    }
}
