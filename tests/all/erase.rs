//! `blobflow erase`

pub mod folders;
mod keyed;
mod record;

use std::fs;

use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use blobflow::testing::Origin;
use blobflow::upkeep::{Compact, Erase, Hold};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::expire::{copy_snapshot, set_consumer, truncate};
use crate::retry::{ingest, report};
use crate::support::{Cell, Feed, Scratch, checkpoint_until, files_in};

pub const SIZE: u64 = 300;
pub const KINDS: [&[&str]; 2] = [&[], &["--primary-key", "id", "--table-option", "bucket=2"]];

/// Whether any file of the warehouse holds the start of the body with this name.
pub fn is_stored(scratch: &Scratch, name: impl ToString) -> bool {
    let start = Origin::body(&name.to_string(), 16);
    let holds = |bytes: Vec<u8>| bytes.windows(start.len()).any(|it| it == start);
    files_in(scratch.path("warehouse")).iter().any(|path| fs::read(path).is_ok_and(holds))
}

pub fn url(scratch: &Scratch, name: &str) -> String {
    scratch.origin.url(Good, SIZE, name)
}

pub fn hash_of(name: &str) -> String {
    format!("{:x}", Sha256::digest(Origin::body(name, SIZE)))
}

/// Ingests a list of its own, whose rows have these ids and the objects of these names.
pub async fn ingest_rows(scratch: &Scratch, rows: &[(usize, &str)], flags: &[&str]) {
    let lines: String =
        rows.iter().map(|(id, it)| format!("{id},{}\n", url(scratch, it))).collect();
    let name = format!("{:x}.csv", crc32fast::hash(lines.as_bytes()));
    scratch.write(&name, format!("id,url\n{lines}"));
    ingest(scratch, &[&[name.as_str()], flags].concat()).await;
}

pub async fn erase(
    scratch: &Scratch,
    column: &str,
    values: &str,
    more: &[&str],
    code: i32,
) -> Value {
    scratch.write("takedown.txt", values);
    let arguments = ["erase", "--column", column, "--values", "takedown.txt"];
    report(scratch, &[&arguments, more].concat(), code).await
}

/// Exactly these of the table's rows are erased, and the others have their bodies.
async fn assert_erased(scratch: &Scratch, erased: &[usize]) {
    for row in scratch.rows_by_id().await {
        let id: usize = row["id"].text().parse().unwrap();
        let expected = match erased.contains(&id) {
            true => (Cell::Null, "erased: taken down".into()),
            false => (Cell::body(id, SIZE), Cell::Null),
        };
        assert_eq!((row["blob"].clone(), row["blob_error"].clone()), expected, "row {id}");
    }
}

#[tokio::test]
async fn a_numbered_copy_of_a_csv_file_is_read_by_its_columns() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, SIZE); 2]);
    ingest(&scratch, &["urls.csv"]).await;
    scratch.write("gone.csv.1", "note,id\nasked,1\n");
    scratch.run(&["erase", "--column", "id", "--values", "gone.csv.1"], 0).await;
    assert_erased(&scratch, &[1]).await;
}

#[tokio::test]
async fn rows_become_null_and_only_a_purge_takes_their_history() {
    for kind in KINDS {
        let scratch = Scratch::new();
        scratch.url_list(&[(Good, SIZE); 6]);
        // This table has no error column yet.
        scratch.run(&[&["ingest", "urls.csv"], kind].concat(), 0).await;
        let (all, counts) = (scratch.files(""), |it: &Value| {
            json!([it["rows"], it["erased"], it["bytes"], it["unmatched"]])
        });
        let planned = erase(&scratch, "ID", "1\n4\n99\n", &["--dry-run", "--purge"], 0).await;
        assert_eq!((counts(&planned), scratch.files("")), (json!([2, 2, 2 * SIZE, 1]), all));
        assert_eq!(counts(&erase(&scratch, "id", "1\n4\n99\n", &[], 0).await), counts(&planned));
        assert_erased(&scratch, &[1, 4]).await;
        assert!(is_stored(&scratch, 1));

        let again = erase(&scratch, "id", "1\n4\n", &["--purge"], 0).await;
        assert_eq!(
            (counts(&again), &again["purge"]["snapshots"]),
            (json!([2, 0, 0, 0]), &json!(1))
        );
        assert_eq!([1, 2, 4].map(|id| is_stored(&scratch, id)), [false, true, false]);
        let status = report(&scratch, &["status"], 0).await;
        assert_eq!(status["columns"][0]["nulls"], json!({"erased": 2}));
        scratch.run(&["verify"], 0).await;

        // Neither the finished job nor a new one that skips existing rows brings them back.
        scratch.run(&[&["ingest", "urls.csv"], kind].concat(), 0).await;
        let skipping = ["ingest", "urls.csv", "--job", "again", "--skip-existing", "id"];
        scratch.run(&[&skipping, kind].concat(), 0).await;
        assert_eq!(scratch.origin.requests(), 6);
    }
}

