//! A dataset takes no list twice, whatever its path, and loses no row of one.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::process::{Child, Stdio};

use blobflow::testing::Behaviour::{Held, Ok as Good};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::write_parquet;
use crate::download;
use crate::s3::store::Folder;
use crate::support::{Scratch, batch, eventually, finish, in_time, text};

/// A warehouse in the scratch folder or in a bucket. A row whose id ends in 99 waits for a release.
struct Site {
    scratch: Scratch,
    bucket: Option<Folder>,
}

impl Site {
    fn local() -> Self {
        Self { scratch: Scratch::new(), bucket: None }
    }

    fn url(&self, id: usize) -> String {
        self.scratch.origin.url(if id % 100 == 99 { Held } else { Good }, 9, &id.to_string())
    }

    fn csv(&self, ids: Range<usize>) -> String {
        ids.fold("id,url\n".to_owned(), |all, id| format!("{all}{id},{}\n", self.url(id)))
    }

    fn write(&self, name: &str, ids: Range<usize>) {
        if name.ends_with(".parquet") {
            let urls = text(ids.clone().map(|id| self.url(id)));
            write_parquet(&self.scratch, name, &batch([("id", text(ids)), ("url", urls)]));
        } else if name.ends_with(".zst") {
            self.scratch.write(name, zstd::encode_all(self.csv(ids).as_bytes(), 1).unwrap());
        } else {
            self.scratch.write(name, self.csv(ids));
        }
    }

    fn spawn(&self, words: &str) -> Child {
        let mut command = match &self.bucket {
            Some(bucket) => bucket.command(&self.scratch, &["ingest"]),
            None => self.scratch.command(&["ingest"]),
        };
        command.args(words.split_whitespace()).arg("--json").stdin(Stdio::piped()).spawn().unwrap()
    }

    /// Gives the summary.
    async fn ingest(&self, words: &str) -> Value {
        self.pipe("", words).await
    }

    async fn pipe(&self, input: &str, words: &str) -> Value {
        let mut child = self.spawn(words);
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        serde_json::from_str(&finish(child, 0).await.0).unwrap()
    }

    /// Gives the log.
    async fn refusal(&self, words: &str) -> String {
        finish(self.spawn(words), 1).await.1
    }

    /// Stops the run once it has asked for the row `held`, which it leaves in its checkpoint.
    async fn interrupt(&self, child: Child, held: usize) {
        eventually(|| self.scratch.origin.requests_for(&self.url(held)) > 0).await;
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        finish(child, 143).await;
    }

    async fn ids(&self) -> Vec<usize> {
        self.bucket.iter().for_each(|bucket| bucket.download(&self.scratch));
        let rows = self.scratch.rows().await;
        let mut ids: Vec<_> = rows.iter().map(|row| row["id"].text().parse().unwrap()).collect();
        ids.sort_unstable();
        ids
    }
}

fn counts(summary: &Value) -> Value {
    json!([summary["rows"], summary["skipped_lists"], summary["left_out"]["taken"]])
}

async fn no_path_repeats_a_list(site: Site) {
    for folder in ["in", "moved"] {
        site.write(&format!("{folder}/a.csv"), 0..30);
        site.write(&format!("{folder}/b.parquet"), 30..35);
    }
    site.write("in/copy.csv", 0..30);
    site.write("packed.csv.zst", 0..30);
    site.write("more.csv", 35..40);
    site.write("longer.csv", 35..43);
    site.write("head.csv", 0..20);
    for (inputs, wanted) in [
        ("in", json!([35, 1, null])),
        ("moved", json!([0, 2, null])),
        ("in/b.parquet --select id", json!([0, 1, null])),
        ("in/a.csv packed.csv.zst more.csv", json!([5, 2, null])),
        ("longer.csv", json!([3, 0, 5])),
        ("head.csv", json!([0, 1, null])),
    ] {
        assert_eq!(counts(&site.ingest(inputs).await), wanted, "{inputs}");
    }
    for (ids, rows) in [(0..30, 0), (35..45, 2), (45..50, 5), (45..50, 0)] {
        assert_eq!(site.pipe(&site.csv(ids), "-").await["rows"], rows);
    }
    site.write("saved.csv", 45..50);
    assert_eq!(site.ingest("saved.csv").await["rows"], 0);
    assert_eq!(site.ids().await, Vec::from_iter(0..50));
}

