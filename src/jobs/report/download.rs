//! Reads a download for a report: its index files, and the first bodies of some of its shards.
//!
//! A tar has no table of contents, so a body in the middle of one cannot be reached cheaply.
//! Everything here blocks.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Component, Path};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_schema::ArrowError;
use blobflow_blob::arrays;
use blobflow_shards::format::layout::INDEX_FOLDER;
use blobflow_shards::index::{FILES_FROM, SHARD};
use blobflow_storage::Folder;
use bytes::Bytes;
use parquet::file::reader::Length;

use super::bodies::Body;
use super::columns::{Columns, Label};
use super::counts::Counts;
use super::shard_file::{ShardFile, unreadable, with_columns};
use super::{Findings, LARGEST_BODY, ReportSettings, SAMPLE_BYTES, shuffled};
use crate::jobs::error::Error;

/// Bodies are taken from about this many shards, or from all if there are fewer.
const SAMPLED_SHARDS: usize = 16;

/// The bodies to read: for each shard, the labels by file name.
type Picks = BTreeMap<String, HashMap<String, Label>>;

/// What one index file may still add to the sample.
struct Allowance {
    bodies: usize,
    bytes: u64,
}

pub(super) fn survey(folder: &Folder, settings: &ReportSettings) -> Result<Findings, Error> {
    let indexes = shuffled(index_files(folder)?);
    let no_download = || Error::NoDownload(folder.root().display().to_string());
    let first = ShardFile::open_parquet(folder, indexes.first().ok_or_else(no_download)?)?;
    let fields = first.schema().fields().iter();
    let blobs =
        fields.filter_map(|it| Some((it.name().clone(), it.metadata().get(FILES_FROM)?.clone())));
    let blobs: Vec<_> = blobs.collect();
    if blobs.is_empty() {
        return Err(no_download());
    }
    let columns = Columns::choose(first.schema(), blobs, settings)?;

    let (mut counts, mut picks) = (Counts::default(), Picks::new());
    let mut left = Allowance { bodies: settings.max_bodies, bytes: SAMPLE_BYTES };
    let (mut opened, mut listed_rows) = (0, 0);
    while let Some(name) = indexes.get(opened).filter(|_| counts.rows < settings.max_rows) {
        let index = ShardFile::open_parquet(folder, name)?;
        listed_rows += index.metadata().file_metadata().num_rows().cast_unsigned();
        // What a shard leaves of its share goes to those after it.
        let shares = SAMPLED_SHARDS.min(indexes.len()).saturating_sub(opened).max(1);
        let mut share = left.split_off(shares);
        let index =
            with_columns(index, |name| name == SHARD || columns.names().any(|it| it == name));
        let index = index.with_limit((settings.max_rows - counts.rows) as usize).build();
        for rows in index.map_err(unreadable(folder, name))? {
            let rows = rows.map_err(unreadable(folder, name))?;
            counts.add_rows(&rows, &columns)?;
            add_bodies(&rows, &columns, &mut counts, &mut picks, &mut share)?;
        }
        left = Allowance { bodies: left.bodies + share.bodies, bytes: left.bytes + share.bytes };
        opened += 1;
    }

    let mut bodies = Vec::new();
    for (shard, mut labels) in picks {
        let mut names: Vec<_> = labels.keys().cloned().collect();
        names.sort();
        read_shard(folder, &shard, &columns.blob, &names, &mut |name, bytes| {
            let label = labels.remove(name).unwrap_or_default();
            bodies.push(Body::examine(bytes, label, settings)?);
            Ok(())
        })?;
    }
    Ok(Findings {
        title: folder.root().display().to_string(),
        subtitle: format!("Download, column {}", columns.blob),
        total_rows: listed_rows.saturating_mul(indexes.len() as u64) / opened as u64,
        counts,
        bodies: shuffled(bodies),
    })
}

impl Allowance {
    /// Takes one of `shares` even shares.
    fn split_off(&mut self, shares: usize) -> Self {
        let share =
            Self { bodies: self.bodies.div_ceil(shares), bytes: self.bytes / shares as u64 };
        *self = Self { bodies: self.bodies - share.bodies, bytes: self.bytes - share.bytes };
        share
    }
}

fn index_files(folder: &Folder) -> Result<Vec<String>, Error> {
    for subfolder in [INDEX_FOLDER, ""] {
        let mut names =
            folder.list(subfolder).map_err(|it| unreadable(folder, subfolder)(it.cause))?;
        names.retain(|name| name.ends_with(".parquet") && !name.starts_with('.'));
        if !names.is_empty() {
            return Ok(names.iter().map(|name| in_folder(subfolder, name)).collect());
        }
    }
    Ok(Vec::new())
}

fn in_folder(subfolder: &str, name: &str) -> String {
    if matches!(subfolder, "" | ".") { name.to_owned() } else { format!("{subfolder}/{name}") }
}

