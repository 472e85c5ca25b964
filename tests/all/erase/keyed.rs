//! The versions of a key.

use std::fs;
use std::sync::Once;

use blobflow::testing::Behaviour::NotFound;
use blobflow::upkeep::Erase;
use serde_json::{Value, json};

use super::{SIZE, erase, hash_of, ingest_rows, is_stored, url};
use crate::expire::{copy_snapshot, expire_all};
use crate::retry::ingest;
use crate::support::{Cell, Scratch};

const KEY: &[&str] = &["--primary-key", "id", "--details", "sha256"];

/// Key 1 has been `v1`, `v2` and `v3`, and each of its packs also holds another key's BLOB.
async fn three_versions(is_compacted: bool) -> Scratch {
    let scratch = Scratch::new();
    for (id, name) in [(2, "v1"), (3, "v2"), (4, "v3")] {
        ingest_rows(&scratch, &[(1, name), (id, &id.to_string())], KEY).await;
    }
    if is_compacted {
        scratch.run(&["compact"], 0).await;
    }
    scratch
}

fn stored(scratch: &Scratch) -> [bool; 3] {
    ["v1", "v2", "v3"].map(|name| is_stored(scratch, name))
}

fn set_options(scratch: &Scratch, options: &[(&str, &str)]) {
    let path = scratch.in_table("schema/schema-0");
    let mut schema: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    options.iter().for_each(|(key, value)| schema["options"][key] = json!(value));
    fs::write(path, schema.to_string()).unwrap();
}

#[tokio::test]
async fn a_key_whose_row_matches_loses_every_version_by_the_next_expiry() {
    for is_compacted in [false, true] {
        let scratch = three_versions(is_compacted).await;
        erase(&scratch, "url", &url(&scratch, "v3"), &[], 0).await;
        expire_all(scratch.table()).await;
        assert_eq!(stored(&scratch), [false; 3]);
        let others = [2, 3, 4].map(|id| Cell::body(id, SIZE));
        assert_eq!(scratch.column("blob").await[1..], others);
    }
}

#[tokio::test]
async fn an_old_version_that_matches_goes_alone_and_a_later_one_outlives_a_repeat() {
    for is_compacted in [false, true] {
        let scratch = three_versions(is_compacted).await;
        let done = erase(&scratch, "url", &url(&scratch, "v1"), &["--purge"], 0).await;
        assert!(done["unmatched"] == 0 && !stored(&scratch)[0]);
        assert_eq!(scratch.column("blob").await[0], Cell::body("v3", SIZE));

        erase(&scratch, "url", &url(&scratch, "v3"), &["--purge"], 0).await;
        ingest_rows(&scratch, &[(1, "v4")], KEY).await;
        erase(&scratch, "url", &url(&scratch, "v3"), &["--purge"], 0).await;
        assert_eq!(scratch.column("blob").await[0], Cell::body("v4", SIZE));
    }
}

#[tokio::test]
async fn a_repeated_purge_by_hash_still_knows_a_tag_with_only_an_earlier_version() {
    let scratch = three_versions(false).await;
    copy_snapshot(&scratch, 1, "tag/tag-first");
    for _ in 0..2 {
        let done = erase(&scratch, "blob_sha256", &hash_of("v3"), &["--purge"], 1).await;
        assert_eq!(done["purge"]["held_by"], json!([{"kind": "tag", "name": "first"}]));
    }
    fs::remove_file(scratch.in_table("tag/tag-first")).unwrap();
    erase(&scratch, "blob_sha256", &hash_of("v3"), &["--purge"], 0).await;
    assert_eq!(stored(&scratch), [false; 3]);
}

#[tokio::test]
async fn a_purge_that_matches_nothing_changes_no_history_and_names_the_value() {
    let scratch = three_versions(true).await;
    let before =
        (scratch.files(".blob"), fs::read_dir(scratch.in_table("snapshot")).unwrap().count());
    let done = erase(&scratch, "id", "typo\n", &["--purge"], 0).await;
    assert_eq!(json!([done["unmatched_values"], done["purge"]["snapshots"]]), json!([["typo"], 0]));
    let arguments = ["erase", "--column", "id", "--values", "takedown.txt", "--purge"];
    assert!(scratch.run(&arguments, 0).await.0.contains(" typo\n"));
    let snapshots = fs::read_dir(scratch.in_table("snapshot")).unwrap().count();
    assert_eq!((scratch.files(".blob"), snapshots), before);
}

