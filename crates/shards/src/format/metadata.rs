//! The `metadata.jsonl` beside plain files.
//!
//! In a flat folder each shard leaves a piece of it, and the end of the input joins them. A piece
//! starts and ends with a line of `#` and the CRC-32 of all before that line.

use std::io::{self, BufRead, BufReader, Write};

use arrow_array::RecordBatch;
use arrow_schema::Field;
use blobflow_runtime::TaskError;
use blobflow_storage::{Folder, WholeFile};
use bytes::Bytes;
use crc32fast::Hasher;

use crate::error::ExportError;
use crate::format::layout::{Layout, METADATA};
use crate::{index, ranges};

/// Listed rows as Hugging Face `datasets` wants them. It loads the files in the column `file_name`,
/// and in each whose name ends in `_file_name` or `_file_names`.
pub(crate) fn lines(rows: &RecordBatch) -> Result<Bytes, TaskError> {
    let blob_columns = index::columns_of(rows).filter(|it| index::holds_file_names(&it.0)).count();
    let rename = |(field, values): (Field, _)| {
        let name = match (field.name(), index::holds_file_names(&field)) {
            (name, true) if field.data_type().is_nested() => format!("{name}_file_names"),
            (name, true) if blob_columns > 1 => format!("{name}_file_name"),
            (_, true) => "file_name".to_owned(),
            // The user's own column must not be taken for a path.
            (name, _) if name.trim_end_matches('s').ends_with("file_name") => format!("{name}_"),
            (name, _) => name.clone(),
        };
        (field.with_name(name), values)
    };
    index::json_lines(&index::columns_of(&ranges::without(rows)?).map(rename).collect::<Vec<_>>())
}

pub(crate) fn checksum_line(crc: &Hasher) -> String {
    format!("#{:08x}\n", crc.clone().finalize())
}

/// Joins the pieces of the first `shards` shards. It blocks.
pub(crate) fn join(folder: &Folder, layout: &Layout, shards: u64) -> Result<(), ExportError> {
    let unchanged = folder.if_unchanged(METADATA)?;
    // A newer run has gone on, and its file has more lines.
    if folder.has(&layout.last_file(shards))? {
        return Ok(());
    }
    let (mut file, path) = (unchanged.create(METADATA)?, folder.root().join(METADATA));
    for name in (0..shards).map(|number| layout.last_file(number)) {
        let damaged = |problem| ExportError::Damaged { path: folder.root().join(&name), problem };
        let size = folder.size_of(&name)?.ok_or_else(|| damaged("is gone"))?;
        let is_whole = copy_piece(BufReader::new(folder.open(&name, size)?), &mut file);
        if !is_whole.map_err(ExportError::output(&path))? {
            return Err(damaged("is damaged"));
        }
    }
    Ok(file.finish()?)
}

/// Returns whether the piece is whole. Those of earlier releases have no checksums.
fn copy_piece(mut piece: impl BufRead, to: &mut impl Write) -> io::Result<bool> {
    let (mut line, mut crc, mut checksums, mut has_line) = (Vec::new(), Hasher::new(), 0, false);
    while piece.read_until(b'\n', &mut line)? > 0 {
        match &line[..] {
            [b'{', .., b'}', b'\n'] => to.write_all(&line)?,
            other if other == checksum_line(&crc).as_bytes() => checksums += 1,
            _ => return Ok(false),
        }
        crc.update(&line);
        line.clear();
        has_line = true;
    }
    Ok(has_line && checksums != 1)
}

/// Calls `stays` with each line's key. With `rewrites`, the file loses the lines for which that is false.
pub(crate) fn filter(
    folder: &Folder,
    name: &str,
    rewrites: bool,
    mut stays: impl FnMut(&str) -> bool,
) -> Result<(), ExportError> {
    #[derive(serde::Deserialize)]
    struct Line {
        #[serde(rename = "__key__")]
        key: String,
    }
    let unchanged = folder.if_unchanged(name)?;
    let Some(size) = folder.size_of(name)? else { return Ok(()) };
    let (mut file, path) =
        (rewrites.then(|| unchanged.create(name)).transpose()?, folder.root().join(name));
    let mut crc = Hasher::new();
    for line in BufReader::new(folder.open(name, size)?).lines() {
        let line = match line.map_err(ExportError::output(&path))? {
            checksum if checksum.starts_with('#') => checksum_line(&crc),
            line => match serde_json::from_str::<Line>(&line) {
                Ok(Line { key }) if stays(&key) => line + "\n",
                Ok(_) => continue,
                Err(_) => return Err(ExportError::Damaged { path, problem: "is damaged" }),
            },
        };
        crc.update(line.as_bytes());
        file.iter_mut()
            .try_for_each(|it| it.write_all(line.as_bytes()))
            .map_err(ExportError::output(&path))?;
    }
    Ok(file.map_or(Ok(()), WholeFile::finish)?)
}
