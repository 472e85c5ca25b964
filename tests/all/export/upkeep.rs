//! Exports beside `erase` and `expire`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Once;

use blobflow::export::{Export, OutputFormat, ShardSink, TarSink};
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use blobflow::testing::Origin;
use serde_json::json;

use crate::download::{files_of, listed_in, names_in};
use crate::erase::{KINDS, SIZE, erase, hash_of, ingest_rows, is_stored};
use crate::retry::{ingest, report};
use crate::scan::rows_of_folder;
use crate::support::{Cell, Scratch, batch, files_in, text};

const EXPIRE: [&str; 5] = ["expire", "--retain", "0s", "--keep", "1"];
const TARS: [&str; 6] = ["export", "out", "--format", "webdataset", "--key", "id"];

/// The BLOBs in the shards of `out`, by key. No key comes twice.
fn blobs(scratch: &Scratch, out: &str) -> BTreeMap<usize, Vec<u8>> {
    let (out, mut all) = (scratch.path(out), BTreeMap::new());
    for shard in names_in(&out, "").iter().filter(|name| name.starts_with("shard-")) {
        for (name, bytes) in files_of(&out.join(shard)) {
            let key = name.strip_suffix(".bin").map(|key| key.parse().unwrap());
            assert!(key.and_then(|key| all.insert(key, bytes)).is_none(), "{name} is there twice");
        }
    }
    all
}

fn bodies(ids: impl IntoIterator<Item = usize>, size: u64) -> BTreeMap<usize, Vec<u8>> {
    ids.into_iter().map(|id| (id, Origin::body(&id.to_string(), size))).collect()
}

/// Rows 0 to 11, in three commits whose keys interleave.
async fn twelve_rows(kind: &[&str]) -> Scratch {
    let (scratch, names) = (Scratch::new(), Vec::from_iter((0..12).map(|id| id.to_string())));
    for first in 0..3 {
        let rows: Vec<_> = (first..12).step_by(3).map(|id| (id, names[id].as_str())).collect();
        ingest_rows(&scratch, &rows, kind).await;
    }
    scratch
}

/// Exports up to `limit` samples in all, into shards that are whole when the command ends.
async fn export_up_to(scratch: &Scratch, limit: &str) -> u64 {
    let done = report(scratch, &[&TARS[..], &["--limit", limit]].concat(), 0).await;
    done["samples"].as_u64().unwrap()
}

#[tokio::test]
async fn an_erased_row_is_in_no_export_and_no_report() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, SIZE), (Good, SIZE), (NotFound, 1), (NotFound, 1)]);
    ingest(&scratch, &["urls.csv"]).await;
    erase(&scratch, "id", "1\n2\n", &[], 0).await;
    let done = report(&scratch, &[&TARS[..], &["--columns", "id"]].concat(), 0).await;
    assert_eq!([&done["samples"], &done["skipped"]], [1, 1]);
    let skipped = listed_in(&scratch.path("out/__skipped__"));
    assert_eq!(skipped.iter().map(|row| row["id"].text()).collect::<Vec<_>>(), ["3"]);
    scratch.run(&["report"], 0).await;
    let page = fs::read_to_string(scratch.path("report.html")).unwrap();
    assert!(page.contains("not_found") && !page.contains("erased"));
}

#[tokio::test]
async fn a_resumed_export_leaves_out_what_was_erased_and_finishes_after_a_purge() {
    for (kind, purge) in KINDS.into_iter().flat_map(|it| [(it, &[][..]), (it, &["--purge"])]) {
        let scratch = twelve_rows(kind).await;
        assert_eq!(export_up_to(&scratch, "3").await, 3);
        let (done, all) = (blobs(&scratch, "out"), 0..12);
        let erased = all.clone().rfind(|id| !done.contains_key(id)).unwrap();
        scratch.run(&["compact", "--blobs"], 0).await;
        // No column of the export's snapshot has this value.
        erase(&scratch, "blob_sha256", &hash_of(&erased.to_string()), purge, 0).await;
        assert_eq!(is_stored(&scratch, erased), purge.is_empty());
        if kind.is_empty() {
            ingest_rows(&scratch, &[(12, "12")], kind).await;
        }
        assert_eq!(export_up_to(&scratch, "7").await, 4);
        assert_eq!(export_up_to(&scratch, "99").await, 4);
        assert!(blobs(&scratch, "out") == bodies(all.filter(|id| *id != erased), SIZE));
        assert!(!scratch.path("out/__skipped__").exists());
    }
}

