use blobflow::curate::Update;
use blobflow::prelude::*;
use serde_json::json;

use super::{assert_refused, done, shown};
use crate::erase::{KINDS, erase, hash_of, ingest_rows};
use crate::scan::mixed;
use crate::support::{Scratch, python};

#[tokio::test]
async fn it_sets_columns_names_unmatched_keys_and_writes_no_blob() {
    for kind in KINDS {
        let scratch = mixed(4, kind).await;
        let (bodies, files) = (scratch.column("blob").await, scratch.files(".blob"));
        let lines = [
            json!({"id": 2, "score": 0.5}),
            json!({"id": 0, "score": 2}),
            json!({"id": 77, "score": 1}),
        ];
        scratch.write("a.jsonl", format!("{0}\n{1}\n{2}\n{0}\n", lines[0], lines[1], lines[2]));
        let first = done(&scratch, "update a.jsonl --on id --add-columns").await;
        let counts = json!([first["rows"], first["matched"], first["unmatched_values"]]);
        assert_eq!(counts, json!([2, 2, ["77"]]));
        assert_eq!(shown(&scratch, "score").await, ["2.0", "-", "0.5", "-"]);
        let again = done(&scratch, "update a.jsonl --on id").await;
        assert_eq!(json!([again["rows"], again["snapshot"]]), json!([0, null]));

        scratch.write("b.csv", "ID,Score\n0,\n3,7\n");
        done(&scratch, "update b.csv --on id").await;
        assert_eq!(shown(&scratch, "score").await, ["-", "-", "0.5", "7.0"]);
        assert_eq!((scratch.column("blob").await, scratch.files(".blob")), (bodies, files));
    }
}

#[tokio::test]
async fn a_list_that_cannot_be_used_whole_changes_nothing() {
    let scratch = mixed(4, KINDS[1]).await;
    scratch.write("a.jsonl", "{\"id\": 1, \"count\": 4}\n");
    done(&scratch, "update a.jsonl --on id --add-columns").await;
    for (list, flags, words) in [
        ("id,note\n1,a\n2,b\n1,c\n", "--on id --add-columns", "id \"1\""),
        ("id,note\n1,a\n", "--on id", "--add-columns"),
        ("id,count\n1,5\n2,many\n", "--on id", "many"),
        ("id,blob\n1,a\n", "--on id", "only a fetch fills it"),
        ("id,blob_error\n1,a\n", "--on id", "only a fetch fills it"),
        ("id,count\n9,4\n", "--on count", "cannot change"),
        ("key,count\n1,4\n", "--on key", "the table lacks it"),
        ("id\n1\n", "--on id", "another to set"),
    ] {
        scratch.write("b.csv", list);
        assert_refused(&scratch, &format!("update b.csv {flags}"), words).await;
    }
}

#[tokio::test]
async fn a_list_larger_than_the_memory_is_joined_from_disk() {
    let (scratch, keys) = (mixed(60, &[]).await, 40_000);
    let lines: String = (0..keys).rev().map(|id| format!("{id},note {id}\n")).collect();
    let list = Files::new(scratch.write("a.csv", format!("id,note\n{lines}")));
    let update = Update::new(scratch.table(), list, ["id"]).add_columns(true);
    let update = update.memory(256 << 10).spill_dir(scratch.path("spill"));
    let done = update.run(|_, _| {}).await.unwrap();
    assert_eq!((done.rows, done.matched, done.unmatched), (60, 60, keys - 60));
    let notes: Vec<_> = (0..60).map(|id| format!("note {id}")).collect();
    assert_eq!(shown(&scratch, "note").await, notes);
    scratch.assert_no_spill();
}

#[tokio::test]
async fn details_come_from_the_stored_bytes_and_an_erasure_clears_what_no_list_had() {
    for kind in KINDS {
        let scratch = Scratch::new();
        ingest_rows(&scratch, &[(0, "a"), (1, "b")], kind).await;
        assert_eq!(done(&scratch, "update --details size,sha256").await["rows"], 2);
        ingest_rows(&scratch, &[(2, "c")], kind).await;
        done(&scratch, "update --details size,sha256").await;
        assert_eq!(shown(&scratch, "blob_sha256").await, ["a", "b", "c"].map(hash_of));
        assert_eq!(shown(&scratch, "blob_size").await, ["300"; 3]);

        scratch.write("a.csv", "id,face\n0,Ann\n1,Bo\n");
        done(&scratch, "update a.csv --on id --add-columns").await;
        erase(&scratch, "blob_sha256", &hash_of("b"), &[], 0).await;
        assert_eq!(shown(&scratch, "face").await, ["Ann", "-", "-"]);
        done(&scratch, "update a.csv --on id").await;
        assert_eq!(shown(&scratch, "face").await, ["Ann", "-", "-"]);
        assert_eq!(shown(&scratch, "id").await, ["0", "1", "2"]);
    }
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn pypaimon_indexes_an_embedding_which_then_cannot_go_stale() {
    let scratch = mixed(60, &[]).await;
    let line =
        |id| format!("{}\n", json!({ "id": id, "embedding": vec![f64::from(id) / 3.0; 16] }));
    scratch.write("a.jsonl", (30..60).map(line).collect::<String>());
    done(&scratch, "update a.jsonl --on id --add-columns").await;
    done(&scratch, "expire --retain 0s --keep 1").await;
    assert_eq!(done(&scratch, "verify").await["rows"], 60);
    let warehouse = scratch.path("warehouse");
    let search =
        [warehouse.to_str().unwrap(), "nearest", "embedding"].into_iter().chain(["11.1"; 16]);
    assert_eq!(python("edit_table.py", search).trim(), "33");

    scratch.write("b.jsonl", json!({ "id": 34, "embedding": vec![0.5; 16] }).to_string());
    assert_refused(&scratch, "update b.jsonl --on id", "drop_global_index").await;
    assert_eq!(done(&scratch, "dedupe").await["rows"], 54);
}
