use ::parquet::basic::{Compression, Encoding};
use ::parquet::data_type::{ByteArrayType, Int96, Int96Type};
use ::parquet::file::metadata::{
    ColumnChunkMetaData, ColumnChunkMetaDataBuilder, ParquetMetaDataReader, ParquetMetaDataWriter,
};
use ::parquet::file::properties::{EnabledStatistics, WriterPropertiesBuilder};
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;
use arrow_array::types::Int32Type;
use arrow_array::{DictionaryArray, ListArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field};

use super::*;

/// As Spark writes it, with no Arrow schema. Each row group is days since 1970 and nanoseconds.
fn int96_file(groups: &[&[(i32, u64)]]) -> Vec<u8> {
    let schema =
        "message m { required binary url (UTF8); required group at { required int96 t; } }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    for times in groups {
        let int96 = |&(days, nanos): &(i32, u64)| {
            Int96::from(vec![nanos as u32, (nanos >> 32) as u32, (days + 2_440_588) as u32])
        };
        let (urls, times) =
            (vec!["u".into(); times.len()], Vec::from_iter(times.iter().map(int96)));
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&urls, None, None).unwrap();
        column.close().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int96Type>().write_batch(&times, None, None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

#[tokio::test]
async fn int96_keeps_far_dates_or_nanoseconds_and_never_wraps() {
    const NEVER: (i32, u64) = (2_932_896, 86_399_999_999_999);
    const YEAR_1: (i32, u64) = (-719_162, 0);
    let folder = Folder::new();
    let times = async |groups: &[&[_]]| read(folder.list("a.parquet", int96_file(groups))).await;
    let row = |time| format!("u|{{t: {time}}}");
    let far = ["1970-01-01T00:00:00.000001", "9999-12-31T23:59:59.999999", "0001-01-01T00:00:00"];
    assert_eq!(times(&[&[(0, 1000)], &[NEVER, YEAR_1]]).await.unwrap(), far.map(row));
    let fine = ["1970-01-01T00:00:00.000000001", "1970-01-02T00:00:00"];
    assert_eq!(times(&[&[(0, 1)], &[(1, 0)]]).await.unwrap(), fine.map(row));
    assert_refused(times(&[&[(0, 1), NEVER]]).await, &["a.parquet", "at.t", "microseconds"]);
    assert_refused(times(&[&[(0, 1)], &[NEVER]]).await, &["a.parquet", "\"at\""]);
    assert_refused(times(&[&[NEVER], &[(0, 1)]]).await, &["a.parquet", "\"at\""]);
}

#[tokio::test]
async fn categories_may_have_another_index_type_in_any_file() {
    let categories = |count, keys: DataType| {
        let names: ArrayRef = Arc::new(StringArray::from_iter_values(expected(count)));
        let kind = DataType::Dictionary(keys.into(), DataType::Utf8.into());
        parquet_of(vec![("url", arrow_cast::cast(&names, &kind).unwrap())], count)
    };
    for narrow_files in [1, SAMPLE_FILES] {
        let folder = Folder::new();
        for n in 0..narrow_files {
            folder.write(&format!("{n:02}.parquet"), categories(1, DataType::Int8));
        }
        folder.write("z.parquet", categories(300, DataType::Int16));
        assert_eq!(read(folder.all()).await.unwrap()[narrow_files..], expected(300));
    }
}

fn written(url: ArrayRef, properties: WriterPropertiesBuilder) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter([("url", url)]).unwrap();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn with_footer_changed(
    file: &[u8],
    change: impl Fn(ColumnChunkMetaDataBuilder, &ColumnChunkMetaData) -> ColumnChunkMetaDataBuilder,
) -> Vec<u8> {
    let footer = ParquetMetaDataReader::decode_metadata(&file[footer_start(file)..]);
    let mut footer = footer.unwrap().into_builder();
    let mut groups = footer.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        *chunk = change(chunk.clone().into_builder(), chunk).build().unwrap();
    }
    let mut rewritten = file[..footer_start(file)].to_vec();
    let footer = footer.set_row_groups(groups).build();
    ParquetMetaDataWriter::new(&mut rewritten, &footer).finish().unwrap();
    rewritten
}

