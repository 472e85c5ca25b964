//! What an erasure records, and its lifting.

use std::fs;

use blobflow::arrow::schema::{DataType, Field};
use blobflow::fetch::{Rejection, Transform, TransformInput, Transformed};
use blobflow::sink::Detail;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::Origin;
use blobflow::upkeep::Erase;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{KINDS, SIZE, assert_erased, erase, hash_of, ingest_rows, is_stored, url};
use crate::download::listed_in;
use crate::expire::set_consumer;
use crate::retry::{ingest, report};
use crate::support::{Cell, Scratch, batch, files_in, text};

/// Whether the record has the URL, and the body, of the object with this name.
async fn recorded(scratch: &Scratch, name: impl ToString) -> [bool; 2] {
    let (all, name) = (scratch.table().takedowns().await.unwrap(), name.to_string());
    let body = Sha256::digest(Origin::body(&name, SIZE)).into();
    [all.has_url(&url(scratch, &name)), all.has_body(&body)]
}

#[tokio::test]
async fn it_records_hashes_of_values_urls_and_bodies_until_they_are_lifted() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE); 3]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        erase(&scratch, "id", "1\n2\nto-come\n", &[], 0).await;
        let mut files = files_in(scratch.in_table("blobflow/.takedowns"));
        files.retain(|file| !file.ends_with("begun"));
        let stored = fs::read_to_string(&files[0]).unwrap();
        assert!(files.len() == 1 && !stored.contains("to-come") && !stored.contains("http"));
        assert_eq!(
            [recorded(&scratch, 0).await, recorded(&scratch, 1).await],
            [[false; 2], [true; 2]]
        );
        let (table, rows) = (scratch.table(), batch([("id", text(["0", "1", " to-come"]))]));
        let before = table.takedowns().await.unwrap();
        assert_eq!(before.erased_rows(&rows).unwrap(), [false, true, true]);

        erase(&scratch, "id", "1\n2\nto-come\n", &[], 0).await;
        assert_eq!(erase(&scratch, "id", "1\n", &["--lift", "--dry-run"], 0).await["lifted"], 1);
        assert!(table.newer_takedowns(&before).await.unwrap().is_none());
        let done = erase(&scratch, "id", "0\n1\n", &["--lift"], 0).await;
        assert_eq!(json!([done["lifted"], done["unmatched_values"]]), json!([1, ["0"]]));
        let after = table.newer_takedowns(&before).await.unwrap().unwrap();
        assert_eq!(after.erased_rows(&rows).unwrap(), [false, false, true]);
        assert_eq!(
            [recorded(&scratch, 1).await, recorded(&scratch, 2).await],
            [[false; 2], [true; 2]]
        );

        erase(&scratch, "id", "2\n", &["--lift"], 0).await;
        assert_eq!(report(&scratch, &["retry", "--reason", "erased"], 0).await["filled"], 2);
        erase(&scratch, "id", "2\n", &[], 0).await;
        assert_eq!(recorded(&scratch, 2).await, [true; 2]);
        assert_erased(&scratch, &[2]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn erasures_at_once_keep_each_others_records() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, SIZE); 4]);
    ingest(&scratch, &["urls.csv"]).await;
    let erase = async |id: usize| {
        Erase::new(scratch.table(), "id").values([id.to_string()]).run(|_, _| {}).await.unwrap()
    };
    futures::future::join_all((0..4).map(erase)).await;
    for id in 0..4 {
        assert_eq!(recorded(&scratch, id).await, [true; 2]);
    }
    assert_erased(&scratch, &[0, 1, 2, 3]).await;
}

#[tokio::test]
async fn other_rows_with_the_same_bytes_stay_and_a_placeholder_is_not_recorded() {
    for more in [&[][..], &["--details", "sha256", "--primary-key", "id"]] {
        let scratch = Scratch::new();
        let names = ["twin", "twin?copy", "gone?0", "gone?1", "gone?2", "gone?3"];
        let rows = names.iter().chain(&["default"; 4]).map(|name| url(&scratch, name));
        let rows = rows.chain([scratch.origin.url(Good, 0, "empty")]).enumerate();
        let lines: String = rows.map(|(id, url)| format!("{id},{url}\n")).collect();
        scratch.write("urls.csv", format!("id,url\n{lines}"));
        ingest(&scratch, &[&["urls.csv"], more].concat()).await;

        let done = erase(&scratch, "id", "0\n2\n6\n10\n", &["--purge"], 0).await;
        let mut hashes = ["twin", "gone", "default"].map(hash_of);
        hashes.sort();
        assert_eq!(
            json!([done["erased"], done["copies"], done["copied_hashes"]]),
            json!([4, 7, hashes])
        );
        let blobs = scratch.column("blob").await;
        assert_eq!(blobs.iter().filter(|blob| **blob != Cell::Null).count(), 7);
        assert_eq!(recorded(&scratch, "twin").await, [true, true]);
        assert_eq!(
            [recorded(&scratch, "gone?0").await[0], recorded(&scratch, "gone").await[1]],
            [true, false]
        );
        assert_eq!(recorded(&scratch, "default").await, [false, false]);
        assert!(!scratch.table().takedowns().await.unwrap().has_body(&Sha256::digest([]).into()));

        // What is named is taken down, however many rows have it.
        assert_eq!(
            erase(&scratch, "blob_sha256", &hash_of("gone"), &["--purge"], 0).await["erased"],
            3
        );
        assert!(recorded(&scratch, "gone").await[1] && !is_stored(&scratch, "gone"));
    }
}

