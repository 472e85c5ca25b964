//! The `blobflow` binary, run as a user would.

mod secrets;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use blobflow::testing::Behaviour::{Forbidden, Held, NotFound, Ok as Good, Slow};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Cell, Scratch, eventually, finish, in_time};

const BOTH: [&str; 2] = ["--null-on-missing", "--null-on-fetch-failure"];

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Reads the log up to the line that holds `text`.
fn wait_for_log(child: &mut Child, text: &str) -> String {
    let lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    lines.map(Result::unwrap).find(|line| line.contains(text)).expect("the command ended")
}

/// The same command under a shell's `ulimit`.
fn limited(scratch: &Scratch, limit: &str, arguments: &[&str]) -> Child {
    let plain = scratch.command(arguments);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("trap '' XFSZ; ulimit {limit}; exec \"$@\""), "sh"]);
    shell.arg(plain.get_program()).args(plain.get_args()).current_dir(scratch.path(""));
    shell.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_summary_gives_rows_bytes_reasons_hosts_and_the_snapshot() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 1000), (NotFound, 1), (NotFound, 1), (Forbidden, 1), (Good, 24)]);
    let (text, _) = scratch.run(&["ingest", "urls.csv", BOTH[0], BOTH[1]], 0).await;
    let host = scratch.origin.address();
    let lines = format!(
        "rows      5\nbytes     1.0 KiB\nNULLs     3\n          2 not_found\n          1 http_4xx\n\
         snapshot  1\nfailures  3 at {host}\n"
    );
    assert!(text.starts_with("default.t: finished after") && text.ends_with(&lines), "{text}");

    // Another spelling of the same path is the same job, which has nothing left to do.
    let (text, _) = scratch.run(&["ingest", "./spill/../urls.csv", "--json"], 0).await;
    let summary: Value = serde_json::from_str(&text).unwrap();
    let fields = ["outcome", "rows", "nulls", "snapshot"].map(|name| summary[name].clone());
    assert_eq!(fields, [json!("finished"), json!(0), json!({}), json!(1)]);
    assert_eq!(scratch.origin.requests(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_exit_with_2_and_failures_with_1_and_both_name_the_remedy() {
    let scratch = Scratch::new();
    scratch.url_list(&[(NotFound, 1)]);
    let cases: [(&[&str], i32, &str); 11] = [
        (&["--shard", "0/2", "--primary-key", "id"], 2, "drop --shard"),
        (&["--table-option", "file.compression=foo"], 1, "file.compression=foo"),
        (&["--timeout", "soon"], 2, "--timeout"),
        (&["--concurrency", "0"], 2, "concurrency"),
        (&["--shard", "4/4"], 2, "K from 0"),
        (&["--job", "../up"], 2, "ASCII letters"),
        (&["--header", "Authorization: secret"], 2, "example.com=Name: value"),
        (&["--staging", "direct", BOTH[1]], 2, "drop it or --null-on-fetch-failure"),
        (&["--fetch", "link"], 1, "id"),
        (&["--partition-retention", "7d"], 1, "--partition-by"),
        (&[], 1, "--null-on-missing"),
    ];
    for (flags, code, remedy) in cases {
        let (_, log) = scratch.run(&[&["ingest", "urls.csv"], flags].concat(), code).await;
        assert!(log.contains(remedy) && !log.contains("secret"), "{flags:?}: {log}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_stops_the_job_and_the_same_command_completes_it() {
    for (kind, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let (scratch, objects) = (Scratch::new(), [(Good, 10), (Held, 3 << 20)]);
        scratch.url_list(&objects);
        let arguments = ["ingest", "urls.csv", BOTH[0], BOTH[1]];
        let child = scratch.command(&arguments).spawn().unwrap();
        in_time(scratch.origin.stalled()).await;
        let (_, busy) = scratch.run(&arguments, 1).await;
        assert!(busy.contains("another run of this job"), "{busy}");
        signal(&child, kind);
        assert!(finish(child, code).await.0.contains("stopped"));
        scratch.assert_no_spill();
        assert!(!scratch.column("blob").await.contains(&Cell::Null));
        scratch.origin.release();
        scratch.run(&arguments, 0).await;
        scratch.assert_whole(&objects).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn the_command_takes_no_huge_pages() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Held, 10)]);
    let child = scratch.command(&["ingest", "urls.csv"]).spawn().unwrap();
    in_time(scratch.origin.stalled()).await;
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    scratch.origin.release();
    finish(child, 0).await;
    assert!(status.contains("THP_enabled:\t0"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_signal_cancels_a_stop_that_waits() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    let lock =
        std::fs::File::open(scratch.write("warehouse/default.db/t/blobflow/.commit-lock", ""))
            .unwrap();
    lock.lock().unwrap();
    let mut child = scratch.command(&["ingest", "urls.csv"]).spawn().unwrap();
    eventually(|| !scratch.files("checkpoint-1").is_empty()).await;
    signal(&child, Signal::INT);
    wait_for_log(&mut child, "signal again");
    signal(&child, Signal::INT);
    assert!(finish(child, 130).await.0.contains("cancelled"));
    assert_eq!(scratch.rows().await, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_lose_and_repeat_nothing_and_their_spill_is_swept() {
    let scratch = Scratch::new();
    let objects: Vec<_> =
        (0..300).map(|n| (Slow, if n % 50 == 0 { 2 << 20 } else { 900 })).collect();
    scratch.url_list(&objects);
    let arguments = ["ingest", "urls.csv", "--checkpoint-interval", "10ms", "--concurrency", "8"];
    for (round, tasks) in (1..).zip(["1", "3", "2", "1"]) {
        let mut child = scratch.command(&arguments).args(["--parallelism", tasks]).spawn().unwrap();
        in_time(scratch.origin.requested(60 * round)).await;
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(std::fs::read_dir(scratch.path("spill")).unwrap().count() > 0);
    scratch.run(&arguments, 0).await;
    scratch.assert_whole(&objects).await;
    scratch.assert_no_spill();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_fails_the_job_and_few_descriptors_only_slow_it() {
    let scratch = Scratch::new();
    let objects: Vec<_> = (0..300).map(|n| (Slow, if n == 0 { 6 << 20 } else { 10 })).collect();
    scratch.url_list(&objects);
    let arguments = ["ingest", "urls.csv", BOTH[0], BOTH[1], "--host-concurrency", "500"];
    let (_, log) = finish(limited(&scratch, "-f 4096", &arguments), 1).await;
    assert!(log.contains("spill"), "{log}");
    finish(limited(&scratch, "-n 96", &arguments), 0).await;
    scratch.assert_whole(&objects).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn shuffled_rows_over_300_expired_days_make_few_files_under_256_descriptors() {
    let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(4));
    let mut days: Vec<_> = (0..4000).map(|n| n % 300).collect();
    random.shuffle(&mut days);
    let line = |(id, day): (usize, &usize)| {
        let url = scratch.origin.url(Good, 50, &id.to_string());
        format!("{id},2020-{:02}-{:02},{url}\n", 1 + day / 25, 1 + day % 25)
    };
    scratch.write(
        "urls.csv",
        "id,day,url\n".to_owned() + &days.iter().enumerate().map(line).collect::<String>(),
    );
    let flags = ["ingest", "urls.csv", "--partition-by", "day", "--partition-retention", "7d"];
    let (text, _) =
        finish(limited(&scratch, "-n 256", &[&flags[..], &["--json"]].concat()), 0).await;
    scratch.assert_whole(&[(Good, 50); 4000]).await;
    // One file for each partition and checkpoint, however slow this machine is.
    let snapshots =
        serde_json::from_str::<Value>(&text).unwrap()["snapshot"].as_u64().unwrap() as usize;
    let mut folders: Vec<_> =
        scratch.files(".blob").iter().map(|it| it.parent().unwrap().to_owned()).collect();
    folders.sort();
    let files: Vec<_> = folders.chunk_by(|one, other| one == other).map(<[_]>::len).collect();
    assert!(
        files.len() == 300 && files.iter().all(|count| *count <= snapshots.min(4)),
        "{files:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn follow_picks_up_lists_logs_partitions_serves_metrics_and_is_quiet_when_idle() {
    let scratch = Scratch::new();
    let list = |n: u32| {
        let draft = scratch.write(
            "draft",
            format!("id,day,url\n{n},29990101,{}\n", scratch.origin.url(Good, 9, &n.to_string())),
        );
        std::fs::File::open(&draft).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        std::fs::rename(draft, scratch.path(&format!("inbox/{n}.csv"))).unwrap();
    };
    std::fs::create_dir(scratch.path("inbox")).unwrap();
    list(0);
    let flags = ["--checkpoint-interval", "20ms", "--metrics-addr", "127.0.0.1:0", "--verbose"];
    let partitions = ["--partition-by", "day", "--partition-retention", "1d"];
    let mut child = scratch
        .command(&["ingest", "inbox", "--follow"])
        .args(flags)
        .args(partitions)
        .spawn()
        .unwrap();
    let line = wait_for_log(&mut child, "metrics are at");
    let address = line.split("//").nth(1).unwrap().trim_end_matches("/metrics").to_owned();
    assert!(wait_for_log(&mut child, "partition is Active").contains("day=29990101"));
    list(1);
    let scrape = || {
        let (mut server, mut page) =
            (std::net::TcpStream::connect(&address).unwrap(), String::new());
        server.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        server.read_to_string(&mut page).map(|_| page).unwrap()
    };
    while !scrape().contains("\nblobflow_sink_committed_rows_total 2\n") {
        wait_for_log(&mut child, "checkpoint committed");
    }
    (0..5).for_each(|_| drop(wait_for_log(&mut child, "checkpoint committed")));
    let page = scrape();
    assert!(page.contains("\nblobflow_sink_snapshot 2\n"), "{page}");
    for gauge in ["sink_fetch_waiting", "sink_fetch_held", "input_bytes_read"] {
        assert!(page.contains(&format!("# TYPE blobflow_{gauge} gauge\n")), "{page}");
    }
    assert!(page.contains("# TYPE blobflow_sink_fetch_latency_seconds summary\n"), "{page}");
    signal(&child, Signal::TERM);
    finish(child, 143).await;
    scratch.assert_whole(&[(Good, 9); 2]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn standard_input_is_read_and_says_that_it_cannot_resume() {
    let scratch = Scratch::new();
    let mut child = scratch
        .command(&["ingest", "-", "--job", "piped", "--format", "txt", "--details", "size"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(child.stdin.take().unwrap(), "{}", scratch.origin.url(Good, 9, "a")).unwrap();
    assert_eq!(finish(child, 0).await.1.matches("cannot resume").count(), 1);
    let row = &scratch.rows().await[0];
    assert_eq!((&row["blob"], row["blob_size"].text()), (&Cell::body("a", 9), "9"));
}

#[test]
fn help_has_examples_and_completions_know_the_flags() {
    let output = |arguments: [&str; 2]| {
        let output = Command::new(env!("CARGO_BIN_EXE_blobflow")).args(arguments).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(output(["ingest", "--help"]).contains("Examples:\n  blobflow ingest urls.csv"));
    assert!(output(["completions", "bash"]).contains("--null-on-missing"));
}

#[tokio::test]
async fn a_failure_that_a_setting_caused_names_its_flag() {
    let scratch = Scratch::new();
    scratch.write("files.txt", format!("{}\n", scratch.write("a", "abc").display()));
    let log = scratch.run(&["ingest", "files.txt"], 1).await.1;
    assert!(log.contains("To read it, set --allow-files"), "{log}");
    let arguments = ["ingest", "files.txt", "--allow-files", ".", "--max-size", "2"];
    let log = scratch.run(&arguments, 1).await.1;
    assert!(log.contains("To fetch it, raise --max-size"), "{log}");
}