#[tokio::test]
async fn a_draft_is_published_without_the_rows_that_were_erased_meanwhile() {
    let formats = [
        (OutputFormat::WebDataset, "webdataset", "webdataset"),
        (OutputFormat::Parquet, "parquet", "parquet"),
        (OutputFormat::Folders, "files", "folder"),
    ];
    for (kind, erased) in [(KINDS[0], &[1, 3][..]), (KINDS[1], &[0, 1, 2, 3])] {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE), (Good, SIZE), (Good, SIZE), (NotFound, 1)]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        let run = async |(format, out, state): (OutputFormat, &str, &str), step| {
            let faults = blobflow::testing::FailPoints::default();
            faults.fail_nth(step, 1);
            let state = scratch.path(&format!("{out}/.blobflow-{state}"));
            let job = blobflow::runtime::Job::builder(state).fail_points(faults);
            let job = job.checkpoint_every(std::time::Duration::MAX).build();
            let export = Export::new(scratch.table()).key("id").columns(["blob"]);
            let sink = ShardSink::new(scratch.path(out)).format(format);
            let samples = export.keep_skipped(true).source("input", &job).await.unwrap();
            samples.sink("sink", sink.takedowns_of(scratch.table()));
            scratch.wait(job.start().await.unwrap()).await.unwrap_err();
        };
        for format in formats {
            run(format, "export.rename").await;
        }
        let ids: String = erased.iter().map(|id| format!("{id}\n")).collect();
        erase(&scratch, "id", &ids, &["--purge"], 0).await;
        for format @ (_, out, _) in formats {
            // The commit is repeated with its draft still there, or gone.
            run(format, if kind.is_empty() { "export.remove_draft" } else { "commit.after" }).await;
            let flags = ["--key", "id", "--columns", "blob", "--shard-samples", "9"];
            scratch.run(&[&["export", out, "--format", out], &flags[..]].concat(), 0).await;
            assert!(blobs(&scratch, out) == bodies((0..3).filter(|id| !erased.contains(id)), SIZE));
            if kind.is_empty() {
                let read: Vec<_> = rows_of_folder(&scratch.path(out))
                    .await
                    .into_iter()
                    .map(|row| row["blob"].clone())
                    .collect();
                assert_eq!(BTreeSet::from_iter(read), [0, 2].map(|id| Cell::body(id, SIZE)).into());
            }
            let is_left = |name: &str| name.contains("draft") || name.contains("__skipped__");
            assert!(!files_in(scratch.path(out)).iter().any(|it| is_left(&it.to_string_lossy())));
        }
    }
}

#[tokio::test]
async fn an_export_keeps_its_columns_when_an_erasure_adds_one() {
    let scratch = Scratch::new();
    // Inline bytes cannot fail, so this table has no error column.
    let rows = batch([("id", text(0..3)), ("text", text(["a", "b", "c"]))]);
    scratch.ingest(&[rows], scratch.sink().inline("text", "blob")).await.unwrap();
    let export = ["export", "out", "--format", "parquet", "--key", "id", "--limit"];
    scratch.run(&[&export[..], &["1"]].concat(), 0).await;
    let erased = (0..3).find(|id| !blobs(&scratch, "out").contains_key(id)).unwrap();
    erase(&scratch, "id", &erased.to_string(), &[], 0).await;
    scratch.run(&[&export[..], &["9"]].concat(), 0).await;
    let rows = listed_in(&scratch.path("out"));
    assert!(rows.len() == 2 && rows[0].keys().eq(rows[1].keys()), "{rows:?}");
}

#[tokio::test]
async fn expiry_waits_for_an_export_until_it_is_finished_or_abandoned() {
    for is_abandoned in [false, true] {
        let scratch = twelve_rows(&[]).await;
        export_up_to(&scratch, "2").await;
        ingest_rows(&scratch, &[(12, "12")], &[]).await;
        let held = report(&scratch, &EXPIRE, 0).await;
        assert_eq!(json!([held["earliest"], held["held_by"][0]["kind"]]), json!([3, "export"]));
        let holds = || files_in(scratch.in_table("blobflow/.exports"));
        if is_abandoned {
            fs::File::open(&holds()[0]).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            assert_eq!(report(&scratch, &EXPIRE, 0).await["earliest"], 4);
            assert!(holds().is_empty());
        }
        assert_eq!(export_up_to(&scratch, "99").await, 10);
        assert_eq!(report(&scratch, &EXPIRE, 0).await["earliest"], 4);
        assert_eq!(export_up_to(&scratch, "99").await, 0);
        assert!(blobs(&scratch, "out") == bodies(0..12, SIZE) && holds().is_empty());
    }
}

#[tokio::test]
async fn an_export_that_cannot_write_to_the_table_goes_on_when_its_files_expire_under_it() {
    for kind in KINDS {
        let (scratch, size) = (Scratch::new(), 3 << 20);
        scratch.url_list(&[(Good, size); 8]);
        ingest(&scratch, &[&["urls.csv"], kind].concat()).await;
        // Unlike a permission, a file in the folder's place stops root too.
        scratch.write("warehouse/default.db/t/blobflow/.exports", "");
        scratch.write("takedown.txt", "7");
        let purge =
            scratch.command(&["erase", "--column", "id", "--values", "takedown.txt", "--purge"]);
        let (once, purge) = (Once::new(), std::sync::Mutex::new(purge));
        scratch.faults.on("export.write", move || {
            once.call_once(|| assert!(purge.lock().unwrap().output().unwrap().status.success()));
            Ok(())
        });
        let job = scratch.job().build();
        let samples = Export::new(scratch.table()).key("id").source("input", &job).await.unwrap();
        samples.sink("sink", TarSink::new(scratch.path("out")).takedowns_of(scratch.table()));
        scratch.wait(job.start().await.unwrap()).await.unwrap();
        assert!(blobs(&scratch, "out") == bodies(0..7, size));
    }
}
