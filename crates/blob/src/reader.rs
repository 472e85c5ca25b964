//! Reads any row of a `.blob` file.

use std::io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::BlobError::Corrupt;
use super::{
    ARRAY_MAGIC, BlobError, BlobValue, Layout, MAP_MAGIC, NULL, PLACEHOLDER, RECORD_MAGIC,
    RECORD_TRAILER, RecordCheck, VERSION, index,
};

const MAGIC_SIZE: u64 = RECORD_MAGIC.len() as u64;
/// The size of the file's footer, which holds the index size (4 bytes) and the version (1).
const FOOTER: u64 = 5;
/// The size of an ARRAY's or MAP's header: magic (4 bytes), version (1) and element count (4).
const COLLECTION_HEADER: u64 = 9;

/// Reads a `.blob` file in any order. The [module's example](super) uses one.
///
/// Every size stored in the file is checked against the file's length before anything is allocated,
/// so a damaged file cannot exhaust memory.
#[derive(Debug)]
pub struct BlobFileReader<R> {
    input: R,
    /// For each row, its record's offset and length. The length may be `NULL` or `PLACEHOLDER`.
    records: Vec<(u64, i64)>,
}

impl<R: Read + Seek> BlobFileReader<R> {
    /// Reads and checks the index.
    pub fn open(mut input: R) -> Result<Self, BlobError> {
        let size = input.seek(SeekFrom::End(0))?;
        let mut rest = 0..size;
        let mut footer = read(&mut input, split_end(&mut rest, FOOTER)?)?;
        let index_size = footer.get_u32_le();
        if footer.get_u8() != VERSION {
            return Err(Corrupt("the file does not end in a known version"));
        }
        let lengths = index::decode(&read(&mut input, split_end(&mut rest, index_size.into())?)?)?;
        let mut records = Vec::with_capacity(lengths.len());
        for length in lengths {
            records.push((rest.start, length));
            match length {
                NULL | PLACEHOLDER => {}
                16.. => _ = split_start(&mut rest, length.cast_unsigned())?,
                _ => return Err(Corrupt("the index holds an impossible length")),
            }
        }
        expect_used_up(&rest)?;
        Ok(Self { input, records })
    }

    /// How many rows the file has.
    pub fn rows(&self) -> usize {
        self.records.len()
    }

    /// Reads a row's value and checks its CRC.
    pub fn read(&mut self, row: usize, layout: Layout) -> Result<BlobValue, BlobError> {
        let record = match self.record(row)? {
            BlobValue::Scalar(record) => read(&mut self.input, record)?,
            marker => return Ok(marker.filter_map(|_, _| None)),
        };
        let whole = 0..record.len() as u64;
        RecordCheck::whole(&record)?;
        let ranges = locate(&mut Cursor::new(&record), whole, layout)?;
        Ok(ranges.map(|range| record.slice(range.start as usize..range.end as usize)))
    }

    /// Finds where a row's elements lie in the file. It reads no payload, and so checks no CRC.
    pub fn locate(
        &mut self,
        row: usize,
        layout: Layout,
    ) -> Result<BlobValue<Range<u64>>, BlobError> {
        match self.record(row)? {
            BlobValue::Scalar(record) => locate(&mut self.input, record, layout),
            marker => Ok(marker),
        }
    }

    /// Checks every record's CRC and inner indexes, in constant memory.
    pub fn verify(&mut self, layout: Layout) -> Result<(), BlobError> {
        self.input.rewind()?;
        let mut records = BufReader::with_capacity(1 << 20, &mut self.input);
        for length in self.records.iter().filter_map(|it| u64::try_from(it.1).ok()) {
            check_record(&mut records, length)?;
        }
        (0..self.rows()).try_for_each(|row| self.locate(row, layout).map(drop))
    }

