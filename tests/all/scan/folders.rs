//! A folder of shards as a dataset.

use std::fs;

use blobflow::scan::{Dataset, Scan};
use blobflow::testing::Behaviour::{NotFound, Ok as Good};
use serde_json::{Value, json};

use super::{all_rows, id_of, ids, mixed, rows_of_folder, run, sorted};
use crate::retry::ingest;
use crate::support::{Cell, Row, Scratch, files_in};

const FORMATS: [&str; 4] = [
    "webdataset --shard-samples 7",
    "parquet --shard-samples 7",
    "files --shard-samples 7",
    "files",
];

fn by_id(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_key(id_of);
    rows
}

pub fn index_of(folder: &std::path::Path) -> std::path::PathBuf {
    Some(folder.join(".blobflow-index"))
        .filter(|it| it.exists())
        .unwrap_or(folder.join("__index__"))
}

#[tokio::test]
async fn downloads_and_exports_in_each_format_give_the_tables_samples_also_without_an_index() {
    let scratch = mixed(30, &["--details", "size"]).await;
    let table = Scan::new(scratch.table()).filter("blob IS NOT NULL".parse().unwrap());
    let wanted = by_id(all_rows(table).await.unwrap());
    for (nth, format) in FORMATS.into_iter().enumerate() {
        let (download, export) = (format!("d{nth}"), format!("e{nth}"));
        run(
            &scratch,
            &format!("download urls.csv --output {download} --caption id --output-format {format}"),
            0,
        )
        .await;
        run(
            &scratch,
            &format!(
                "export {export} --warehouse warehouse --table t --caption id --format {format}"
            ),
            0,
        )
        .await;
        for out in [&download, &export] {
            assert_eq!(by_id(rows_of_folder(&scratch.path(out)).await), wanted, "{out}");
            let status: Value =
                run(&scratch, &format!("status {out} --json"), 0).await.parse().unwrap();
            let column = json!({ "name": "blob", "objects": 27, "bytes": 8100, "nulls": { "not_found": 3 } });
            assert_eq!(
                json!([status["samples"], status["skipped"], status["columns"]]),
                json!([27, 3, [column]])
            );
            let found: Value =
                run(&scratch, &format!("verify {out} --json"), 0).await.parse().unwrap();
            assert_eq!([&found["bytes"], &found["unchecked"]], [8100, 0], "{out}");
            run(&scratch, &format!("report {out}"), 0).await;
            assert!(fs::read_to_string(scratch.path("report.html")).unwrap().contains("not_found"));
        }
        let shuffled = || ids(Scan::new(Dataset::folder(scratch.path(&export))).shuffle(1));
        let order = shuffled().await;
        fs::remove_dir_all(index_of(&scratch.path(&export))).unwrap();
        assert_eq!(by_id(rows_of_folder(&scratch.path(&export)).await), wanted, "{format}");
        assert_eq!(shuffled().await, order, "{format}");
        assert!(run(&scratch, &format!("verify {export}"), 0).await.contains("no CRC    27"));
    }
}

#[tokio::test]
async fn collections_and_large_blobs_come_back_from_a_table_and_from_each_format() {
    let scratch = Scratch::new();
    let url = |name: usize, size| scratch.origin.url(Good, size, &name.to_string());
    let dead = scratch.origin.url(NotFound, 1, "dead");
    // Enough for several Parquet pages and row groups, and one row that gets a group of its own.
    let size = |id| if id == 20 { 5 << 20 } else { 150_000 * (id as u64 % 3) };
    let line = |id| json!({ "id": id, "one": url(id, size(id)), "many": [url(id, 9), dead, url(id + 1, size(id))], "none": (id % 2 == 0).then(|| url(id, 5)) });
    scratch.write("rows.jsonl", (0..60).map(|id| format!("{}\n", line(id))).collect::<String>());
    let fetch = ["--fetch", "one:Image", "--fetch", "many:frames", "--fetch", "none:mask"];
    ingest(&scratch, &[&["rows.jsonl"], &fetch[..]].concat()).await;
    let columns = ["id", "Image", "frames", "mask"];
    let mut wanted =
        by_id(all_rows(Scan::new(scratch.table()).select(columns).shuffle(1)).await.unwrap());
    for (id, row) in wanted.iter_mut().enumerate() {
        let mut frames = vec![Cell::body(id, 9), Cell::Null, Cell::body(id + 1, size(id))];
        assert_eq!(row["frames"], Cell::List(frames.clone()));
        // A sample has no file for an element that failed.
        frames.remove(1);
        row.insert("frames".into(), Cell::List(frames));
    }
    for format in ["webdataset", "parquet", "files"] {
        scratch.run(&["export", format, "--format", format], 0).await;
        for _ in ["with an index", "without"] {
            let scan = Scan::new(Dataset::folder(scratch.path(format))).select(columns).shuffle(1);
            assert!(by_id(all_rows(scan).await.unwrap()) == wanted, "{format}");
            let _ = fs::remove_dir_all(index_of(&scratch.path(format)));
        }
    }
}

