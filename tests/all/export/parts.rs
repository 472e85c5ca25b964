//! Exports that are shuffled, distinct or split.

use std::collections::BTreeSet;
use std::fs;

use blobflow::scan::{Dataset, Scan};
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use serde_json::{Value, json};

use crate::download::{listed_in, names_in};
use crate::erase::{KINDS, SIZE, erase, ingest_rows};
use crate::retry::{ingest, report};
use crate::scan::{all_rows, ids, mixed, run, sorted};
use crate::support::Scratch;

async fn ids_in(scratch: &Scratch, folder: &str) -> Vec<usize> {
    ids(Scan::new(Dataset::folder(scratch.path(folder)))).await
}

async fn export(scratch: &Scratch, arguments: &str, code: i32) -> Value {
    let words: Vec<_> =
        ["export", "--format", "webdataset"].into_iter().chain(arguments.split(' ')).collect();
    report(scratch, &words, code).await
}

#[tokio::test]
async fn a_shuffled_export_resumes_in_the_order_of_a_scan_without_a_row_that_was_erased() {
    for kind in KINDS {
        let scratch = mixed(50, kind).await;
        let mut order = ids(Scan::new(scratch.table()).shuffle(7)).await;
        order.retain(|id| id % 10 != 9);
        export(&scratch, "out --shuffle 7 --shard-samples 10 --limit 15", 0).await;
        erase(&scratch, "id", &order.remove(30).to_string(), &[], 0).await;
        ingest_rows(&scratch, &[(50, "50")], kind).await;
        let refused = export(&scratch, "out --shuffle 8 --shard-samples 10", 1).await;
        assert!(refused["error"].as_str().unwrap().contains("other rows"));
        export(&scratch, "out --shuffle 7 --shard-samples 10", 0).await;
        assert_eq!(ids_in(&scratch, "out").await, order);
        let sizes: Value =
            fs::read_to_string(scratch.path("out/sizes.json")).unwrap().parse().unwrap();
        assert_eq!(
            json!(Vec::from_iter(sizes.as_object().unwrap().values())),
            json!([10, 5, 10, 10, 9])
        );
        assert_eq!(listed_in(&scratch.path("out/__skipped__")).len(), 5);
    }
}

/// Rows in albums of four, of which the first is dead. The last rows have no album.
fn albums(scratch: &Scratch, rows: std::ops::Range<usize>) -> String {
    let line = |id: usize| {
        let url = scratch.origin.url(
            if id.is_multiple_of(4) { NotFound } else { Good },
            SIZE,
            &id.to_string(),
        );
        format!(
            "{}\n",
            json!({ "id": id, "album": (id % 200 < 160).then_some(id % 200 / 4), "url": url })
        )
    };
    let name = format!("{}.jsonl", rows.start);
    scratch.write(&name, rows.map(line).collect::<String>());
    name
}

#[tokio::test]
async fn distinct_keeps_one_row_that_has_a_blob_for_each_value_and_every_null() {
    let scratch = Scratch::new();
    ingest(&scratch, &[&albums(&scratch, 0..200)]).await;
    export(&scratch, "out --distinct album --limit 20", 0).await;
    export(&scratch, "out --distinct album", 0).await;
    let (grouped, alone): (Vec<_>, Vec<_>) =
        ids_in(&scratch, "out").await.into_iter().partition(|id| *id < 160);
    assert_eq!(
        (sorted(grouped.iter().map(|id| id / 4).collect()), alone.len()),
        (Vec::from_iter(0..40), 30)
    );
    assert!(
        scratch.run(&["export", "other", "--distinct", "blob"], 2).await.1.contains("blob_sha256")
    );
}

