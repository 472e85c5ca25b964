use blobflow::scan::Scan;
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use serde_json::{Value, json};

use super::{assert_refused, done, shown};
use crate::erase::{KINDS, SIZE, erase, is_stored};
use crate::retry::ingest;
use crate::scan::{ids, mixed, sorted};
use crate::support::{Cell, Scratch, python};

#[tokio::test]
async fn it_removes_rows_by_a_condition_or_by_values_and_upkeep_frees_their_bytes() {
    for kind in KINDS {
        let scratch = mixed(12, kind).await;
        assert_refused(&scratch, "delete --where nothing>1", "nothing").await;
        assert_refused(&scratch, "delete", "--where").await;
        let first = "delete --where length(blob)>0\tAND\tid<'2'";
        assert_eq!(done(&scratch, &format!("{first} --dry-run")).await["rows"], 4);
        assert_eq!(scratch.rows().await.len(), 12);
        assert_eq!(done(&scratch, first).await["rows"], 4);
        scratch.write("ids.txt", "9\n1\n5\n");
        let second = done(&scratch, "delete --column id --values ids.txt").await;
        assert_eq!(json!([second["rows"], second["unmatched_values"]]), json!([2, ["1"]]));

        let left = [2, 3, 4, 6, 7, 8];
        for upkeep in ["verify", "compact --blobs", "expire --retain 0s --keep 1", "verify"] {
            done(&scratch, upkeep).await;
            assert_eq!(scratch.column("blob").await, left.map(|id| Cell::body(id, SIZE)));
            assert_eq!(sorted(ids(Scan::new(scratch.table()).shuffle(1)).await), left);
            assert_eq!(done(&scratch, "status").await["rows"], 6);
        }
        assert!(is_stored(&scratch, 2) && !is_stored(&scratch, 5), "{kind:?}");
    }
}

#[tokio::test]
async fn an_erasure_reaches_the_bytes_of_a_deleted_row() {
    for kind in KINDS {
        let scratch = mixed(30, kind).await;
        done(&scratch, "delete --where id='5'").await;
        erase(&scratch, "id", "5", &["--purge"], 0).await;
        assert!(!is_stored(&scratch, 5) && scratch.rows().await.len() == 29, "{kind:?}");
    }
}

#[tokio::test]
#[ignore = "needs pypaimon"]
async fn every_command_works_after_pypaimon_has_deleted_rows_and_it_reads_ours() {
    let scratch = Scratch::new();
    scratch.url_list(&[Good, DownOnce, DownOnce, Good, Good, Good, Good].map(|it| (it, SIZE)));
    ingest(&scratch, &["urls.csv", "--parallelism", "1"]).await;
    let warehouse = scratch.path("warehouse");
    let rows =
        crate::scan::all_rows(Scan::new(scratch.table()).select(["id", "_ROW_ID"])).await.unwrap();
    let doomed = rows.iter().filter(|row| ["0", "1"].contains(&row["id"].text()));
    let doomed = doomed.map(|row| row["_ROW_ID"].text());
    python("edit_table.py", [warehouse.to_str().unwrap(), "delete"].into_iter().chain(doomed));

    assert_eq!(done(&scratch, "retry").await["filled"], 1);
    assert_eq!(done(&scratch, "delete --where id='3'").await["rows"], 1);
    erase(&scratch, "id", "0\n4", &["--purge"], 0).await;
    for command in ["dedupe", "compact --blobs", "expire --retain 0s --keep 1", "verify", "clean"] {
        done(&scratch, command).await;
    }
    assert_eq!(done(&scratch, "export out").await["samples"], 3);
    assert!(!is_stored(&scratch, 0) && !is_stored(&scratch, 4));
    assert_eq!(shown(&scratch, "id").await, ["2", "4", "5", "6"]);
    let read: Vec<Value> = serde_json::from_str(&python("read_table.py", [warehouse])).unwrap();
    let read: Vec<_> = read.iter().map(|row| json!([row["id"], row["blob"]])).collect();
    let whole = |id| json!([id, crate::erase::hash_of(id)]);
    assert_eq!(read, [whole("2"), json!(["4", null]), whole("5"), whole("6")]);
}
