//! Finds where each file lies in a shard, and copies a tar without some. Everything here blocks.

use std::fs::File;
use std::io::{self, Read, Write};

use blobflow_runtime::BoxError;
use blobflow_storage::Folder;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ParquetMetaData;

use super::parquet_shard::bytes_path;
use crate::ranges::{FileRange, ListedFile, Ranges};

/// Two empty blocks end a tar archive.
const TAR_END: u64 = 1024;

/// Gets a member's name, its range and a reader of its bytes.
pub(crate) type Visit<'a> =
    dyn FnMut(String, FileRange, &mut dyn Read) -> Result<(), BoxError> + 'a;

/// Visits each member of the tar `name`. In a local one it skips the bytes that are not read.
pub(crate) fn of_tar(folder: &Folder, name: &str, visit: &mut Visit) -> Result<(), BoxError> {
    let size = folder.size_of(name).map_err(|it| it.cause)?.ok_or("it is gone")?;
    let end = match folder.is_remote() {
        true => members(
            tar::Archive::new(folder.open(name, size).map_err(|it| it.cause)?).entries()?,
            visit,
        ),
        false => members(
            tar::Archive::new(File::open(folder.root().join(name))?).entries_with_seek()?,
            visit,
        ),
    };
    if end?.saturating_add(TAR_END) > size { Err("it is cut short".into()) } else { Ok(()) }
}

/// Returns where the last one ends.
fn members(all: tar::Entries<impl Read>, visit: &mut Visit) -> Result<u64, BoxError> {
    let mut end = 0;
    for member in all {
        let mut member = member?;
        let range =
            FileRange { offset: member.raw_file_position(), size: member.size(), crc: None };
        end = range.offset.saturating_add(range.size);
        visit(String::from_utf8_lossy(&member.path_bytes()).into_owned(), range, &mut member)?;
    }
    Ok(end)
}

/// Copies the members of a tar archive for whose names `stays` is true.
pub(crate) fn copy_tar(
    archive: impl Read,
    to: impl Write,
    stays: impl Fn(&str) -> bool,
) -> io::Result<()> {
    let (mut archive, mut copy) = (tar::Archive::new(archive), tar::Builder::new(to));
    for member in archive.entries()? {
        let member = member?;
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        if stays(&name) {
            copy.append_data(&mut member.header().clone(), name, member)?;
        }
    }
    // A draft's last checksum is at its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    copy.finish()
}

/// The ranges of all the `files` of a Parquet shard, from their sizes. `None` if the file does not
/// hold them as blobflow writes them.
///
/// A plain page ends with its values, each after four bytes of length. So they can be counted back
/// from the page's end, and no page has to be read.
pub(crate) fn of_parquet(footer: &ParquetMetaData, files: &[ListedFile]) -> Option<Ranges> {
    let mut columns: Vec<_> = files.iter().map(|file| &file.column).collect();
    columns.sort_by_key(|column| column.name());
    columns.dedup_by_key(|column| column.name());
    let mut ranges = Ranges::new();
    for column in columns {
        let (path, leaves) = (bytes_path(column), footer.file_metadata().schema_descr().columns());
        let leaf = leaves.iter().position(|leaf| *leaf.path() == path)?;
        // The first row of each page, and its end in the file.
        let (mut pages, mut first_row) = (Vec::new(), 0);
        for (group, index) in footer.row_groups().iter().zip(footer.offset_index()?) {
            let chunk = group.columns().get(leaf)?;
            let is_plain =
                chunk.encodings().all(|it| matches!(it, Encoding::PLAIN | Encoding::RLE));
            if !is_plain || chunk.compression() != Compression::UNCOMPRESSED {
                return None;
            }
            for page in index.get(leaf)?.page_locations() {
                let end = page.offset.checked_add(page.compressed_page_size.into())?;
                pages.push((
                    (first_row + page.first_row_index).cast_unsigned(),
                    end.cast_unsigned(),
                ));
            }
            first_row += group.num_rows();
        }
        for file in files.iter().rev().filter(|file| file.column.name() == column.name()) {
            while pages.pop_if(|page| page.0 > file.row).is_some() {}
            let (end, range) = (&mut pages.last_mut()?.1, file.range?);
            let offset = end.checked_sub(range.size)?;
            *end = offset.checked_sub(4)?;
            ranges.insert(file.name.clone(), FileRange { offset, ..range });
        }
    }
    Some(ranges)
}