#[tokio::test]
async fn the_search_for_copies_reads_no_body_whose_checksum_differs() {
    for kind in KINDS {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(0, "0"), (1, "1"), (2, "0?copy")], kind).await;
        // Row 1 would count as a copy if its body were read.
        for path in scratch.files(".blob") {
            let (mut bytes, other) = (fs::read(&path).unwrap(), Origin::body("1", SIZE));
            if let Some(at) = bytes.windows(other.len()).position(|it| it == other) {
                bytes[at..at + other.len()].copy_from_slice(&Origin::body("0", SIZE));
                fs::write(path, bytes).unwrap();
            }
        }
        assert_eq!(erase(&scratch, "id", "0", &["--dry-run"], 0).await["copies"], 1);
    }
}

#[tokio::test]
async fn rows_that_were_erased_without_a_record_stand_for_one() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE); 3]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        erase(&scratch, "id", "1\n2\n", &[], 0).await;
        fs::remove_dir_all(scratch.in_table("blobflow/.takedowns")).unwrap();
        let has_urls = async || [0, 1, 2].map(async |id| recorded(&scratch, id).await[0]);
        assert_eq!(futures::future::join_all(has_urls().await).await, [false, true, true]);
        assert_eq!(erase(&scratch, "id", "1\n", &["--lift"], 0).await["lifted"], 1);
        assert_eq!(futures::future::join_all(has_urls().await).await, [false, false, true]);
    }
}

#[tokio::test]
async fn later_jobs_obey_an_inferred_record_as_they_would_an_erasure_by_id() {
    for kind in KINDS {
        let scratch = Scratch::new();
        let names = ["twin", "twin", "alone", "default", "default", "default", "default"];
        ingest_rows(&scratch, &Vec::from_iter(names.into_iter().enumerate()), kind).await;
        erase(&scratch, "id", "0\n2\n3\n", &["--purge"], 0).await;
        let forget = || fs::remove_dir_all(scratch.in_table("blobflow/.takedowns")).unwrap();
        forget();
        assert_eq!(report(&scratch, &["export", "out"], 0).await["samples"], 4);
        if !kind.is_empty() {
            // This hides the key's erased version.
            ingest_rows(&scratch, &[(2, "other")], kind).await;
        }
        forget();
        ingest_rows(&scratch, &[(7, "twin"), (8, "alone"), (9, "default")], kind).await;
        let blobs = scratch.column("blob").await;
        assert_eq!(blobs[blobs.len() - 3..], [Cell::Null, Cell::Null, Cell::body("default", SIZE)]);
    }
}

#[tokio::test]
async fn a_table_whose_record_has_begun_is_not_searched_for_erased_rows() {
    let scratch = Scratch::new();
    for id in 0..2 {
        ingest_rows(&scratch, &[(id, "any")], &[]).await;
    }
    scratch.run(&["compact"], 0).await;
    fs::remove_dir_all(scratch.in_table("manifest")).unwrap();
    assert!(scratch.table().takedowns().await.unwrap().is_empty());
}

#[cfg(feature = "image")]
#[tokio::test]
async fn a_lists_columns_stay_though_they_are_named_like_a_transforms() {
    for is_recorded in [true, false] {
        let scratch = Scratch::new();
        let image = scratch.write("a.bmp", crate::images::bmp(60, 40));
        let image = image.display();
        scratch.write("1.csv", format!("id,url,blob_exif\n1,{image},own\n"));
        scratch.write("2.csv", format!("id,url,blob_exif,blob_id\n2,{image},own,own\n"));
        ingest(&scratch, &["1.csv", "--resize", "20", "--allow-files", "."]).await;
        ingest(&scratch, &["2.csv", "--add-columns", "--allow-files", "."]).await;
        for path in files_in(scratch.in_table("schema")).iter().filter(|_| !is_recorded) {
            fs::write(path, fs::read_to_string(path).unwrap().replace("blobflow.derived", "x"))
                .unwrap();
        }
        erase(&scratch, "id", "2", &[], 0).await;
        let row = scratch.rows_by_id().await.remove(1);
        let kept = row.iter().filter(|it| *it.1 != Cell::Null).map(|it| it.0.as_str());
        assert_eq!(Vec::from_iter(kept), ["blob_error", "blob_exif", "blob_id", "id", "url"]);
    }
}

