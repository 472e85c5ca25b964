//! What a lookup join emits.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, Date32Array, Float64Array, Int32Array, RecordBatch, StringArray};
use blobflow::lookup::{LookupJoin, ReadError};
use blobflow::source::Iter;

use crate::lookup_support::*;

/// The table holds 0..6 tagged `a` and 4..8 tagged `b`.
async fn check_both_joins_in_both_modes(warehouse: &Warehouse) {
    let matches = sorted([expected(0..6, "a"), expected(4..8, "b")]);
    let with_rest = sorted([matches.clone(), vec![unmatched(8), unmatched(9)]]);
    for as_descriptor in [false, true] {
        let inner = LookupJoin::inner(warehouse.table.clone());
        let left = LookupJoin::left(warehouse.table.clone());
        for (join, wanted) in [(inner, &matches), (left, &with_rest)] {
            let join = join.on("id", "id").blob_as_descriptor(as_descriptor);
            let rows = to_rows(&warehouse.join(join, ids(0..10)).await.unwrap());
            assert_eq!(&with_bytes(rows, as_descriptor), wanted);
        }
    }
}

#[tokio::test]
async fn every_match_is_emitted_in_all_layouts_from_our_table() {
    let warehouse = Warehouse::new();
    warehouse.write(0..6, "a").await;
    warehouse.write(4..8, "b").await;
    check_both_joins_in_both_modes(&warehouse).await;
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn every_match_is_emitted_in_all_layouts_from_pypaimons_table() {
    let warehouse = Warehouse::new();
    warehouse.pypaimon(&["create-append", "write:0:6:a", "write:4:8:b"]);
    check_both_joins_in_both_modes(&warehouse).await;
}

#[tokio::test]
async fn a_left_join_with_no_match_at_all_gives_nulls() {
    let warehouse = Warehouse::new();
    warehouse.write(0..1, "a").await;
    let join = LookupJoin::left(warehouse.table.clone()).on("id", "id");
    assert_eq!(to_rows(&warehouse.join(join, ids([7])).await.unwrap()), [unmatched(7)]);
}

#[tokio::test]
async fn the_tables_option_decides_the_mode_unless_the_builder_does() {
    let (plain, marked) = (Warehouse::new(), Warehouse::new());
    plain.write(0..1, "a").await;
    let sink = inline_all(&marked.table).table_option("lookup.blob-as-descriptor", "true");
    marked.write_with(sink, to_batch(&expected(0..1, "a"))).await;
    let join = |it: &Warehouse| LookupJoin::inner(it.table.clone()).on("id", "id");
    let cases = [
        (&plain, join(&plain), false),
        (&marked, join(&marked), true),
        (&marked, join(&marked).blob_as_descriptor(false), false),
    ];
    for (warehouse, join, as_descriptor) in cases {
        let rows = to_rows(&warehouse.join(join, ids([0])).await.unwrap());
        assert_eq!(with_bytes(rows, as_descriptor), expected(0..1, "a"));
    }
}

#[tokio::test]
async fn keys_of_other_types_match_by_value_and_null_matches_nothing() {
    let warehouse = Warehouse::new();
    warehouse.write(0..9, "a").await;
    let keys: [ArrayRef; 3] = [
        Arc::new(StringArray::from(vec![Some("002"), Some("seven"), None, Some("5")])),
        Arc::new(Int32Array::from(vec![Some(2), None, Some(5), Some(99)])),
        Arc::new(Float64Array::from(vec![2.0, 1.5, 5.0, f64::NAN])),
    ];
    for key in keys {
        let join = LookupJoin::inner(warehouse.table.clone()).on("key", "id").columns(["id"]);
        let joined = warehouse.join(join.route_by_key(3), batch([("key", key)])).await.unwrap();
        assert_eq!(sorted([to_rows(&joined)]), [unmatched(2), unmatched(5)]);
    }
}

#[tokio::test]
async fn a_compound_key_needs_every_part_and_null_parts_are_not_equal() {
    let warehouse = Warehouse::new();
    let rows = sorted([expected(0..3, "a"), expected(0..3, "b"), vec![unmatched(2)]]);
    warehouse.write_with(inline_all(&warehouse.table), to_batch(&rows)).await;
    let input = batch([
        ("id", ids([2, 2, 2]).column(0).clone()),
        ("tag", Arc::new(StringArray::from(vec![Some("b"), Some("c"), None]))),
    ]);
    let join = LookupJoin::inner(warehouse.table.clone()).on("tag", "tag").on("id", "id");
    assert_eq!(to_rows(&warehouse.join(join, input).await.unwrap()), expected(2..3, "b"));
}

#[tokio::test]
async fn routed_tasks_each_cache_only_their_share() {
    let warehouse = Warehouse::new();
    warehouse.write(0..60, "a").await;
    let join = LookupJoin::left(warehouse.table.clone()).route_by_key(3);
    let mut live = LiveJoin::start(warehouse.job(), join).await;
    live.input.send(ids(0..60)).unwrap();
    assert_eq!(live.answers(0..60).await, expected(0..60, "a"));
    reach(&live.job, "join.builds", 3).await;
    assert_eq!(live.counter("rows_cached"), 60);

    let mut caches = files_under(&warehouse.spill_root());
    caches.retain(|file| file.extension().is_some_and(|it| it == "redb"));
    caches.dedup_by(|a, b| a.parent() == b.parent());
    assert_eq!(caches.len(), 3);
    drop(live.input);
    live.job.wait().await.unwrap();
    assert!(caches.iter().all(|cache| !cache.exists()));
}

#[tokio::test]
async fn large_matches_come_in_bounded_batches_in_the_streams_order() {
    let warehouse = Warehouse::new();
    warehouse.write(0..3, "a").await;
    let keys = || (0..90).map(|at| at % 3);
    let join = LookupJoin::inner(warehouse.table.clone()).on("id", "id");
    let joined = warehouse.join(join, ids(keys())).await.unwrap();
    assert!(joined.len() > 1);
    assert!(
        to_rows(&joined) == keys().flat_map(|id| expected(id..id + 1, "a")).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn wrong_settings_name_their_cause() {
    let warehouse = Warehouse::new();
    let join = || LookupJoin::inner(warehouse.table.clone());
    let refusal = async |join: LookupJoin| {
        let job = warehouse.job();
        let rows = job.source("keys", Iter::new(Vec::<RecordBatch>::new()));
        join.apply("join", rows).await.err().unwrap().to_string()
    };
    assert!(refusal(join().on("id", "id")).await.contains("there is no table"));
    warehouse.write(0..3, "a").await;
    assert!(refusal(join()).await.contains("one or more columns"));
    assert!(refusal(join().on("id", "image")).await.contains("BLOB"));
    assert!(refusal(join().on("id", "nope")).await.contains("table has no column \"nope\""));

    let absent = cause(warehouse.join(join().on("nope", "id"), ids([0])).await);
    assert!(matches!(absent, ReadError::MissingColumn { side: "stream", .. }));
    let dates = batch([("id", Arc::new(Date32Array::from(vec![0])))]);
    let mistyped = cause(warehouse.join(join().on("id", "id"), dates).await);
    assert!(matches!(mistyped, ReadError::KeyType { .. }));

    let tagged = to_batch(&expected(2..3, "mine"));
    let clash = cause(warehouse.join(join().on("id", "id"), tagged.clone()).await);
    assert!(clash.to_string().contains("`prefix`"));
    let joined = warehouse.join(join().on("id", "id").prefix("t_"), tagged).await.unwrap();
    assert_eq!(joined[0]["t_tag"].as_string::<i32>().value(0), "a");
}
