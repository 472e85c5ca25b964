//! Tables in a REST catalog.

mod server;

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use blobflow::lookup::Resolver;
use blobflow::prelude::*;
use blobflow::table::{RestCatalog, TableError};
use blobflow::testing::Behaviour::{DownOnce, Ok as Good};
use serde_json::{Value, json};

use self::server::{Act, Request, Server, TOKEN, WAREHOUSE};
use crate::pauses::Pause;
use crate::s3::mock::{self, Mock, Once, Response};
use crate::support::{Cell, Feed, Scratch, checkpoint_until, eventually, finish, python};

const INGEST: [&str; 2] = ["ingest", "urls.csv"];

/// The server keeps its tables in the scratch warehouse, where the tests' readers find them.
fn start(script: impl Fn(&Request) -> Act + Send + Sync + 'static) -> (Scratch, Server) {
    let scratch = Scratch::new();
    let server = Server::start(&scratch.path("warehouse"), script);
    (scratch, server)
}

/// Its environment names no server at all.
fn command(scratch: &Scratch, url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.args(arguments).args(["--catalog", url, "--table", "t"]);
    command.env_clear().current_dir(scratch.path("")).env("HOME", scratch.path(""));
    command.env("TMPDIR", scratch.path("")).env("AWS_EC2_METADATA_DISABLED", "true");
    command.env("BLOBFLOW_CATALOG_TOKEN", format!("{TOKEN}\n"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Gives standard output and standard error as one text, which must hold no secret.
async fn output_of(command: &mut Command, code: i32) -> String {
    let (out, log) = finish(command.spawn().unwrap(), code).await;
    assert!(!out.contains(TOKEN) && !log.contains(TOKEN), "{out}{log}");
    out + &log
}

async fn run(scratch: &Scratch, server: &Server, arguments: &[&str], code: i32) -> String {
    output_of(&mut command(scratch, &server.url, arguments), code).await
}

async fn table(server: &Server) -> Table {
    RestCatalog::new(&server.url).warehouse(WAREHOUSE).token(TOKEN).table("t").await.unwrap()
}

fn sink(scratch: &Scratch, table: &Table) -> BlobSink {
    BlobSink::new(table.clone()).fetcher(scratch.fetcher().build().unwrap()).fetch("url", "blob")
}

/// Every snapshot in the table's folder is one that the server accepted.
fn assert_no_commit_bypassed(scratch: &Scratch, server: &Server) {
    let accepted = server.snapshots();
    for file in std::fs::read_dir(scratch.in_table("snapshot")).unwrap().map(|it| it.unwrap()) {
        if file.file_name().to_string_lossy().starts_with("snapshot") {
            let stored: Value =
                serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
            assert!(accepted.contains(&stored), "{stored}");
        }
    }
}

#[tokio::test]
async fn a_new_table_gets_the_catalogs_default_options_unless_it_has_its_own() {
    let (scratch, server) = start(|_| Act::Serve);
    scratch.url_list(&[(Good, 10)]);
    run(&scratch, &server, &[&INGEST[..], &["--table-option", "owner=me"]].concat(), 0).await;
    let options = server.state().tables["default.t"].schema.options().clone();
    assert_eq!([&options["snapshot.time-retained"], &options["owner"]], ["30 d", "me"]);
}

#[tokio::test]
async fn every_command_works_through_the_catalog() {
    let (scratch, server) = start(|_| Act::Serve);
    let missing = run(&scratch, &server, &["status"], 1).await;
    assert!(missing.contains(&format!("no table at {} (default.t)", server.url)), "{missing}");
    let objects = [(Good, 10), (DownOnce, 9000)];
    scratch.url_list(&objects);
    let flags = ["--warehouse", WAREHOUSE, "--null-on-fetch-failure", "--retries", "0"];
    let ingest = [&INGEST[..], &flags].concat();
    run(&scratch, &server, &ingest, 0).await;
    let again = [&ingest[..], &["--add-columns", "--details", "size"]].concat();
    assert!(run(&scratch, &server, &again, 0).await.contains("resuming"));
    run(&scratch, &server, &["retry"], 0).await;
    scratch.assert_whole(&objects).await;
    assert_eq!(scratch.column("blob_size").await, [Cell::Null, "9000".into()]);
    assert_eq!(server.state().tables["default.t"].schema.id(), 1);

    for (arguments, expected) in [
        (&["status"][..], ": finished"),
        (&["verify"], "intact"),
        (&["clean"], "removed 0 files"),
        (&["report"], "wrote"),
        (&["export", "out", "--key", "id"], "finished"),
    ] {
        let output = run(&scratch, &server, arguments, 0).await;
        assert!(output.contains(expected), "{output}");
    }
    assert_eq!(server.snapshots().len(), 2);
    assert_no_commit_bypassed(&scratch, &server);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_fences_a_paused_retry_through_the_catalog() {
    let ((scratch, server), pause) = (start(|_| Act::Serve), Pause::after(0));
    scratch.url_list(&[(DownOnce, 300)]);
    let flags = ["--null-on-fetch-failure", "--retries", "0", "--primary-key", "id"];
    run(&scratch, &server, &[&INGEST[..], &flags].concat(), 0).await;
    let retry =
        blobflow::retry::Retry::new(table(&server).await, scratch.fetcher().build().unwrap());
    pause.at(&scratch.faults, "table.before_commit");
    let job = Job::builder(retry.state_dir()).fail_points(scratch.faults.clone()).build();
    let erase = async {
        scratch.write("ids.txt", "0");
        run(&scratch, &server, &["erase", "--column", "id", "--values", "ids.txt", "--purge"], 0)
            .await;
        assert!(!crate::erase::is_stored(&scratch, 0));
    };
    pause.around(retry.start(job).await.unwrap().wait(), erase).await.unwrap_err();
    assert_eq!(scratch.column("blob").await, [Cell::Null]);
    assert_no_commit_bypassed(&scratch, &server);
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_and_schemas_happen_once_when_answers_are_lost() {
    // Each request that changes something first loses its answer, and then finds the server busy.
    let tries = Mutex::new(Vec::new());
    let (scratch, server) = start(move |request| {
        let mut tries = tries.lock().unwrap();
        tries.push(request.body.clone());
        match tries.iter().filter(|it| **it == request.body).count() {
            1 if request.method == "POST" => Act::LoseAnswer,
            2 if request.method == "POST" && !request.is_commit() => Act::Fail(503),
            _ => Act::Serve,
        }
    });
    let (table, feed, objects) = (table(&server).await, Feed::default(), [(Good, 10); 3]);
    let job = scratch.start(&feed, sink(&scratch, &table), 1).await;
    for row in 0..3 {
        feed.push(scratch.urls(&objects).slice(row, 1));
        checkpoint_until(&job, "sink.committed.rows", row as u64 + 1).await;
    }
    feed.end();
    assert_eq!(job.metrics().counter("sink.commit.conflicts").get(), 0);
    scratch.wait(job).await.unwrap();
    let wider = sink(&scratch, &table).detail(blobflow::sink::Detail::Size).add_columns(true);
    wider.create_table(&scratch.urls(&[]).schema()).await.unwrap();

    scratch.assert_whole(&objects).await;
    assert_eq!((server.snapshots().len(), server.count(Request::is_commit)), (3, 6));
    assert_eq!(server.state().tables["default.t"].schema.id(), 1);
}

#[tokio::test]
async fn a_job_that_never_learns_the_outcome_resumes_exactly_once() {
    for first in [Act::LoseAnswer, Act::Fail(502), Act::DelayFiles] {
        let (is_down, once) = (Arc::new(AtomicBool::new(true)), Once::default());
        let down = is_down.clone();
        let (scratch, server) = start(move |request| match request.is_commit() {
            true if once.now() => first,
            true if down.load(SeqCst) => Act::Fail(503),
            _ => Act::Serve,
        });
        scratch.url_list(&[(Good, 10), (Good, 20)]);
        let ingest = [&INGEST[..], &["--storage-option", "retry_for=1s"]].concat();
        if matches!(first, Act::DelayFiles) {
            let mut child = command(&scratch, &server.url, &ingest).spawn().unwrap();
            eventually(|| !server.snapshots().is_empty()).await;
            child.kill().unwrap();
            child.wait().unwrap();
        } else if matches!(first, Act::LoseAnswer) {
            // The server stays down, but the table's folder shows that it took the commit.
            run(&scratch, &server, &ingest, 0).await;
        } else {
            let log = run(&scratch, &server, &ingest, 1).await;
            assert!(log.contains("cannot add a snapshot") && log.contains("503"), "{log}");
        }
        is_down.store(false, SeqCst);
        run(&scratch, &server, &ingest, 0).await;
        scratch.assert_whole(&[(Good, 10), (Good, 20)]).await;
        assert_eq!((server.snapshots().len(), scratch.origin.requests()), (1, 2));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_done_only_when_readers_can_see_it() {
    let (scratch, server) = start(|it| if it.is_commit() { Act::DelayFiles } else { Act::Serve });
    let feed = Feed::of(&[scratch.urls(&[(Good, 10)])]);
    let job = scratch.start(&feed, sink(&scratch, &table(&server).await), 1).await;
    eventually(|| !server.snapshots().is_empty()).await;
    // Two whole requests to the server later, the job still waits.
    table(&server).await;
    assert_eq!(job.metrics().counter("sink.committed.rows").get(), 0);
    server.write_files();
    scratch.wait(job).await.unwrap();
    scratch.assert_whole(&[(Good, 10)]).await;
}

#[tokio::test]
async fn a_refused_commit_is_an_error_and_never_goes_round_the_catalog() {
    let (scratch, server) = start(|it| if it.is_commit() { Act::Fail(403) } else { Act::Serve });
    scratch.url_list(&[(Good, 10)]);
    let log = run(&scratch, &server, &INGEST, 1).await;
    assert!(log.contains("403 Forbidden: Trouble with") && log.contains("use a token"), "{log}");
    assert!(scratch.rows().await.is_empty());

    // A snapshot that the catalog does not know is no base for a commit.
    let (scratch, server) = start(|_| Act::Serve);
    scratch.url_list(&[(Good, 10)]);
    run(&scratch, &server, &INGEST, 0).await;
    scratch.run(&[&INGEST[..], &["--job", "direct"]].concat(), 0).await;
    let log = run(&scratch, &server, &[&INGEST[..], &["--job", "next"]].concat(), 1).await;
    assert!(log.contains("committed without the catalog"), "{log}");

    // An external table is committed to directly.
    server.state().tables.get_mut("default.t").unwrap().is_external = true;
    run(&scratch, &server, &[&INGEST[..], &["--job", "next"]].concat(), 0).await;
    assert_eq!((server.snapshots().len(), scratch.rows().await.len()), (1, 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn merges_of_manifests_and_partitions_reach_the_catalog() {
    let (scratch, server) = start(|_| Act::Serve);
    let (table, feed) = (table(&server).await, Feed::default());
    let keyed = sink(&scratch, &table).partition_by(["day"]).primary_key(["day", "id"]);
    let job = scratch.start(&feed, keyed, 1).await;
    for id in 0..32 {
        let [id_text, day, url] = [
            id.to_string(),
            ["it's", " "][id % 2].to_owned(),
            scratch.origin.url(Good, 10, &id.to_string()),
        ]
        .map(|value| crate::support::text([value]));
        feed.push(crate::support::batch([("id", id_text), ("day", day), ("url", url)]));
        checkpoint_until(&job, "sink.committed.rows", id as u64 + 1).await;
    }
    // The job became the table's one writer once the table had a folder.
    let second = ["ingest", "urls.csv", "--primary-key", "id"];
    scratch.write("urls.csv", "id,day,url\n");
    assert!(run(&scratch, &server, &second, 1).await.contains("another job writes"));
    feed.end();
    scratch.wait(job).await.unwrap();

    assert_eq!(server.snapshots()[32]["commitKind"], "COMPACT");
    assert_no_commit_bypassed(&scratch, &server);
    let rows = json!(server.state().tables["default.t"].rows);
    assert_eq!(rows, json!({r#"{"day":"it's"}"#: 16, r#"{"day":"__DEFAULT_PARTITION__"}"#: 16}));
}

#[tokio::test]
async fn a_table_has_a_folder_once_it_exists_and_only_until_it_is_dropped() {
    let (scratch, server) = start(|_| Act::Serve);
    let table = table(&server).await;
    let early = table.state_dir("job").exists().await.unwrap_err().to_string();
    assert!(!table.has_folder() && early.contains("create_table"), "{early}");
    let files = Files::new(scratch.url_list(&[(Good, 10)]).to_str().unwrap());
    let ingest = Ingest::new(files, sink(&scratch, &table)).create_table().await.unwrap();
    assert_eq!(table.location(), scratch.table().location());
    let job = Job::builder(table.state_dir("job")).spill_root(scratch.path("spill")).build();
    scratch.wait(ingest.start(job).await.unwrap()).await.unwrap();
    scratch.assert_whole(&[(Good, 10)]).await;
    assert!(!format!("{table:?}").contains(TOKEN));

    // The new table lies in no warehouse, so its descriptors cannot lead to its neighbours.
    if let Some(entry) = server.state().tables.get_mut("default.t") {
        (entry.id, entry.path) = ("new".into(), scratch.path("tables/new").display().to_string());
    }
    let error = sink(&scratch, &table).table_columns().await.unwrap_err();
    assert!(matches!(error, TableError::Dropped(_)), "{error}");
    let resolver = Resolver::open(&self::table(&server).await).await.unwrap();
    for (name, is_allowed) in [("tables/new/own", true), ("tables/other", false)] {
        let path = scratch.write(name, "text").display().to_string();
        let read = resolver.read(&blobflow::blob::Descriptor::new(path, 0, None)).await;
        assert_eq!(read.is_ok(), is_allowed, "{name}");
    }
}

#[tokio::test]
async fn wrong_settings_are_named_and_secrets_are_not() {
    let (scratch, server) = start(|_| Act::Serve);
    scratch.write("token", format!("{TOKEN}\r\n"));
    let with_password = server.url.replace("://", &format!("://me:{TOKEN}@"));
    for (url, token, warehouse, code, expected) in [
        (&server.url, "wrong", WAREHOUSE, 1, "set BLOBFLOW_CATALOG_TOKEN"),
        (&server.url, "hunter2-expired", WAREHOUSE, 1, "Trouble with Bearer [hidden]"),
        (&server.url, "@token", "other", 1, "check its URL and --warehouse"),
        (&server.url, "@absent", WAREHOUSE, 2, "cannot read absent"),
        (&server.url, "hunter2\nmore", WAREHOUSE, 2, "one line"),
        (&server.url, TOKEN, "other", 1, "check its URL and --warehouse"),
        (&with_password, TOKEN, WAREHOUSE, 2, "no user, password or query"),
        (&scratch.origin.url(Good, 10, "page"), TOKEN, WAREHOUSE, 1, "check its URL"),
    ] {
        let mut status = command(&scratch, url, &["status", "--warehouse", warehouse]);
        let log = output_of(status.env("BLOBFLOW_CATALOG_TOKEN", token), code).await;
        assert!(log.contains(expected), "{log}");
    }
}

#[tokio::test]
async fn a_storage_token_of_the_wrong_form_is_not_quoted() {
    let (scratch, store) = (Scratch::new(), Arc::new(Mock::start(|_| mock::Act::Serve)));
    let server = over_bucket(&store);
    server.state().storage_token = Some(json!({ "token": TOKEN }));
    scratch.url_list(&[(Good, 1)]);
    let log = run(&scratch, &server, &INGEST, 1).await;
    assert!(log.contains("invalid type: string [hidden]"), "{log}");
}

#[tokio::test]
async fn https_needs_a_trusted_certificate() {
    let scratch = Scratch::new();
    let (server, certificate) = Server::with_tls(&scratch.path("warehouse"));
    scratch.url_list(&[(Good, 10)]);
    let arguments = [&INGEST[..], &["--storage-option", "retry_for=0s"]].concat();
    let mut ingest = command(&scratch, &server.url, &arguments);
    let log = output_of(&mut ingest, 1).await;
    assert!(log.contains("certificate") && server.count(|_| true) == 0, "{log}");
    output_of(ingest.env("SSL_CERT_FILE", scratch.write("ca.pem", certificate)), 0).await;
    scratch.assert_whole(&[(Good, 10)]).await;
}

/// A catalog whose tables are in the bucket `lake` of `store`.
fn over_bucket(store: &Arc<Mock>) -> Server {
    let store = store.clone();
    Server::in_bucket("s3://lake/warehouse", move |path, bytes| {
        store.put(path.trim_start_matches("s3://"), bytes);
    })
}

fn storage_token(store: &Mock, key: &str, expiry: (&str, u128)) -> Option<Value> {
    let token = json!({
        "s3.endpoint": store.endpoint, "s3.region": "eu-north-1", "s3.path-style-access": "true",
        "s3.access-key": key, "fs.s3a.secret.key": TOKEN, "s3.session.token": "session",
    });
    Some(json!({"token": token, expiry.0: expiry.1}))
}

#[tokio::test(flavor = "multi_thread")]
async fn storage_tokens_are_renewed_when_they_expire_and_when_they_are_rejected() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
    for expiry in [("expiresAt", now), ("expiresAtMillis", now), ("expiresAt", now * 2)] {
        // The catalog changes the keys at the first data file. The store says so only if the token
        // did not.
        let change = Arc::new(OnceLock::<Box<dyn Fn() + Send + Sync>>::new());
        let (changer, has_changed) = (change.clone(), AtomicBool::new(false));
        let store = Arc::new(Mock::start(move |request| {
            if request.path.ends_with(".blob") && !has_changed.swap(true, SeqCst) {
                changer.get().unwrap()();
            }
            match has_changed.load(SeqCst) && request.key() == "old" && expiry.1 > now {
                true => mock::Act::Answer(Response::error(400, "ExpiredToken", "")),
                false => mock::Act::Serve,
            }
        }));
        let (scratch, server) = (Scratch::new(), Arc::new(over_bucket(&store)));
        server.state().storage_token = storage_token(&store, "old", expiry);
        let (catalog, new) = (server.clone(), storage_token(&store, "new", ("expiresAt", now * 2)));
        change.get_or_init(|| Box::new(move || catalog.state().storage_token = new.clone()));

        scratch.url_list(&[(Good, 9000)]);
        let mut ingest = command(&scratch, &server.url, &INGEST);
        // If the catalog's endpoint were ignored, requests would end at the mock all the same.
        ingest.env("ALL_PROXY", &store.endpoint).env("NO_PROXY", "127.0.0.1");
        ingest.env("AWS_ACCESS_KEY_ID", "own").env("AWS_SECRET_ACCESS_KEY", TOKEN);
        output_of(&mut ingest, 0).await;
        let requests = store.requests(|_| true);
        assert_eq!((requests[0].key(), requests[requests.len() - 1].key()), ("old", "new"));
        let is_signed = |it: &mock::Request| {
            it.region() == "eu-north-1" && it.header("x-amz-security-token") == "session"
        };
        assert!(requests.iter().all(is_signed));
        assert!(
            store.requests(|it| it.method == "PUT" && it.path.contains("/snapshot-")).is_empty()
        );
        store.download(&scratch);
        scratch.assert_whole(&[(Good, 9000)]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_commits_at_once_one_tries_again() {
    // A bucket has no commit lock, so both shards can be held until they have the same base.
    let store = Arc::new(Mock::start({
        let (arrived, both) = (AtomicUsize::new(0), std::sync::Barrier::new(2));
        move |request| {
            let is_last_step =
                request.path.contains("/manifest-list-") && request.path.ends_with("-0");
            if request.method == "PUT" && is_last_step && arrived.fetch_add(1, SeqCst) < 2 {
                both.wait();
            }
            mock::Act::Serve
        }
    }));
    let (scratch, server) = (Scratch::new(), over_bucket(&store));
    server.state().storage_token = storage_token(&store, "key", ("expiresAt", 1 << 43));
    let shards = ["0", "1"].map(|id| {
        scratch.write(id, format!("id,url\n{id},{}\n", scratch.origin.url(Good, 10, id)));
        let mut ingest = command(&scratch, &server.url, &["ingest", id, "--format", "csv"]);
        ingest.env("ALL_PROXY", &store.endpoint).env("NO_PROXY", "127.0.0.1").spawn().unwrap()
    });
    for shard in shards {
        finish(shard, 0).await;
    }
    assert_eq!(server.snapshots().len(), 2);
    store.download(&scratch);
    scratch.assert_whole(&[(Good, 10); 2]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pypaimon"]
async fn pypaimon_reads_the_table_through_the_catalog() {
    let (scratch, server) = start(|_| Act::Serve);
    scratch.url_list(&[(Good, 10), (Good, 0)]);
    run(&scratch, &server, &INGEST, 0).await;
    let rows = python("read_catalog.py", [server.url.as_str(), WAREHOUSE, TOKEN]);
    assert_eq!(rows, "0 10\n1 0\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_catalogs_tables_are_listed_page_by_page_and_scanned() {
    let (scratch, server) = start(|_| Act::Serve);
    scratch.url_list(&[(Good, 300); 3]);
    let run = async |arguments: &str| {
        let mut command =
            crate::scan::bare(&scratch, &format!("{arguments} --catalog {}", server.url));
        output_of(command.env("BLOBFLOW_CATALOG_TOKEN", TOKEN), 0).await
    };
    run("ingest urls.csv --table t").await;
    run("ingest urls.csv --table other.u --limit 2").await;
    let listed = run("tables").await;
    assert!(listed.contains("default.t  3") && listed.contains("other.u    2"), "{listed}");
    let scan = blobflow::scan::Scan::new(table(&server).await).shuffle(1);
    assert_eq!(crate::scan::sorted(crate::scan::ids(scan).await), [0, 1, 2]);
}