fn add_bodies(
    rows: &RecordBatch,
    columns: &Columns,
    counts: &mut Counts,
    picks: &mut Picks,
    allowance: &mut Allowance,
) -> Result<(), ArrowError> {
    let column = |name: &str| rows.schema_ref().index_of(name).map(|at| rows.column(at));
    let (files, sizes) = (column(&columns.blob)?, column(&columns.size)?);
    let (Some(all_files), Some(sizes), Some(shards)) = (
        arrays::elements(files).as_string_opt::<i32>(),
        sizes.as_primitive_opt::<Int64Type>(),
        column(SHARD)?.as_string_opt::<i32>(),
    ) else {
        return Err(ArrowError::SchemaError("an index file's columns have other types".into()));
    };
    for row in 0..rows.num_rows() {
        let files: Vec<_> = arrays::positions(files, row)?.elements().copied().collect();
        for (nth, file) in files.iter().enumerate() {
            let (shard, file) = (shards.value(row), all_files.value(*file));
            // The index has one size for a whole collection, so its elements count as equal.
            let size = (sizes.value(row).cast_unsigned() + nth as u64) / files.len() as u64;
            counts.add_object(size);
            if allowance.bodies == 0 || !is_plain_name(shard) || !is_plain_name(file) {
                continue;
            }
            // A body that is too large to examine still has to be read past.
            allowance.bytes = allowance.bytes.saturating_sub(size);
            if allowance.bytes > 0 && size <= LARGEST_BODY {
                allowance.bodies -= 1;
                let label = columns.label(rows, row, columns.position_of_file(rows, row, nth)?)?;
                picks.entry(shard.to_owned()).or_default().insert(file.to_owned(), label);
            }
        }
    }
    Ok(())
}

/// An index file is data, so a name in it must not lead out of the download's folder.
fn is_plain_name(name: &str) -> bool {
    Path::new(name).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
}

type Found<'a> = dyn FnMut(&str, Bytes) -> Result<(), Error> + 'a;

/// Calls `found` with each of the sorted `names` that the shard holds.
fn read_shard(
    folder: &Folder,
    shard: &str,
    blob: &str,
    names: &[String],
    found: &mut Found,
) -> Result<(), Error> {
    match shard.rsplit_once('.') {
        Some((_, "tar")) => read_tar(folder, shard, names, found),
        Some((_, "parquet")) => read_parquet(folder, shard, blob, names, found),
        _ => names.iter().try_for_each(|name| {
            let path = in_folder(shard, name);
            let bytes = ShardFile::open(folder, &path)?.read_at(0, LARGEST_BODY);
            found(name, bytes.map_err(unreadable(folder, &path))?)
        }),
    }
}

fn read_tar(
    folder: &Folder,
    shard: &str,
    names: &[String],
    found: &mut Found,
) -> Result<(), Error> {
    let (fault, size) = (unreadable(folder, shard), ShardFile::open(folder, shard)?.len());
    let mut archive = tar::Archive::new(folder.open(shard, size).map_err(|it| fault(it.cause))?);
    let (mut members, mut missing) = (archive.entries().map_err(&fault)?, names.len());
    while missing > 0
        && let Some(member) = members.next().transpose().map_err(&fault)?
    {
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        if names.binary_search(&name).is_ok() {
            let mut bytes = Vec::new();
            member.take(LARGEST_BODY).read_to_end(&mut bytes).map_err(&fault)?;
            found(&name, bytes.into())?;
            missing -= 1;
        }
    }
    Ok(())
}

/// A BLOB there is a struct of `bytes` and `path`, or a list of those.
fn read_parquet(
    folder: &Folder,
    shard: &str,
    blob: &str,
    names: &[String],
    found: &mut Found,
) -> Result<(), Error> {
    let reader = with_columns(ShardFile::open_parquet(folder, shard)?, |name| name == blob);
    // A large row has a group of its own, which would be read whole.
    let groups = reader.metadata().row_groups().iter().enumerate();
    let groups = groups.filter(|it| it.1.total_byte_size() <= 2 * LARGEST_BODY as i64);
    let groups = groups.map(|it| it.0).collect();
    let mut batches = reader
        .with_row_groups(groups)
        .with_batch_size(1)
        .build()
        .map_err(unreadable(folder, shard))?;
    let mut missing = names.len();
    while missing > 0
        && let Some(rows) = batches.next().transpose().map_err(unreadable(folder, shard))?
    {
        let files = rows.columns().first().and_then(|it| arrays::elements(it).as_struct_opt());
        let paths = files.and_then(|it| it.column_by_name("path")?.as_string_opt::<i32>());
        let contents = files.and_then(|it| it.column_by_name("bytes")?.as_binary_opt::<i32>());
        for file in paths.into_iter().flatten().zip(contents.into_iter().flatten()) {
            if let (Some(name), Some(bytes)) = file
                && names.binary_search_by(|it| it.as_str().cmp(name)).is_ok()
            {
                found(name, Bytes::copy_from_slice(bytes))?;
                missing = missing.saturating_sub(1);
            }
        }
    }
    Ok(())
}