#[tokio::test]
async fn a_row_keeps_its_part_when_the_table_grows_and_a_group_stays_whole() {
    for (kind, by) in KINDS.into_iter().flat_map(|kind| [(kind, ""), (kind, " --split-by album")]) {
        let scratch = Scratch::new();
        let parts = async |out: &str| {
            let done =
                export(&scratch, &format!("{out} --split train=0.75,val=0.25 --shuffle 1{by}"), 0)
                    .await;
            let train = BTreeSet::from_iter(ids_in(&scratch, &format!("{out}/train")).await);
            let val = BTreeSet::from_iter(ids_in(&scratch, &format!("{out}/val")).await);
            assert_eq!(done["parts"], json!({ "train": train.len(), "val": val.len() }));
            assert!(
                train.is_disjoint(&val) && (2 * val.len()..6 * val.len()).contains(&train.len()),
                "{done}"
            );
            (train, val)
        };
        ingest(&scratch, &[&[&*albums(&scratch, 0..200)], kind].concat()).await;
        let (train, val) = parts("first").await;
        ingest(&scratch, &[&[&*albums(&scratch, 200..400)], kind].concat()).await;
        scratch.run(&["compact", "--blobs"], 0).await;
        let (more_train, more_val) = parts("second").await;
        assert!(train.is_subset(&more_train) && val.is_subset(&more_val));
        assert_eq!([train.len() + val.len(), more_train.len() + more_val.len()], [150, 300]);
        let albums = |ids: &BTreeSet<usize>| {
            BTreeSet::from_iter(ids.iter().filter(|id| *id % 200 < 160).map(|id| id % 200 / 4))
        };
        assert_eq!(albums(&more_train).is_disjoint(&albums(&more_val)), !by.is_empty());
    }
}

#[tokio::test]
async fn a_download_is_split_and_resumed_and_another_split_is_refused() {
    let scratch = mixed(100, &[]).await;
    run(&scratch, "download urls.csv --output shards --shard-samples 20", 0).await;
    let export = "export out --source shards --format parquet --split";
    assert!(
        run(&scratch, &format!("{export} a=1,b=1 --limit 21"), 0).await.contains("samples   21")
    );
    run(&scratch, "download urls.csv --output other --shard-samples 20 --key url --caption id", 0)
        .await;
    let other = export.replace("shards", "other");
    assert!(run(&scratch, &format!("{other} a=1,b=1"), 1).await.contains("other rows"));
    assert!(run(&scratch, &format!("{export} a=2,b=1"), 2).await.contains("not empty"));
    run(&scratch, &format!("{export} a=1,b=1"), 0).await;
    let all = [ids_in(&scratch, "out/a").await, ids_in(&scratch, "out/b").await].concat();
    assert_eq!(sorted(all), Vec::from_iter((0..100).filter(|id| id % 10 != 9)));
    run(&scratch, "export copy --source other --shuffle 1", 0).await;
    let keys = async |folder| {
        let scan = Scan::new(Dataset::folder(scratch.path(folder))).select(["id", "__key__"]);
        BTreeSet::from_iter(all_rows(scan).await.unwrap())
    };
    assert_eq!(keys("copy").await, keys("other").await);
    assert_eq!(names_in(&scratch.path("copy"), ".txt").len(), 90);
    self::export(&scratch, "direct --split a=1,b=1", 0).await;
    assert_eq!(sorted(ids_in(&scratch, "direct/a").await), sorted(ids_in(&scratch, "out/a").await));
    for (split, problem) in [
        ("a=1", "2 to 32"),
        ("a=1,A=2", "twice"),
        ("../a=1,b=1", "a-z"),
        ("a=0,b=1", "above 0"),
        ("98,2", "no weight"),
    ] {
        assert!(run(&scratch, &format!("{export} {split}"), 2).await.contains(problem), "{split}");
    }
}

#[tokio::test]
async fn a_part_that_has_read_nothing_keeps_the_snapshot_of_the_others() {
    let scratch = mixed(40, &[]).await;
    assert_eq!(export(&scratch, "out --split a=1,b=1,c=1,d=9 --limit 1", 0).await["samples"], 1);
    ingest_rows(&scratch, &Vec::from_iter((40..80).map(|id| (id, "late"))), &[]).await;
    assert_eq!(export(&scratch, "out --split a=1,b=1,c=1,d=9", 0).await["samples"], 35);
}
