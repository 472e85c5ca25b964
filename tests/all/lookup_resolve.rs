//! Descriptors turned into bytes.

use std::fs;

use arrow_array::RecordBatch;
use blobflow::blob::Descriptor;
use blobflow::lookup::{LookupJoin, ReadError, ResolveError, Resolver};
use blobflow::runtime::JobError;
use blobflow::source::{Iter, TableSource};
use futures::TryStreamExt;

use crate::lookup_support::*;

async fn resolve(
    warehouse: &Warehouse,
    resolver: &Resolver,
    input: Vec<RecordBatch>,
) -> Result<Vec<RecordBatch>, JobError> {
    let job = warehouse.job();
    let rows = job.source("rows", Iter::new(input));
    let resolver = resolver.clone();
    run(job, rows.apply("resolve", move || resolver.operator(["image", "frames", "sizes"]))).await
}

async fn descriptors(warehouse: &Warehouse) -> Vec<RecordBatch> {
    let source = TableSource::new(warehouse.table.clone()).blob_as_descriptor(true);
    warehouse.read(source).await.unwrap()
}

/// A warehouse that also holds a file with these bytes, and that file's path.
async fn with_file(bytes: &[u8]) -> (Warehouse, Resolver, String) {
    let warehouse = Warehouse::new();
    warehouse.write(0..1, "a").await;
    let path = format!("{}/a b%20.bin", warehouse.table.location());
    fs::write(&path, bytes).unwrap();
    let resolver = Resolver::open(&warehouse.table).await.unwrap();
    (warehouse, resolver, path)
}

#[tokio::test]
async fn the_operator_resolves_all_layouts_in_order_and_in_bounded_batches() {
    let warehouse = Warehouse::new();
    warehouse.write(0..5, "a").await;
    let keys = || (0..150).map(|at| at % 6);
    let join = LookupJoin::left(warehouse.table.clone()).on("id", "id").blob_as_descriptor(true);
    let joined = warehouse.join(join, ids(keys())).await.unwrap();
    assert_eq!(joined.len(), 1);

    let resolver = Resolver::open(&warehouse.table).await.unwrap();
    let resolved = resolve(&warehouse, &resolver, joined).await.unwrap();
    let rows = sorted([expected(0..5, "a"), vec![unmatched(5)]]);
    assert!(to_rows(&resolved) == keys().map(|id| rows[id as usize].clone()).collect::<Vec<_>>());
    assert!(resolved.len() > 1);
    assert!(resolved.iter().all(|batch| batch.get_array_memory_size() < 9 << 20));
}

#[tokio::test]
async fn a_file_that_is_gone_is_missing_and_null_only_if_asked() {
    let warehouse = Warehouse::new();
    warehouse.write(0..1, "a").await;
    let gone = warehouse.files("blob");
    warehouse.write(2..3, "a").await;
    let input = descriptors(&warehouse).await;
    gone.iter().for_each(|file| fs::remove_file(file).unwrap());

    let strict = Resolver::open(&warehouse.table).await.unwrap();
    let blob = Descriptor::from_bytes(to_rows(&input)[0].image.as_ref().unwrap()).unwrap();
    assert!(matches!(strict.read(&blob).await, Err(ResolveError::Missing(_))));
    assert!(matches!(strict.stream(&blob).await, Err(ResolveError::Missing(_))));
    let failure = cause(resolve(&warehouse, &strict, input.clone()).await);
    assert!(matches!(failure, ReadError::Resolve(ResolveError::Missing(_))));

    let lenient = strict.null_on_missing(true);
    let hollow = Row {
        tag: Some("a".into()),
        frames: Some(vec![None; 3]),
        sizes: Some(vec![("small".into(), None), ("none".into(), None)]),
        ..unmatched(0)
    };
    let rows = to_rows(&resolve(&warehouse, &lenient, input.clone()).await.unwrap());
    assert_eq!(rows, sorted([vec![hollow], expected(2..3, "a")]));

    warehouse.files("blob").iter().for_each(|file| fs::write(file, "cut").unwrap());
    let failure = cause(resolve(&warehouse, &lenient, input).await);
    assert!(matches!(failure, ReadError::Resolve(ResolveError::Unreadable { .. })));
}