/// Stores the first half of a body, and describes it by its start.
struct Halve;

impl Transform for Halve {
    fn recipe(&self) -> String {
        "halve".into()
    }

    fn columns(&self) -> Vec<Field> {
        vec![Field::new("start", DataType::Utf8, true)]
    }

    fn apply(&self, input: &TransformInput) -> Result<Transformed, Rejection> {
        let half = input.bytes().slice(..input.bytes().len() / 2);
        Ok(Transformed::new(half).with("start", format!("{:x?}", &input.bytes()[..8])))
    }
}

#[tokio::test]
async fn a_row_loses_its_details_in_every_file_also_when_a_purge_by_hash_is_repeated() {
    for key in [&[][..], &["id"]] {
        let scratch = Scratch::new();
        let urls = text(["0", "1"].map(|name| url(&scratch, name)));
        let rows = batch([("id", text(0..2)), ("url", urls), ("blob_note", text(["a", "b"]))]);
        let sink = scratch.sink().fetch("url", "blob").transform("blob", Halve);
        let sink =
            sink.detail(Detail::Size).detail(Detail::Sha256).primary_key(key.iter().copied());
        scratch.ingest(&[rows], sink).await.unwrap();
        let before = scratch.rows_by_id().await;

        set_consumer(&scratch, 1);
        erase(&scratch, "blob_sha256", &hash_of("1"), &["--purge"], 1).await;
        let after = scratch.rows_by_id().await;
        let kept = after[1].iter().filter(|it| *it.1 != Cell::Null).map(|it| it.0.as_str());
        assert_eq!(kept.collect::<Vec<_>>(), ["blob_error", "blob_note", "id", "url"]);
        assert_eq!(after[0], before[0]);
        let stored = Sha256::digest(Origin::body("1", SIZE / 2)).into();
        assert!(scratch.table().takedowns().await.unwrap().has_body(&stored));

        set_consumer(&scratch, 99);
        let done = erase(&scratch, "blob_sha256", &hash_of("1"), &["--purge"], 0).await;
        assert_eq!(json!([done["rows"], done["erased"], done["unmatched"]]), json!([1, 0, 0]));
        assert!(!is_stored(&scratch, 1));
        for row in listed_in(&scratch.in_table("bucket-0")) {
            assert!(["blob_sha256", "blob_start"].iter().all(|it| row[*it] != before[1][*it]));
        }
    }
}

#[tokio::test]
async fn a_row_without_a_hash_is_matched_by_its_bytes_or_fails_the_command() {
    for kind in KINDS {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(0, "0"), (1, "1"), (2, "2")], kind).await;
        assert_eq!(erase(&scratch, "blob_sha256", &hash_of("0"), &[], 0).await["erased"], 1);
        let hashed = [&["--details", "sha256", "--add-columns"], kind].concat();
        ingest_rows(&scratch, &[(3, "1?again")], &hashed).await;
        let done = erase(&scratch, "blob_sha256", &hash_of("1"), &["--purge"], 0).await;
        assert_eq!([&done["erased"], &done["unchecked"]], [2, 0]);
        assert!(!is_stored(&scratch, 1));
        assert_erased(&scratch, &[0, 1, 3]).await;
    }
    let scratch = Scratch::new();
    let sink = scratch.sink().fetch("url", "blob").transform("blob", Halve);
    scratch.ingest(&[scratch.urls(&[(Good, SIZE); 2])], sink).await.unwrap();
    assert_eq!(erase(&scratch, "blob_sha256", &hash_of("1"), &[], 1).await["unchecked"], 2);
}

#[tokio::test]
async fn it_refuses_to_leave_a_global_index_stale() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, SIZE), (blobflow::testing::Behaviour::NotFound, 1), (Good, SIZE)]);
    ingest(&scratch, &["urls.csv", "--table-option", "global-index.enabled=true"]).await;
    let index = async |column| {
        let table = scratch.table().open().await.unwrap();
        table
            .new_btree_global_index_build_builder()
            .with_index_column(column)
            .execute()
            .await
            .unwrap();
    };
    index("id").await;
    assert_eq!(erase(&scratch, "id", "0", &[], 0).await["erased"], 1);
    index("blob_error").await;
    let (all, arguments) = (scratch.files(""), ["erase", "--column", "id", "--values", "two.txt"]);
    scratch.write("two.txt", "2");
    assert!(scratch.run(&arguments, 1).await.1.contains("global index on \"blob_error\""));
    assert_eq!(scratch.files(""), all);
}