    /// Returns the byte range of the row's whole record as a `Scalar`, or else `Null` or
    /// `Placeholder`.
    #[doc(hidden)]
    pub fn record(&self, row: usize) -> Result<BlobValue<Range<u64>>, BlobError> {
        Ok(match *self.records.get(row).ok_or(BlobError::NoSuchRow(row))? {
            (_, NULL) => BlobValue::Null,
            (_, PLACEHOLDER) => BlobValue::Placeholder,
            (start, length) => BlobValue::Scalar(start..start + length.cast_unsigned()),
        })
    }
}

fn check_record(input: &mut impl BufRead, length: u64) -> Result<(), BlobError> {
    let (mut check, mut record) = (RecordCheck::new(length), input.take(length));
    while let chunk @ [_, ..] = record.fill_buf()? {
        let count = chunk.len();
        check.update(chunk);
        record.consume(count);
    }
    check.finish()
}

fn locate(
    input: &mut (impl Read + Seek),
    record: Range<u64>,
    layout: Layout,
) -> Result<BlobValue<Range<u64>>, BlobError> {
    let mut rest = record.start + MAGIC_SIZE..record.end - RECORD_TRAILER;
    let (magic, index_count) = match layout {
        Layout::Scalar => return Ok(BlobValue::Scalar(rest)),
        Layout::Array => (ARRAY_MAGIC, 1),
        Layout::Map => (MAP_MAGIC, 2),
    };
    let mut header = read(input, split_start(&mut rest, COLLECTION_HEADER)?)?;
    if header.split_to(4) != magic.as_slice() || header.get_u8() != VERSION {
        return Err(Corrupt("a record is not of the column's layout"));
    }
    let count = header.get_u32_le() as usize;
    let mut sizes = read(input, split_end(&mut rest, 4 * index_count)?)?;
    let sizes: Vec<u64> = (0..index_count).map(|_| sizes.get_u32_le().into()).collect();
    let mut indexes = read(input, split_end(&mut rest, sizes.iter().sum())?)?;

    let mut groups = Vec::new();
    for size in sizes {
        let lengths = index::decode(&indexes.split_to(size as usize))?;
        if lengths.len() != count {
            return Err(Corrupt("a collection's index does not match its count"));
        }
        let ranges = lengths.into_iter().map(|length| {
            (length != NULL).then(|| split_start(&mut rest, length.cast_unsigned())).transpose()
        });
        groups.push(ranges.collect::<Result<Vec<_>, _>>()?);
    }
    expect_used_up(&rest)?;
    let values = groups.pop().unwrap_or_default();
    let Some(keys) = groups.pop() else { return Ok(BlobValue::Array(values)) };

    let start = record.start + MAGIC_SIZE + COLLECTION_HEADER;
    let mut all = read(input, start..keys.iter().flatten().last().map_or(start, |key| key.end))?;
    let keys = keys.into_iter().map(|key| key.map(|it| all.split_to((it.end - it.start) as usize)));
    Ok(BlobValue::Map(keys.zip(values).collect()))
}

fn read(input: &mut (impl Read + Seek), range: Range<u64>) -> Result<Bytes, BlobError> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    input.seek(SeekFrom::Start(range.start))?;
    input.read_exact(&mut bytes)?;
    Ok(bytes.into())
}

fn expect_room(rest: &Range<u64>, length: u64) -> Result<(), BlobError> {
    let fits = length <= rest.end - rest.start;
    fits.then_some(()).ok_or(Corrupt("a stored size is larger than what holds it"))
}

fn split_start(rest: &mut Range<u64>, length: u64) -> Result<Range<u64>, BlobError> {
    expect_room(rest, length)?;
    rest.start += length;
    Ok(rest.start - length..rest.start)
}

fn split_end(rest: &mut Range<u64>, length: u64) -> Result<Range<u64>, BlobError> {
    expect_room(rest, length)?;
    rest.end -= length;
    Ok(rest.end..rest.end + length)
}

fn expect_used_up(rest: &Range<u64>) -> Result<(), BlobError> {
    rest.is_empty().then_some(()).ok_or(Corrupt("some bytes belong to no index entry"))
}
