//! The flags, JSON keys and derived job name of 0.1.0.

use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use blobflow::testing::Behaviour::{DownOnce, NotFound, Ok};
use serde_json::Value;

use crate::support::Scratch;

// `|` lists each value that a flag takes, and `+` marks a flag that may be repeated.
const GLOBAL: &str = "--verbose -v --quiet -q";
const TABLE: &str =
    "--warehouse=lake|s3://bucket/lake --table=db.t +--storage-option=a=b --single-writer --json";
const RUN: &str = "--checkpoint-interval=5s +--spill-dir=d --metrics-addr=127.0.0.1:0 --driver=1";
const FETCH: &str = "
    --concurrency=8 --host-concurrency=8 --host-rate=0.5 --bandwidth=50MB --timeout=10m
    --connect-timeout=1s --idle-timeout=500ms --retries=0 --max-size=16GiB --max-failure-ratio=0.5
    --memory=64MiB --spill-threshold=4096 +--allow-files=d +--allow-bucket=s3://bucket
    +--fetch-storage-option=a=b --public-only +--dns-server=127.0.0.1|127.0.0.1:53|::1
    --user-agent=text +--header=host=name:value +--ca-cert=file --insecure --robots-tags=a,b|
    --robots-txt +--fetch=url|url:blob +--verify-hash=md5|md5:blob";
const INGEST: &str = "
    --null-on-missing --null-on-missing=true|false --null-on-fetch-failure
    --null-on-fetch-failure=true|false +--details=size,content-type,sha256 --staging=staged|direct
    +--table-option=a=b +--partition-by=a,b --partition-retention=7d
    --partition-format=hour|day|month|quarter|year --partition-time=a --time-zone=Europe/Berlin
    +--primary-key=a,b --row-kind=op +--columns=a,b --format=txt|csv|tsv|json|jsonl|parquet|CSV
    --tsv-quotes --bad-records=file --follow --shard=0/4 --job=name --state-dir=d
    --parallelism=1|128";
const RETRY: &str = "
    +--reason=not_found,http_4xx,http_5xx,invalid_uri,dns,resolver,tls,connect,timeout,protocol
    --reason=body,changed,too_large,redirect,refused,unreadable,opted_out,robots_txt,hash_mismatch";
const EXPORT: &str = "
    --format=files|webdataset +--columns=a,b --key=id --caption=text --extension=jpg
    --shard-samples=10 --shard-size=1GiB";

/// The parser checks each argument as it meets it, so `--help` at the end shows that all before it
/// were accepted, and nothing runs.
fn is_accepted(arguments: &[&str]) -> bool {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.args(arguments).arg("--help").output().unwrap().status.success()
}

#[test]
fn every_flag_takes_the_values_that_it_took() {
    let commands: [(&[&str], &[&str]); 8] = [
        (&[], &[GLOBAL, "--version -V -h"]),
        (&["ingest", "a.csv", "-"], &[GLOBAL, TABLE, RUN, FETCH, INGEST]),
        (&["retry"], &[GLOBAL, TABLE, RUN, FETCH, RETRY]),
        (&["status"], &[GLOBAL, TABLE, "+--state-dir=d"]),
        (&["verify"], &[GLOBAL, TABLE]),
        (&["clean"], &[GLOBAL, TABLE, "+--state-dir=d --dry-run"]),
        (&["export", "folder"], &[GLOBAL, TABLE, RUN, EXPORT]),
        (&["completions"], &[GLOBAL, "bash elvish fish powershell zsh"]),
    ];
    for (command, flags) in commands {
        for flag in flags.iter().flat_map(|flags| flags.split_whitespace()) {
            let (flag, times) = flag.strip_prefix('+').map_or((flag, 1), |flag| (flag, 2));
            let spellings = match flag.split_once('=') {
                Some((name, all)) => all.split('|').map(|it| format!("{name}={it}")).collect(),
                None => vec![flag.to_owned()],
            };
            for spelling in spellings {
                let arguments = [command, &vec![spelling.as_str(); times]].concat();
                assert!(is_accepted(&arguments), "{arguments:?}");
            }
        }
    }
    for wrong in [&["--none"][..], &["--staging=none"], &["--job=a", "--job=b"], &["--json=a"]] {
        assert!(!is_accepted(&[&["ingest"], wrong].concat()), "`--help` hides {wrong:?}");
    }
}