async fn unfinished_jobs_are_finished_from_any_path(site: Site) {
    for (name, ids) in [("a.csv", 97..100), ("b.parquet", 197..200), ("c.csv", 297..300)] {
        site.write(name, ids.clone());
        site.write(&format!("moved/{name}"), ids);
    }
    site.write("moved/0.csv", 0..2);
    site.write("moved/a.csv", 97..102);
    site.interrupt(site.spawn("a.csv"), 99).await;
    site.interrupt(site.spawn("b.parquet --state-dir elsewhere"), 199).await;
    site.interrupt(site.spawn("c.csv --job named"), 299).await;
    site.scratch.origin.release();
    let before = site.ids().await.len();
    assert_eq!(site.ingest("moved").await["rows"], 13 - before);
    for inputs in ["moved", "a.csv", "b.parquet --state-dir elsewhere", "c.csv --job named"] {
        assert_eq!(site.ingest(inputs).await["rows"], 0, "{inputs}");
    }
    assert_eq!(site.ids().await, [0, 1, 97, 98, 99, 100, 101, 197, 198, 199, 297, 298, 299]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_is_known_by_its_content() {
    no_path_repeats_a_list(Site::local()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_another_job_began_is_completed_once() {
    unfinished_jobs_are_finished_from_any_path(Site::local()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an S3 server"]
async fn a_table_in_a_bucket_knows_its_lists() {
    let site = || Site { scratch: Scratch::new(), bucket: Some(Folder::new()) };
    no_path_repeats_a_list(site()).await;
    unfinished_jobs_are_finished_from_any_path(site()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pipe_that_was_killed_goes_on_when_it_comes_again() {
    let site = Site::local();
    let mut child = site.spawn("- --checkpoint-interval 10ms");
    let mut pipe = child.stdin.take().unwrap();
    let (whole, start) = (site.csv(90..110), site.csv(90..95));
    let has_snapshot =
        |id: &u32| site.scratch.in_table(&format!("snapshot/snapshot-{id}")).exists();
    for part in [&start[..], &site.csv(90..100)[start.len()..]] {
        let next = (1..).find(|id| !has_snapshot(id)).unwrap();
        pipe.write_all(part.as_bytes()).unwrap();
        eventually(|| has_snapshot(&next)).await;
    }
    in_time(site.scratch.origin.stalled()).await;
    child.kill().unwrap();
    child.wait().unwrap();
    site.scratch.origin.release();
    site.pipe(&whole, "-").await;
    assert_eq!(site.ids().await, Vec::from_iter(90..110));

    // Its own end is gone, so the few lines after the last mark cannot be compared.
    let mut cut = site.spawn("-");
    cut.stdin.take().unwrap().write_all(site.csv(90..108).as_bytes()).unwrap();
    assert!(finish(cut, 1).await.1.contains("the start of a longer list"));
}

#[tokio::test(flavor = "multi_thread")]
async fn other_lists_run_at_once_and_the_same_list_does_not() {
    let site = Site::local();
    for (name, ids) in [("a.csv", 98..100), ("copy.csv", 98..100), ("b.csv", 0..2)] {
        site.write(name, ids);
    }
    let first = site.spawn("a.csv");
    in_time(site.scratch.origin.stalled()).await;
    assert_eq!(site.ingest("b.csv").await["rows"], 2);
    for same in ["copy.csv", "a.csv --state-dir elsewhere"] {
        assert!(site.refusal(same).await.contains("another run"), "{same}");
    }
    site.scratch.origin.release();
    finish(first, 0).await;

    // Of copies that start together, one adds the rows and the others skip them or are refused.
    let start = |nth| {
        site.write(&format!("{nth}.csv"), 2..6);
        site.spawn(&format!("{nth}.csv"))
    };
    for mut child in [0, 1, 2, 3].map(start) {
        in_time(tokio::task::spawn_blocking(move || child.wait())).await.unwrap().unwrap();
    }
    assert_eq!(site.ids().await, [0, 1, 2, 3, 4, 5, 98, 99]);
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_that_get_a_new_path_each_time_add_each_row_once() {
    let site = Site::local();
    for folder in ["a", "b", "c", "d"] {
        site.write(&format!("{folder}/0.csv"), 0..if folder < "c" { 9 } else { 14 });
        site.write(&format!("{folder}/1.parquet"), 14..20);
    }
    site.ingest("a --shard 0/2").await;
    assert!(site.refusal("b --shard 2/3").await.contains("started with 2 shards"));
    for words in ["b --shard 0/2", "c --shard 1/2", "c --shard 0/2"] {
        site.ingest(words).await;
    }
    assert_eq!(site.ids().await, Vec::from_iter(0..20));
    assert_eq!(counts(&site.ingest("d").await), json!([0, 2, null]));
    for shard in ["0/2", "1/2", "0/2"] {
        site.pipe(&site.csv(20..29), &format!("- --shard {shard}")).await;
    }
    assert_eq!(site.ids().await, Vec::from_iter(0..29));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trial_run_goes_on_and_another_choice_is_refused() {
    let site = Site::local();
    for name in ["a.csv", "b.csv", "c.csv", "d.csv"] {
        site.write(name, 0..10);
    }
    for (words, rows) in [("a.csv --limit 3", 3), ("b.csv --limit 3", 0), ("c.csv", 5)] {
        assert_eq!(site.ingest(&format!("{words} --where id<8")).await["rows"], rows, "{words}");
    }
    let log = site.refusal("d.csv --where id>5").await;
    assert!(log.contains("with --where \"id < 8\"") && log.contains("--skip-existing"), "{log}");
    assert_eq!(site.ingest("d.csv --where id>5 --skip-existing id").await["rows"], 2);

    // The values of a skipped list still count as seen.
    site.write("first.csv", 10..13);
    site.write("second.csv", 12..15);
    site.ingest("first.csv --distinct url").await;
    site.ingest("first.csv second.csv --distinct url").await;
    assert_eq!(site.ids().await, Vec::from_iter(0..15));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_job_name_or_another_partition_adds_the_rows_again() {
    let site = Site::local();
    for name in ["in/day=1/a.csv", "moved/day=1/x/a.csv", "moved/day=2/x/a.csv"] {
        site.write(name, 0..2);
    }
    for (words, rows) in [("in --job one", 2), ("in", 0), ("in --job two", 2), ("moved", 2)] {
        assert_eq!(site.ingest(words).await["rows"], rows, "{words}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_archived_list_revives_no_deleted_key() {
    let site = Site::local();
    let old = format!("id,op,url\n0,+I,{}\n99,+I,{}\n", site.url(0), site.url(99));
    site.scratch.write("old.csv", &old);
    site.scratch.write("archive/1.csv", &old);
    site.scratch.write("archive/2.csv", "id,op,url\n99,-D,\n");
    site.scratch.write("again.csv", &old);
    let keyed = "--primary-key id --row-kind op";
    site.interrupt(site.spawn(&format!("old.csv {keyed}")), 99).await;
    site.scratch.origin.release();
    for input in ["archive", "again.csv"] {
        site.ingest(&format!("{input} {keyed}")).await;
        assert_eq!(site.ids().await, [0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_first_rows_lose_no_change_to_a_key() {
    let site = Site::local();
    site.write("monday.csv", 0..2);
    site.write("tuesday.csv", 0..3);
    site.scratch.write("deletes.csv", "id,op,url\n0,-D,\n");
    site.write("longer.csv", 0..4);
    site.write("shorter.csv", 0..1);
    for input in ["monday.csv --primary-key id", "tuesday.csv", "deletes.csv --row-kind op"] {
        site.ingest(input).await;
    }
    for input in ["longer.csv", "shorter.csv"] {
        assert!(site.refusal(input).await.contains("later lists may have changed"), "{input}");
    }
    site.write("tuesday.csv", 0..5);
    site.ingest("tuesday.csv deletes.csv --select id").await;
    assert_eq!(site.ids().await, [1, 2, 3, 4]);
    site.ingest("shorter.csv --job again").await;
    assert_eq!(site.ids().await, [0, 1, 2, 3, 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rest_of_an_older_list_does_not_undo_a_newer_one() {
    for first in ["in/1.csv", "in"] {
        let site = Site::local();
        let old = format!("id,op,url\n0,+I,{}\n99,+I,{}\n", site.url(0), site.url(99));
        site.scratch.write("in/1.csv", &old);
        site.interrupt(site.spawn(&format!("{first} --primary-key id --row-kind op")), 99).await;
        site.scratch.origin.release();
        site.scratch.write("in/2.csv", "id,op,url\n99,-D,\n");
        for input in ["in/2.csv", "in"] {
            site.ingest(input).await;
        }
        assert_eq!(site.ids().await, [0], "{first}");
        assert_eq!(site.ingest("in").await["rows"], 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_gave_no_row_blocks_no_job() {
    for choice in ["", "--skip-existing url"] {
        let site = Site::local();
        for (name, ids) in [("a", 0..2), ("b", 2..4), ("c", 4..6)] {
            site.write(&format!("in/{name}.csv"), ids);
        }
        for (input, rows) in [("in/a.csv", 0), ("in/b.csv", 0), ("in", 2)] {
            assert_eq!(site.ingest(&format!("{input} --where id>3 {choice}")).await["rows"], rows);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn skipping_stored_values_settles_any_doubt_about_a_list() {
    let site = Site::local();
    site.write("week-1.csv", 0..60);
    site.ingest("week-1.csv").await;
    fs::remove_file(site.scratch.path("week-1.csv")).unwrap();
    site.scratch.write("week-2.csv", site.csv(0..55) + &site.csv(60..62)[7..]);
    assert!(site.refusal("week-2.csv").await.contains("--skip-existing"));
    assert_eq!(site.ingest("week-2.csv --skip-existing url").await["rows"], 2);
    site.write("in/a.csv", 62..66);
    site.ingest("in/a.csv --where id<64").await;
    site.ingest("in --skip-existing url").await;
    assert_eq!(site.ids().await, Vec::from_iter(0..66));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_holds_over_the_jobs_of_one_run() {
    let site = Site::local();
    site.write("in/a.csv", 0..10);
    site.write("in/b.csv", 10..40);
    for words in ["in/b.csv --limit 2", "in --limit 15", "in --limit 15"] {
        site.ingest(words).await;
    }
    assert_eq!(site.ids().await, Vec::from_iter(0..15));
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_of_one_line_share_the_entries_of_the_log() {
    let site = Site::local();
    for (name, id) in (0..64).map(|id| (id, id)).chain([(64, 7)]) {
        let row = json!([{"id": id.to_string(), "url": site.url(id)}]);
        site.scratch.write(&format!("in/{name:02}.json"), row.to_string());
    }
    assert_eq!(counts(&site.ingest("in").await), json!([64, 1, null]));
    assert!(crate::support::files_in(site.scratch.in_table("blobflow/.lists")).len() < 16);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_followed_folders_lists_count_as_taken_while_it_runs() {
    let site = Site::local();
    site.write("inbox/a.csv", 0..3);
    site.write("inbox/copy.csv", 0..3);
    let follower = site.spawn("inbox --follow --checkpoint-interval 10ms");
    let entries = || crate::support::files_in(site.scratch.in_table("blobflow/.lists"));
    let is_done = |path: &_| fs::read_to_string(path).is_ok_and(|it| it.contains("\"done\":[["));
    eventually(|| entries().iter().any(is_done)).await;
    assert_eq!(counts(&site.ingest("inbox/a.csv").await), json!([0, 1, null]));
    kill_process(Pid::from_child(&follower), Signal::TERM).unwrap();
    finish(follower, 143).await;
    assert_eq!(site.ids().await, [0, 1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_takes_no_list_twice() {
    let site = Site::local();
    let run = async |words: &str| {
        download::summary(&site.scratch, &format!("{words} --output out --key id")).await
    };
    site.write("in/a.csv", 0..4);
    site.write("in/copy.csv", 0..4);
    assert_eq!(counts(&run("in").await), json!([4, 1, null]));
    site.write("moved/a.csv", 0..6);
    assert_eq!(counts(&run("moved").await), json!([2, 0, 4]));
    let fifo = site.scratch.path("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    for (ids, rows) in [(0..6, 0), (6..8, 2), (6..9, 1)] {
        let (fifo, content) = (fifo.clone(), site.csv(ids));
        std::thread::spawn(move || fs::write(fifo, content).unwrap());
        assert_eq!(run("fifo").await["rows"], rows);
    }
    assert_eq!(download::listed_in(&site.scratch.path("out")).len(), 9);
}