#[tokio::test]
async fn bytes_that_no_snapshot_gives_a_row_fail_a_purge_until_they_have_expired() {
    for case in 0..3 {
        let scratch = Scratch::new();
        if case == 0 {
            ingest_rows(&scratch, &[(1, "old"), (2, "2")], KEY).await;
            ingest_rows(&scratch, &[(1, "1")], KEY).await;
            scratch.run(&["compact"], 0).await;
            expire_all(scratch.table()).await;
        } else {
            ingest_rows(&scratch, &[(1, "old"), (2, "2"), (1, "1")], KEY).await;
            ingest_rows(&scratch, &[(3, "v1"), (4, "4")], KEY).await;
            ingest_rows(&scratch, &[(3, "3")], KEY).await;
            scratch.run(&["compact", "--blobs"][..case], 0).await;
        }
        let (rows, old) = (scratch.column("blob").await, url(&scratch, "old"));
        let purge = erase(&scratch, "url", &old, &["--purge"], 1).await["purge"].take();
        assert_eq!(
            json!([purge["snapshots"], purge["held_by"][0]["kind"]]),
            json!([0, "snapshot"])
        );
        expire_all(scratch.table()).await;
        assert!(!is_stored(&scratch, "old"));
        erase(&scratch, "url", &old, &["--purge"], 0).await;
        assert_eq!(scratch.column("blob").await, rows);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_between_search_and_rewrite_hides_no_earlier_version_from_a_purge() {
    for id in [1, 2] {
        let scratch = Scratch::new();
        let dead = scratch.origin.url(NotFound, 1, "dead");
        ingest_rows(&scratch, &[(1, "v1")], KEY).await;
        scratch.write("dead.csv", format!("id,url\n1,{dead}\n"));
        ingest(&scratch, &["dead.csv"]).await;
        scratch.write("late.csv", format!("id,url\n{id},{}\n", url(&scratch, "late")));
        let once = Once::new();
        let commit =
            || assert!(scratch.command(&["ingest", "late.csv"]).output().unwrap().status.success());
        let erase = Erase::new(scratch.table(), "url").values([dead]).purge(true);
        let done = erase.run(|_, _| once.call_once(commit)).await.unwrap();
        assert_eq!(done.purge.unwrap().held_by, []);
        assert_eq!(["v1", "late"].map(|name| is_stored(&scratch, name)), [false, true]);
    }
}

#[tokio::test]
async fn it_says_that_an_upsert_of_a_copy_will_store_erased() {
    let scratch = Scratch::new();
    ingest_rows(&scratch, &[(1, "same"), (2, "same")], KEY).await;
    scratch.write("one.txt", "1");
    let (said, _) = scratch.run(&["erase", "--column", "id", "--values", "one.txt"], 0).await;
    assert!(said.contains("1 other row") && said.contains("again stores `erased`"), "{said}");
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::body("same", SIZE)]);
    ingest_rows(&scratch, &[(2, "same")], KEY).await;
    assert_eq!(scratch.column("blob_error").await[1], "erased: taken down".into());
}

#[tokio::test]
async fn under_partial_updates_the_version_with_the_blob_goes_too() {
    let scratch = Scratch::new();
    let (one, two) = (url(&scratch, "1"), url(&scratch, "2"));
    scratch.write("a.csv", format!("id,url,label\n1,{one},new\n2,{two},new\n"));
    ingest(&scratch, &["a.csv", "--primary-key", "id"]).await;
    set_options(&scratch, &[("merge-engine", "partial-update")]);
    scratch.write("b.csv", "id,url,label\n1,,banned\n");
    ingest(&scratch, &["b.csv", "--primary-key", "id"]).await;
    assert_eq!(scratch.column("blob").await[0], Cell::body(1, SIZE));
    erase(&scratch, "label", "banned", &["--purge"], 0).await;
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::body(2, SIZE)]);
    assert!(!is_stored(&scratch, 1));
}

#[tokio::test]
async fn it_refuses_a_table_with_versions_that_it_cannot_reach() {
    let engine = ("merge-engine", "partial-update");
    for options in
        [&[("bucket", "-2")][..], &[engine, ("fields.blob_sha256.sequence-group", "url")]]
    {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(1, "1")], KEY).await;
        set_options(&scratch, options);
        scratch.write("takedown.txt", "1");
        let arguments = ["erase", "--column", "id", "--values", "takedown.txt", "--purge"];
        let error = scratch.run(&arguments, 1).await.1;
        assert!(error.contains(options[options.len() - 1].0), "{error}");
    }
}
