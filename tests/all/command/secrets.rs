//! Secrets come from files and variables, and reach neither an error nor another user.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use blobflow::testing::Behaviour::{Held, Ok as Good};
use rustix::process::Signal;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use serde_json::{Value, json};

use super::signal;
use crate::s3::mock::{Act, Mock, log_of};
use crate::support::{Scratch, eventually, files_in, finish};

#[tokio::test(flavor = "multi_thread")]
async fn headers_come_from_a_variable_and_from_files_as_people_save_them() {
    let text = "# CDN\r\n\r\n 127.0.0.1 = X-File: hunter2 \r\n'127.0.0.1=X-Both: file'\r\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [text.into(), format!("\u{feff}{text}").into_bytes(), utf16] {
        let (scratch, server) = (Scratch::new(), Mock::start(|_| Act::Serve));
        server.put("lake/a", b"body");
        scratch.write("urls.txt", format!("{}/lake/a\n", server.endpoint));
        scratch.write("headers", content);
        let mut command = scratch.command(&["ingest", "urls.txt", "--header", "@headers", "-v"]);
        command.env("BLOBFLOW_HEADER", "127.0.0.1=X-Variable: hunter2\n127.0.0.1=x-both: variable");
        log_of(&mut command, 0).await;
        let request = &server.requests(|_| true)[0];
        let sent = ["x-file", "x-variable", "x-both"].map(|name| request.header(name));
        assert_eq!(sent, ["hunter2", "hunter2", "file"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn storage_options_come_from_a_pipe_and_from_variables() {
    let (scratch, store) = (Scratch::new(), Mock::start(|_| Act::Serve));
    store.put("source/a", b"body");
    scratch.write("urls.csv", "url\ns3://source/a\n");
    scratch.write("keys", "AWS_ACCESS_KEY_ID=\"file\"\nAWS_SECRET_ACCESS_KEY=hunter2\n");
    let mut command = store.ingest(&scratch, &["@/dev/stdin"]);
    command.args(["--allow-bucket", "source"]).env("BLOBFLOW_FETCH_STORAGE_OPTION", "@keys");
    command.env("BLOBFLOW_STORAGE_OPTION", "access_key_id=variable\nregion=eu-north-1");
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"access_key_id=pipe\n").unwrap();
    finish(child, 0).await;
    assert!(!store.requests(|it| it.path == "source/a").is_empty());
    for request in store.requests(|_| true) {
        let is_fetch = request.path.starts_with("source");
        let wanted = if is_fetch { ("file", "us-east-1") } else { ("pipe", "eu-north-1") };
        assert_eq!((request.key(), request.region()), wanted, "{}", request.path);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mistake_names_its_place_and_quotes_no_secret() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 1)]);
    scratch.write("bare", "# The token\nhunter2\n");
    scratch.write("remark", "region=\"a #1\"\nsession_token=hunter2 # old\n");
    scratch.write("empty", "");
    let cases = [
        ("status --storage-option @remark", "remark, line 2: put a comment on its own line"),
        ("ingest urls.csv --header @empty", "cannot read empty: it is empty"),
        ("ingest urls.csv --header @bare", "bare, line 2: use HOST=NAME:VALUE"),
        ("ingest urls.csv --header @absent", "--header: cannot read absent"),
        ("ingest urls.csv --header @/dev/zero", "text file of up to 1 MiB"),
        ("ingest urls.csv --header a.test=X-Key: hunter2", "--header: use HOST=NAME:VALUE"),
        ("retry --header a.test=Authorization:Bearer hunter2", "unexpected argument 'redacted'"),
        ("clean --storage-option secret_access_key hunter2", "unexpected argument 'redacted'"),
        ("status --storage-option secret_access_key hunter2", "use KEY=VALUE"),
        ("status --storage-option a=b --storage-optoin=c=hunter2", "'--storage-optoin'"),
        ("clean https://me:hunter2@a.test", "https://redacted@a.test"),
        ("status https://me:hunter2@a.test", "not both"),
        ("retry --dns-server https://me:hunter2@a.test", "https://redacted@a.test"),
    ];
    for (arguments, expected) in cases {
        let log = log_of(&mut scratch.command(&Vec::from_iter(arguments.split(' '))), 2).await;
        assert!(log.contains(expected), "{arguments}: {log}");
    }
    let log =
        log_of(scratch.command(&["status"]).env("BLOBFLOW_STORAGE_OPTION", "hunter2"), 2).await;
    assert!(log.contains("BLOBFLOW_STORAGE_OPTION, line 1: use KEY=VALUE"), "{log}");
}

/// Starts the command so that a file's mode binds it, even as root.
fn spawn_unprivileged(mut command: Command) -> Child {
    let spawn = move || {
        for power in [CapabilitySet::DAC_OVERRIDE, CapabilitySet::DAC_READ_SEARCH] {
            // Only this thread loses it, and any user but root has none to lose.
            let _ = remove_capability_from_bounding_set(power);
        }
        command.spawn().unwrap()
    };
    std::thread::spawn(spawn).join().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_its_user_reads_a_checkpoint_and_others_still_see_the_job() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 1), (Held, 3 << 20)]);
    scratch.write("warehouse/default.db/t/blobflow/crawl/draft", "left by a kill");
    let ingest = ["ingest", "urls.csv", "--job=crawl", "--primary-key=id"];
    let child = scratch.command(&ingest).spawn().unwrap();
    eventually(|| scratch.origin.requests() == 2).await;
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let spills = fs::read_dir(scratch.path("spill")).unwrap().map(|it| mode(&it.unwrap().path()));
    assert_eq!(spills.max(), Some(0o700));
    signal(&child, Signal::TERM);
    finish(child, 143).await;

    let state = scratch.in_table("blobflow/crawl");
    assert_eq!(mode(&state.join("checkpoint-1")), 0o600);
    fs::set_permissions(state.join("checkpoint-1"), Permissions::from_mode(0o000)).unwrap();
    fs::remove_file(state.join("committed-1")).unwrap();
    let run = async |arguments: &[&str], code| {
        finish(spawn_unprivileged(scratch.command(arguments)), code).await
    };
    let status: Value = serde_json::from_str(&run(&["status", "--json"], 0).await.0).unwrap();
    let job = &status["jobs"][0];
    assert_eq!((&job["phase"], &job["rows_waiting"]), (&json!("commit_pending"), &Value::Null));
    let files = files_in(scratch.in_table("bucket-0"));
    run(&["clean"], 0).await;
    assert_eq!(files_in(scratch.in_table("bucket-0")), files);
    assert!(run(&ingest, 1).await.1.contains("Permission denied"));
}
