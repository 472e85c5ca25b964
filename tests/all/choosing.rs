//! Choosing rows and columns before anything is fetched.

use blobflow::prelude::*;
use blobflow::testing::Behaviour::{self, NotFound, Ok as Good};
use serde_json::{Value, json};

use crate::support::{Cell, Feed, Scratch, batch, checkpoint_until, eventually, text};

/// Writes `id,url` rows, each given as its id, its behaviour and the name of its object.
fn write_list(scratch: &Scratch, file: &str, rows: &[(usize, Behaviour, usize)]) {
    let line = |(id, behaviour, object): &(usize, Behaviour, usize)| {
        format!("{id},{}\n", scratch.origin.url(*behaviour, 10, &object.to_string()))
    };
    scratch.write(file, format!("id,url\n{}", rows.iter().map(line).collect::<String>()));
}

/// Runs `ingest` with these words, and gives its JSON summary.
async fn ingest(scratch: &Scratch, words: &str) -> Value {
    let arguments = ["ingest", "--json", "--null-on-missing"].into_iter().chain(words.split(' '));
    serde_json::from_str(&scratch.run(&arguments.collect::<Vec<_>>(), 0).await.0).unwrap()
}

async fn ids(scratch: &Scratch) -> Vec<usize> {
    scratch.column("id").await.iter().map(|id| id.text().parse().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_and_columns_that_are_left_out_are_neither_fetched_nor_stored() {
    let scratch = Scratch::new();
    let line = |n: usize| {
        let url = scratch.origin.url(Good, 10, &(n % 10).to_string());
        format!("{n},{url},{},x\n", if n == 0 { "n/a".to_owned() } else { format!("0.{}", n % 10) })
    };
    scratch.write("l.csv", format!("id,url,score,junk\n{}", (0..30).map(line).collect::<String>()));
    let chosen =
        ["ingest", "l.csv", "--where", "score >= 0.5", "--select", "id", "--distinct", "url"];
    scratch.run(&[&chosen[..], &["--limit", "2"]].concat(), 0).await;
    assert_eq!(ids(&scratch).await, [5, 6]);

    let (summary, _) = scratch.run(&chosen, 0).await;
    assert!(
        summary.contains("left out  20\n          10 distinct\n          10 where\n"),
        "{summary}"
    );
    assert_eq!(ids(&scratch).await, [5, 6, 7, 8, 9]);
    let columns: Vec<_> = scratch.rows().await.remove(0).into_keys().collect();
    assert_eq!(columns, ["blob", "blob_error", "id", "url"]);
    assert_eq!(scratch.origin.requests(), 5);

    let (_, log) = scratch.run(&[&chosen[..2], &chosen[4..]].concat(), 1).await;
    assert!(log.contains("with --where \"score >= 0.5\"") && log.contains("--job"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_exit_with_2_and_create_no_table() {
    let scratch = Scratch::new();
    write_list(&scratch, "l.csv", &[(0, Good, 0)]);
    let cases = [
        (["--where", "id >"], "as in SQL"),
        (["--where", "id = en"], "--where names the column \"en\""),
        (["--select", "id,size"], "--select names the column \"size\""),
        (["--distinct", "key"], "--distinct names"),
        (["--skip-existing", "key"], "--skip-existing names"),
        (["--limit", "many"], "--limit"),
    ];
    for (flags, remedy) in cases {
        let (_, log) = scratch.run(&[&["ingest", "l.csv"], &flags[..]].concat(), 2).await;
        assert!(log.contains(remedy), "{flags:?}: {log}");
    }
    assert!(!scratch.in_table("schema").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn skip_existing_fetches_only_new_urls() {
    let scratch = Scratch::new();
    write_list(&scratch, "lists/1.csv", &[(0, Good, 0), (1, NotFound, 1)]);
    ingest(&scratch, "lists").await;
    // The same job goes on with a new list, and then another job reads one.
    write_list(&scratch, "lists/2.csv", &[(2, Good, 0), (3, NotFound, 1), (4, Good, 4)]);
    let summary = ingest(&scratch, "lists --skip-existing url").await;
    assert_eq!(summary["left_out"], json!({"existing": 2}));
    write_list(&scratch, "lists/3.csv", &[(5, Good, 4), (6, Good, 6)]);
    ingest(&scratch, "lists --skip-existing url").await;
    write_list(&scratch, "other.csv", &[(7, Good, 6), (8, Good, 8)]);
    ingest(&scratch, "other.csv --skip-existing URL").await;
    assert_eq!(ids(&scratch).await, [0, 1, 4, 6, 8]);
    assert_eq!(scratch.origin.requests(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_does_not_change_the_choice() {
    // The table held URL 0 when the job began. URL 1 is the job's own, so only --distinct drops it.
    let cases = [("--skip-existing", [0, 2, 3, 5, 6].as_slice()), ("--distinct", &[0, 1, 2, 3, 6])];
    for (flag, wanted) in cases {
        let scratch = Scratch::new();
        write_list(&scratch, "known.csv", &[(0, Good, 0)]);
        ingest(&scratch, "known.csv").await;
        write_list(&scratch, "lists/1.csv", &[(1, Good, 0), (2, Good, 1), (3, Good, 3)]);
        let arguments =
            ["ingest", "lists", flag, "url", "--follow", "--checkpoint-interval", "10ms"];
        let mut child = scratch.command(&arguments).spawn().unwrap();
        eventually(|| scratch.in_table("snapshot/snapshot-2").exists()).await;
        child.kill().unwrap();
        child.wait().unwrap();
        write_list(&scratch, "lists/2.csv", &[(4, Good, 0), (5, Good, 1), (6, Good, 6)]);
        scratch.run(&arguments[..4], 0).await;
        assert_eq!(ids(&scratch).await, wanted, "{flag}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_store_each_distinct_value_once() {
    let scratch = Scratch::new();
    write_list(&scratch, "l.csv", &(0..100).map(|n| (n, Good, n % 25)).collect::<Vec<_>>());
    for shard in 0..2 {
        let summary = ingest(&scratch, &format!("l.csv --distinct url --shard {shard}/2")).await;
        assert_ne!(summary["rows"], 0);
    }
    assert_eq!(ids(&scratch).await, (0..25).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_summary_counts_blobs_replaced_by_null_and_skip_existing_keeps_them() {
    let scratch = Scratch::new();
    write_list(&scratch, "1.csv", &[(0, Good, 0), (1, Good, 1), (2, NotFound, 2)]);
    assert_eq!(ingest(&scratch, "1.csv --primary-key id").await["replaced_by_null"], 0);
    write_list(&scratch, "2.csv", &[(0, NotFound, 0), (2, NotFound, 2), (3, NotFound, 3)]);
    let arguments = ["ingest", "2.csv", "--primary-key", "id", "--null-on-missing"];
    let (summary, _) = scratch.run(&arguments, 0).await;
    assert!(summary.contains("replaced  1 BLOBs with NULL\n"), "{summary}");

    write_list(&scratch, "3.csv", &[(0, Good, 0), (1, NotFound, 1)]);
    let summary = ingest(&scratch, "3.csv --primary-key id --skip-existing id").await;
    assert_eq!(summary["replaced_by_null"], 0);
    let blobs = [Cell::body(0, 10), Cell::body(1, 10), Cell::Null, Cell::Null];
    assert_eq!(scratch.column("blob").await, blobs);

    scratch.write("4.csv", "id,url,kind\n1,,-D\n");
    let deletes = "ingest 4.csv --primary-key id --row-kind kind --skip-existing id";
    let (_, log) = scratch.run(&deletes.split(' ').collect::<Vec<_>>(), 1).await;
    assert!(log.contains("delete a key"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn replacements_are_counted_from_one_commit_to_the_next() {
    let (scratch, feed) = (Scratch::new(), Feed::default());
    let sink = scratch.sink().fetch("url", "blob").null_on_missing(true);
    let job = scratch.start(&feed, sink.primary_key(["id"]).row_kind("kind"), 1).await;
    // What happens to one key in each commit, and the count after it.
    let steps = [
        (NotFound, "+I", 0),
        (Good, "+I", 0),
        (NotFound, "+I", 1),
        (NotFound, "+I", 1),
        (Good, "+I", 1),
        (Good, "-D", 1),
        (NotFound, "+I", 1),
        (Good, "+I", 1),
        (NotFound, "+I", 2),
    ];
    for (rows, (behaviour, kind, replaced)) in (1..).zip(steps) {
        let url = scratch.origin.url(behaviour, 10, "0");
        feed.push(batch([("id", text([0])), ("url", text([url])), ("kind", text([kind]))]));
        checkpoint_until(&job, "sink.committed.rows", rows).await;
        assert_eq!(Summary::of(job.metrics()).replaced_by_null, replaced, "commit {rows}");
    }
    feed.end();
    scratch.wait(job).await.unwrap();
}
