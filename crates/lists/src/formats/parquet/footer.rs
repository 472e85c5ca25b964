//! Reads a footer, and corrects the mistakes of old writers that other readers forgive.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{
    FileMetaData, FooterTail, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};
use parquet::file::reader::ChunkReader;

use super::thrift::hide_private_field;
use crate::error::{check_width, invalid};
use crate::finding::ListFile;

/// A file ends with its footer, the footer's length and four magic bytes.
const TAIL: u64 = 8;

/// Returns the footer, and its place in the file up to the end.
pub(super) fn read(file: &ListFile) -> io::Result<(ArrowReaderMetadata, Range<u64>)> {
    let (written, start) = decode(&file.open_chunks()?, file.stat.size).map_err(invalid)?;
    check_width(written.file_metadata().schema_descr().num_columns())?;
    let corrected = Arc::new(correct(written, start).map_err(invalid)?);
    let metadata = ArrowReaderMetadata::try_new(corrected, ArrowReaderOptions::new());
    Ok((metadata.map_err(invalid)?, start..file.stat.size))
}

fn damaged() -> ParquetError {
    ParquetError::General("the footer is damaged".to_owned())
}

fn decode(file: &impl ChunkReader, size: u64) -> Result<(ParquetMetaData, u64)> {
    let end = size.checked_sub(TAIL).ok_or_else(damaged)?;
    let tail = FooterTail::try_from(&file.get_bytes(end, TAIL as usize)?[..])?;
    if tail.is_encrypted_footer() {
        return Err(ParquetError::General("it is encrypted; save it without".to_owned()));
    }
    let start = end.checked_sub(tail.metadata_length() as u64).ok_or_else(damaged)?;
    let footer = file.get_bytes(start, tail.metadata_length())?;
    let metadata = ParquetMetaDataReader::decode_metadata(&footer).or_else(|error| {
        ParquetMetaDataReader::decode_metadata(&hide_private_field(&footer).ok_or(error)?)
    });
    Ok((metadata?, start))
}

fn correct(written: ParquetMetaData, footer_start: u64) -> Result<ParquetMetaData> {
    let about = written.file_metadata().clone();
    let mut groups = written.into_builder().take_row_groups();
    for chunk in groups.iter_mut().flat_map(RowGroupMetaData::columns_mut) {
        // No page can start at 0, where the magic bytes are. It stands for "no dictionary".
        if chunk.dictionary_page_offset() == Some(0) {
            *chunk = chunk.clone().into_builder().set_dictionary_page_offset(None).build()?;
        }
        let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
        if start < 0 || chunk.compressed_size() < 0 {
            return Err(damaged());
        }
    }
    // The first parquet-mr, which named no version, left a dictionary's header out of the size.
    if about.created_by() == Some("parquet-mr") {
        let mut end = footer_start;
        for chunk in groups.iter_mut().flat_map(RowGroupMetaData::columns_mut).rev() {
            let (start, length) = chunk.byte_range();
            let length = end.saturating_sub(start).max(length).cast_signed();
            *chunk = chunk.clone().into_builder().set_total_compressed_size(length).build()?;
            end = start;
        }
    }
    // Some writers leave the file's own count at 0.
    let rows = groups.iter().map(|group| group.num_rows().max(0)).fold(0, i64::saturating_add);
    let about = FileMetaData::new(
        about.version(),
        rows,
        about.created_by().map(str::to_owned),
        about.key_value_metadata().cloned(),
        about.schema_descr_ptr(),
        about.column_orders().cloned(),
    );
    Ok(ParquetMetaData::new(about, groups))
}