#[tokio::test]
async fn it_rewrites_only_the_files_with_matches_and_a_miss_expires_nothing() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let job =
        scratch.start(&feed, scratch.sink().fetch("url", "blob").null_on_missing(true), 1).await;
    for commit in 0..4 {
        feed.push(scratch.urls(&[(Good, SIZE); 8]).slice(2 * commit, 2));
        checkpoint_until(&job, "sink.committed.rows", 2 * commit as u64 + 2).await;
    }
    let before = scratch.files(".blob");
    let erase = Erase::new(scratch.table(), "id").purge(true).state_dir(scratch.path("state"));
    let missed = erase.clone().values(["8"]).run(|_, _| {}).await.unwrap();
    assert_eq!((missed.unmatched, missed.purge.unwrap().snapshots), (1, 0));
    let purge = erase.values(["5"]).run(|_, _| {}).await.unwrap().purge.unwrap();
    assert_eq!(purge.held_by, []);
    assert_eq!(before.iter().filter(|file| !file.exists()).count(), 1);
    feed.end();
    scratch.wait(job).await.unwrap();
    assert_erased(&scratch, &[5]).await;
}

#[tokio::test]
async fn a_collection_leaves_every_layer_and_retry_does_not_fetch_it_again() {
    let scratch = Scratch::new();
    let url = |behaviour, name: &str| scratch.origin.url(behaviour, SIZE, name);
    let row = |id: usize| {
        let (good, late) = (url(Good, &format!("good{id}")), url(DownOnce, &format!("late{id}")));
        format!("{}\n", json!({"id": id, "url": url(Good, &id.to_string()), "urls": [good, late]}))
    };
    scratch.write("rows.jsonl", (0..3).map(row).collect::<String>());
    ingest(&scratch, &["rows.jsonl", "--fetch", "url:blob", "--fetch", "urls:list"]).await;
    // The retry copies each good element into a second layer.
    scratch.run(&["retry"], 0).await;
    let done = erase(&scratch, "urls", &url(DownOnce, "late1"), &["--purge"], 0).await;
    assert_eq!(done["erased"], 1);
    assert_eq!(
        ["1", "good1", "late1", "late2"].map(|it| is_stored(&scratch, it)),
        [false, false, false, true]
    );
    assert_eq!(report(&scratch, &["retry"], 0).await["skipped"], json!({"erased": 3}));
    let list =
        |id| Cell::List(["good", "late"].map(|it| Cell::body(format!("{it}{id}"), SIZE)).into());
    assert_eq!(scratch.column("list").await, [list(0), Cell::Null, list(2)]);
    assert_erased(&scratch, &[1]).await;
}

#[tokio::test]
async fn it_names_each_tag_branch_and_consumer_that_holds_the_bytes() {
    for kind in KINDS {
        let scratch = Scratch::new();
        let list = fs::read_to_string(scratch.url_list(&[(Good, SIZE); 4])).unwrap();
        let lines: Vec<_> = list.lines().collect();
        for (name, rows) in [("a.csv", &lines[1..3]), ("b.csv", &lines[3..])] {
            scratch.write(name, format!("id,url\n{}\n", rows.join("\n")));
            ingest(&scratch, &[&[name], kind].concat()).await;
        }
        copy_snapshot(&scratch, 1, "tag/tag-before");
        copy_snapshot(&scratch, 2, "tag/tag-after");
        copy_snapshot(&scratch, 2, "branch/branch-trial/snapshot/snapshot-2");
        set_consumer(&scratch, 2);
        // The tags keep files that the latest snapshot no longer has.
        scratch.run(&["compact", "--blobs"], 0).await;
        let held = erase(&scratch, "id", "3", &["--purge"], 1).await["purge"]["held_by"].take();
        let holds = [("tag", "after"), ("branch", "trial"), ("consumer", "reader")];
        assert_eq!(held, json!(holds.map(|(kind, name)| json!({"kind": kind, "name": name}))));
        assert_erased(&scratch, &[3]).await;

        fs::remove_dir_all(scratch.in_table("branch")).unwrap();
        set_consumer(&scratch, 99);
        let arguments = ["erase", "--column", "id", "--values", "takedown.txt", "--purge"];
        assert!(scratch.run(&arguments, 1).await.1.contains("because of tag after (delete it);"));
        assert!(is_stored(&scratch, 3));
        fs::remove_file(scratch.in_table("tag/tag-after")).unwrap();
        scratch.run(&arguments, 0).await;
        assert!(!is_stored(&scratch, 3));
    }
}