/// Replaces the first `old` in the footer.
fn with_footer_bytes(file: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let (data, footer) = file[..file.len() - 8].split_at(footer_start(file));
    let at = memchr::memmem::find(footer, old).unwrap();
    let footer = [&footer[..at], new, &footer[at + old.len()..]].concat();
    [data, &footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

fn footer_start(file: &[u8]) -> usize {
    let length = u32::from_le_bytes(file[file.len() - 8..][..4].try_into().unwrap());
    file.len() - 8 - length as usize
}

#[tokio::test]
async fn footers_of_old_writers_are_forgiven() {
    let urls = Arc::new(StringArray::from_iter_values(expected(6)));
    let plain = written(urls.clone(), compact().set_dictionary_enabled(false));
    let at_zero = with_footer_changed(&plain, |chunk, _| chunk.set_dictionary_page_offset(Some(0)));

    // In Thrift: the file's count of rows, which is 6, and the start of its list of row groups.
    let uncounted = with_footer_bytes(&plain, &[0x16, 12, 0x19], &[0x16, 0, 0x19]);

    // Fields 14 and 15 as two integers, of which the second becomes a list of one struct.
    let marked = with_footer_changed(&plain, |chunk, _| {
        chunk.set_bloom_filter_offset(Some(55)).set_bloom_filter_length(Some(55))
    });
    let private = with_footer_bytes(&marked, &[110, 0x15, 110], &[110, 0x19, 0x1c, 0x26, 44, 0]);

    let unversioned = compact().set_created_by("parquet-mr".into()).set_offset_index_disabled(true);
    let short = with_footer_changed(&written(urls, unversioned), |chunk, old| {
        chunk.set_total_compressed_size(old.compressed_size() - 14)
    });
    let folder = Folder::new();
    for (name, file) in
        [("at-zero", at_zero), ("uncounted", uncounted), ("private", private), ("short", short)]
    {
        assert_eq!(read(folder.list(name, file)).await, Ok(expected(6)), "{name}");
    }
}

/// `count` times one value of 100 KB.
fn repeated(count: usize) -> ArrayRef {
    let value = Arc::new(StringArray::from(vec!["x".repeat(100_000)]));
    Arc::new(DictionaryArray::<Int32Type>::new(vec![0; count].into(), value))
}

fn in_lists(items: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Arc::new(ListArray::new(item, OffsetBuffer::from_lengths(lengths), items, None))
}

fn compact() -> WriterPropertiesBuilder {
    let properties = WriterProperties::builder().set_statistics_enabled(EnabledStatistics::None);
    properties.set_compression(Compression::ZSTD(Default::default()))
}

#[tokio::test]
async fn rows_that_share_a_large_value_come_in_small_batches() {
    let (folder, categorical) = (Folder::new(), repeated(200));
    let text = arrow_cast::cast(&categorical, &DataType::Utf8).unwrap();
    let delta = compact().set_dictionary_enabled(false).set_encoding(Encoding::DELTA_BYTE_ARRAY);
    for (column, properties) in [
        (text.clone(), compact()),
        (categorical, compact()),
        (in_lists(text.clone(), [1; 200]), compact()),
        (text, delta),
    ] {
        let kind = column.data_type().clone();
        // Few writers record the size of a column's values.
        let file = with_footer_changed(&written(column, properties), |chunk, _| {
            chunk.set_unencoded_byte_array_data_bytes(None)
        });
        let files = folder.list("a.parquet", file);
        let (mut reading, mut rows) = (Reading::open(files, None).await.unwrap(), 0);
        while let Some(batches) = reading.files.next().await.unwrap() {
            let (count, bytes) = (batches[0].num_rows(), batches[0].get_array_memory_size());
            assert!(count <= 11 && bytes < 2 * BATCH_BYTES, "{kind}: {count} rows, {bytes} bytes");
            rows += count;
        }
        assert_eq!(rows, 200);
    }
}

#[tokio::test]
async fn a_row_that_repeats_a_value_past_the_limit_is_a_bad_record() {
    let folder = Folder::new();
    let file = written(in_lists(repeated(702), [1, 700, 1]), compact());
    assert_refused(read(folder.list("a.parquet", file)).await, &["a.parquet, row 2", "64 MiB"]);
    assert_eq!(read(folder.all().bad_records(folder.path("bad"))).await.unwrap().len(), 2);
}