#[tokio::test]
async fn bytes_in_place_of_descriptors_are_refused() {
    let (warehouse, resolver, _) = with_file(b"").await;
    let failure = cause(resolve(&warehouse, &resolver, vec![to_batch(&expected(0..1, "a"))]).await);
    assert!(matches!(failure, ReadError::Resolve(ResolveError::Malformed(_))));
}

#[tokio::test]
async fn one_blob_is_read_whole_by_range_or_as_a_stream() {
    let bytes: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 251) as u8).collect();
    let (_warehouse, resolver, path) = with_file(&bytes).await;
    let blob = Descriptor::new(&path, 10, Some(2_500_000));
    assert!(resolver.read(&blob).await.unwrap() == bytes[10..2_500_010]);
    assert_eq!(resolver.read_range(&blob, 5..9).await.unwrap(), bytes[15..19]);
    let past = resolver.read_range(&blob, 5..2_500_001).await;
    assert!(matches!(past, Err(ResolveError::OutOfRange { length: 2_500_000, .. })));

    let to_the_end = Descriptor::new(format!("file://{path}"), 7, None);
    let chunks: Vec<_> = resolver.stream(&to_the_end).await.unwrap().try_collect().await.unwrap();
    assert_eq!(chunks.len(), 3);
    assert!(chunks.concat() == bytes[7..]);

    let endless = Descriptor::new(&path, 0, Some(1 << 60));
    assert!(matches!(resolver.read(&endless).await, Err(ResolveError::Unreadable { .. })));
}

#[tokio::test]
async fn neighbours_share_one_read_and_keep_the_order_given() {
    let bytes: Vec<u8> = (0..200_000_u32).map(|at| (at % 251) as u8).collect();
    let (_warehouse, resolver, path) = with_file(&bytes).await;
    let blobs = [
        Descriptor::new(&path, 50_016, Some(50_000)),
        Descriptor::new(format!("{path}.gone"), 0, Some(1)),
        Descriptor::new(&path, 0, Some(50_000)),
        Descriptor::new(&path, 199_990, None),
    ];
    let [second, None, first, tail] = &resolver.read_all(&blobs).await.unwrap()[..] else {
        panic!("only the second file is gone");
    };
    let [first, second, tail] = [first, second, tail].map(|blob| blob.as_deref().unwrap());
    assert!(
        [first, second, tail] == [&bytes[..50_000], &bytes[50_016..100_016], &bytes[199_990..]]
    );
    assert_eq!(first.as_ptr().wrapping_add(50_016), second.as_ptr(), "they share one buffer");
}

#[tokio::test]
async fn a_descriptor_reaches_only_the_warehouse_and_allowed_folders() {
    let (warehouse, resolver, _) = with_file(b"").await;
    let beside = warehouse.dir.path().join("warehouse-other");
    fs::create_dir(&beside).unwrap();
    fs::write(beside.join("file"), "other").unwrap();
    let whole = |uri: String| Descriptor::new(uri, 0, None);
    let direct = whole(format!("{}/file", beside.display()));
    let climbing = whole(format!("{}/../../../warehouse-other/file", warehouse.table.location()));
    let web = whole("nowhere://user:secret@localhost/a?token=secret".into());
    for blob in [&direct, &climbing, &web] {
        let error = resolver.read(blob).await.unwrap_err();
        assert!(matches!(error, ResolveError::Refused(_)), "{error}");
        assert!(!error.to_string().contains("secret"));
    }
    assert_eq!(resolver.allow(&beside).read(&direct).await.unwrap(), "other");
}