#[tokio::test]
async fn a_purge_finds_bytes_that_no_current_row_points_to() {
    // A key's old version, which compaction has dropped from the rows and left in a pack.
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let sink = scratch.sink().fetch("url", "blob").primary_key(["id"]);
    let job = scratch.start(&feed, sink, 1).await;
    let rows = scratch.urls(&[(Good, SIZE); 2]);
    let urls = ["old", "1"].map(|name| url(&scratch, name));
    let first = [("id", rows.column(0).clone()), ("url", crate::support::text(urls))];
    feed.push(crate::support::batch(first));
    // A checkpoint between the two rows would give each a pack of its own.
    crate::support::eventually(|| job.metrics().counter("sink.written.rows").get() == 2).await;
    for commit in 0..6 {
        checkpoint_until(&job, "sink.committed.rows", commit + 2).await;
        feed.push(rows.slice(0, 1));
    }
    feed.end();
    scratch.wait(job).await.unwrap();
    Compact::new(scratch.table()).run(|_, _| {}).await.unwrap();
    crate::expire::expire_all(scratch.table()).await;
    assert!(is_stored(&scratch, "old"));
    assert_eq!(erase(&scratch, "blob_sha256", &hash_of("old"), &["--purge"], 0).await["rows"], 0);
    assert!(!is_stored(&scratch, "old"));
    assert_erased(&scratch, &[]).await;

    // Rows that another engine has deleted.
    truncate(&scratch).await;
    assert!(is_stored(&scratch, 1));
    erase(&scratch, "id", "1", &["--purge"], 0).await;
    assert!(!is_stored(&scratch, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_takes_a_dead_runs_copy_or_says_why_it_cannot() {
    let scratch = Scratch::new();
    let (rows, sink) = ([scratch.urls(&[(Good, SIZE); 2])], || scratch.sink().fetch("url", "blob"));
    for step in ["checkpoint.before_save", "table.after_commit"] {
        scratch.faults.fail_nth(step, 1);
        scratch.ingest(&rows, sink()).await.unwrap_err();
    }
    let holds = async |erase: Erase| {
        erase.values(["0"]).purge(true).run(|_, _| {}).await.unwrap().purge.unwrap().held_by
    };
    let blind = Erase::new(scratch.table(), "id");
    assert!(matches!(holds(blind.clone()).await[..], [Hold::File(_)]));
    let erase = blind.state_dir(scratch.path("state"));
    assert_eq!(holds(erase.clone()).await, [Hold::Job("state".into())]);
    assert!(is_stored(&scratch, 0));
    scratch.ingest(&rows, sink()).await.unwrap();
    assert_eq!(holds(erase).await, []);
    assert!(!is_stored(&scratch, 0));
    assert_erased(&scratch, &[0]).await;
}

#[tokio::test]
async fn values_come_from_lists_as_people_save_them_and_mistakes_are_named() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, SIZE); 6]);
    ingest(&scratch, &["urls.csv", "--details", "sha256"]).await;
    let hash = scratch.column("blob_sha256").await[3].text().to_uppercase();
    let utf16 = "\u{feff}0 \r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lists: [(_, _, Vec<u8>); 4] = [
        ("id", "notepad.txt", utf16),
        ("id", "excel.csv", "\u{feff}who;ID\r\n\"A; B\";1\r\n".into()),
        ("id", "tickets.jsonl", r#"{"id": 2, "why": "asked"}"#.into()),
        ("blob_sha256", "hashes", format!("# from PowerShell\n{hash}\n").into()),
    ];
    for (column, name, content) in lists {
        scratch.write(name, content);
        let done = report(&scratch, &["erase", "--column", column, "--values", name], 0).await;
        assert_eq!([&done["erased"], &done["unmatched"]], [1, 0], "{name}");
    }
    assert_eq!(erase(&scratch, "id", "", &[], 0).await["rows"], 0);
    for (column, name, complaint) in [
        ("key", "notepad.txt", "no column \"key\""),
        ("blob", "notepad.txt", "is a BLOB column"),
        ("url", "excel.csv", "url"),
        ("url", "tickets.jsonl", "url"),
        ("id", "absent.txt", "absent.txt"),
    ] {
        let (_, error) = scratch.run(&["erase", "--column", column, "--values", name], 1).await;
        assert!(error.contains(complaint) && !error.contains(" --"), "{error}");
    }
    assert_erased(&scratch, &[0, 1, 2, 3]).await;
}