/// Each word of `keys` is a JSON pointer without its first slash, and the type of its value.
fn assert_keys(report: &str, keys: &str) {
    let report: Value = serde_json::from_str(report).unwrap();
    for (key, kind) in keys.split_whitespace().map(|word| word.split_once(':').unwrap()) {
        let found = match report.pointer(&format!("/{key}")) {
            Some(Value::Null) => "null",
            Some(Value::Bool(_)) => "bool",
            Some(Value::Number(number)) if number.is_u64() => "count",
            Some(Value::Number(_)) => "fraction",
            Some(Value::String(_)) => "text",
            Some(Value::Array(_)) => "list",
            Some(Value::Object(_)) => "object",
            None => "nothing",
        };
        assert_eq!(found, kind, "{key} in {report}");
    }
}

#[tokio::test]
async fn every_report_has_the_keys_that_it_had() {
    let scratch = Scratch::new();
    let list = scratch.url_list(&[(Ok, 100), (NotFound, 100), (DownOnce, 100)]);
    let run = async |arguments: &str, code| {
        scratch.run(&arguments.split(' ').chain(["--json"]).collect::<Vec<_>>(), code).await.0
    };
    let job = "outcome:text error:null table:text seconds:fraction bytes:count snapshot:count";
    let fetches = format!("nulls/not_found:count failing_hosts:object {job}");

    let report =
        run("ingest urls.csv --null-on-missing --null-on-fetch-failure --retries 0", 0).await;
    assert_keys(&report, &format!("job:text rows:count bad_records:count {fetches}"));
    // A job that was begun without `--job` resumes only under the same name.
    let hash = xxhash_rust::xxh3::xxh3_64(list.canonicalize().unwrap().as_os_str().as_bytes());
    assert!(report.contains(&format!(r#""job":"urls-csv-{hash:016x}""#)), "{report}");
    assert!(report.contains(r#""outcome":"finished""#), "{report}");

    assert_keys(&run("retry", 0).await, &format!("filled:count skipped:object {fetches}"));
    let keys = format!("samples:count skipped:count shards:count {job}");
    assert_keys(&run("export out", 0).await, &keys);
    assert_keys(
        &run("status", 0).await,
        "table:text snapshot:count rows:count columns/0/name:text columns/0/objects:count
         columns/0/bytes:count columns/0/nulls/not_found:count jobs/1/name:text jobs/1/phase:text
         jobs/1/rows:count jobs/1/snapshot:count jobs/1/committed_at:count jobs/1/lists_done:count
         jobs/1/rows_waiting:count jobs/1/problem:null",
    );

    let blobs = scratch.files(".blob");
    let name = blobs[0].file_name().unwrap().to_str().unwrap();
    std::fs::write(blobs[0].with_file_name(name.replace(".blob", "0.blob")), "left").unwrap();
    assert_keys(
        &run("clean --dry-run", 0).await,
        "table:text dry_run:bool kept:list removed/0/path:text removed/0/bytes:count
         removed/0/job:text removed/0/phase:text",
    );
    blobs.iter().for_each(|blob| std::fs::remove_file(blob).unwrap());
    assert_keys(
        &run("verify", 1).await,
        "table:text snapshot:count rows:count files:count bytes:count problems/0/path:text
         problems/0/reason:text",
    );

    let report = run("ingest urls.csv --job strict --null-on-missing=false", 1).await;
    assert_keys(&report, "error:text snapshot:null");
    assert!(report.contains(r#""outcome":"failed""#), "{report}");
}