#[tokio::test]
async fn damage_fails_a_scan_and_verify_names_each_file_and_row() {
    let scratch = mixed(30, &[]).await;
    for (nth, format) in FORMATS[..3].iter().enumerate() {
        let out = scratch.path(&nth.to_string());
        run(
            &scratch,
            &format!("export {nth} --warehouse warehouse --table t --key id --format {format}"),
            0,
        )
        .await;
        let scan = || all_rows(Scan::new(Dataset::folder(&out)));
        let first = scan().await.unwrap().remove(0);
        let Cell::Bytes(body) = &first["blob"] else { panic!() };
        let holder = |file: &std::path::PathBuf| {
            Some((
                fs::read(file).unwrap().windows(body.len()).position(|it| it == body)?,
                file.clone(),
            ))
        };
        let (at, file) = files_in(&out).iter().find_map(holder).unwrap();
        let mut bytes = fs::read(&file).unwrap();
        bytes[at + 9] ^= 1;
        fs::write(&file, &bytes).unwrap();
        assert!(scan().await.unwrap_err().to_string().contains("CRC"), "{format}");
        assert!(
            run(&scratch, &format!("get {nth} --column id --value {}", id_of(&first)), 1)
                .await
                .contains("CRC")
        );

        let index = index_of(&out).join("shard-000001.parquet");
        let mut bytes = fs::read(&index).unwrap();
        bytes[30] ^= 1;
        fs::write(&index, bytes).unwrap();
        let moved = fs::read_dir(&out)
            .unwrap()
            .map(|it| it.unwrap().path())
            .find(|it| it.to_string_lossy().contains("shard-000002"));
        fs::rename(moved.unwrap(), scratch.path(&format!("moved{nth}"))).unwrap();
        assert!(scan().await.unwrap_err().to_string().contains("shard-000002"));
        assert!(run(&scratch, &format!("status {nth}"), 1).await.contains("shard-000002"));
        let text = run(&scratch, &format!("verify {nth}"), 1).await;
        let row = format!("row     __key__={}\n", id_of(&first));
        assert!(
            [&row, "its checksum is wrong", "shard-000002: it is gone", "gone: 3"]
                .iter()
                .all(|it| text.contains(it)),
            "{text}"
        );
    }
    let tar = scratch.path("0/shard-000003.tar");
    let bytes = fs::read(&tar).unwrap();
    fs::write(&tar, &bytes[..bytes.len() - 1024]).unwrap();
    assert!(run(&scratch, "verify 0", 1).await.contains("shard-000003.tar: it is cut short"));
}

#[tokio::test]
async fn the_shards_of_several_processes_are_one_dataset_and_other_folders_are_refused() {
    let scratch = mixed(20, &[]).await;
    for shard in ["0/2", "1/2"] {
        run(
            &scratch,
            &format!("download urls.csv --output out --shard-samples 4 --shard {shard}"),
            0,
        )
        .await;
    }
    let alive: Vec<_> = (0..20).filter(|id| id % 10 != 9).collect();
    assert_eq!(sorted(ids(Scan::new(Dataset::folder(scratch.path("out")))).await), alive);
    assert!(
        run(&scratch, "scan out --select __key__,__shard__ --limit 1", 0)
            .await
            .contains("of2-000000.tar")
    );
    for (arguments, code, remedy) in [
        ("scan warehouse", 1, "found no download or export"),
        ("status nowhere", 1, "found no download or export"),
        ("scan", 2, "--warehouse and --table"),
        ("verify out --table t", 2, "not both"),
        ("scan out --snapshot 1", 2, "no snapshots"),
        ("scan out --select nope", 2, "the folder lacks it"),
    ] {
        assert!(run(&scratch, arguments, code).await.contains(remedy), "{arguments}");
    }
}

#[tokio::test]
async fn a_flat_folder_that_lacks_its_last_index_still_gives_every_sample() {
    let scratch = mixed(20, &[]).await;
    for limit in ["5", "99"] {
        scratch.run(&["export", "out", "--limit", limit], 0).await;
    }
    assert!(!scratch.path("out/__index__").exists(), "a plain listing would take it for a sample");
    fs::remove_file(scratch.path("out/.blobflow-index/shard-000001.parquet")).unwrap();
    assert_eq!(rows_of_folder(&scratch.path("out")).await.len(), 18);
}
