use super::*;

fn set_aside(folder: &Folder) -> Vec<serde_json::Value> {
    let text = fs::read_to_string(folder.path("bad.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_bad_record_names_its_line_or_is_set_aside_alone() {
    let long = "x".repeat(RECORD_LIMIT + 1);
    let csv = |bad: &[u8]| [b"id,url\r\n0,\"u0\"\r\n", bad, b"\r\n1,\"u1\"\r\n"].concat();
    let json = |start: &str, bad: &str, comma: &str, end: &str| {
        let (first, last) = (r#"{"id":0,"url":"u0"}"#, r#"{"id":1,"url":"u1"}"#);
        format!("{start}\n{first}{comma}\n{bad}{comma}\n{last}{end}").into_bytes()
    };
    for (name, content, problem) in [
        ("many.csv", csv(b"a,b,c"), "expected 2 cells and found 3"),
        ("few.csv", csv(b"a"), "found 1"),
        ("quote.csv", csv(b"a,\"open"), "quote"),
        ("latin.csv", csv(b"a,caf\xe9"), "UTF-8"),
        ("long.csv", csv(long.as_bytes()), "8 MiB"),
        ("cut.jsonl", json("", r#"{"id":5,"url":"u"#, "", ""), "invalid JSON"),
        ("twice.jsonl", json("", r#"{"id":5,"id":6}"#, "", ""), "twice"),
        ("half.jsonl", json("", r#"{"id":5,"url":"\ud83d"}"#, "", ""), "invalid JSON"),
        ("number.json", json("[", "5", ",", "]"), "expected an object"),
        ("long.json", json("[", &format!("{{\"id\":\"{long}\"}}"), ",", "]"), "8 MiB"),
    ] {
        let folder = Folder::new();
        assert_refused(read(folder.list(name, &content)).await, &[name, "line 3:", problem]);
        let files = folder.list(name, &content).bad_records(folder.path("bad.jsonl"));
        assert_eq!(read(files).await.unwrap(), expected(2), "{name}");
        let [entry] = &set_aside(&folder)[..] else { panic!("{name}: not one entry") };
        assert_eq!(entry["line"], 3);
        assert!(entry["file"].as_str().unwrap().ends_with(name));
        assert_eq!(entry["hex"].as_str(), (name == "latin.csv").then_some("612c636166e9"));
    }
}

#[tokio::test]
async fn replays_and_torn_writes_leave_each_record_there_once() {
    let folder = Folder::new();
    let row =
        |n| if n % 100 == 7 { "same,bad,row\n".to_owned() } else { format!("{n},\"a\nb\"\n") };
    folder.write("a.csv", format!("id,url\n{}", lines(3000, row)));
    // The file lies in the input folder, where it must not be taken for a list.
    let files = || folder.all().bad_records(folder.path("bad.jsonl"));
    position_after_one_batch(files()).await;
    let checkpoint = position_after_one_batch(files()).await;
    resume(files(), &checkpoint).await.unwrap();
    let whole = fs::read(folder.path("bad.jsonl")).unwrap();
    folder.write("bad.jsonl", &whole[..whole.len() - 30]);
    resume(files(), &checkpoint).await.unwrap();
    let found: Vec<_> = set_aside(&folder).iter().map(|entry| entry["line"].clone()).collect();
    assert_eq!(found, (0..30).map(|n| 16 + 199 * n).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_replay_adds_no_record_whose_problem_was_worded_differently() {
    let folder = Folder::new();
    let files = || folder.list("a.tsv", "id\turl\n1\n").bad_records(folder.path("bad.jsonl"));
    read(files()).await.unwrap();
    let entry = fs::read_to_string(folder.path("bad.jsonl")).unwrap();
    folder.write("bad.jsonl", entry.replace("expected", "wanted"));
    read(files()).await.unwrap();
    assert_eq!(set_aside(&folder).len(), 1);
}

#[tokio::test]
async fn shards_share_one_file() {
    let folder = Folder::new();
    folder.write("a.json", "[1,1,1,1,1]");
    for index in [0, 1, 0] {
        read(folder.all().bad_records(folder.path("bad.jsonl")).shard(index, 2)).await.unwrap();
    }
    assert_eq!(set_aside(&folder).len(), 5);
}

#[tokio::test]
async fn another_file_is_never_written_to() {
    let folder = Folder::new();
    let notes = folder.write("notes", "mine");
    assert_refused(read(folder.list("a.csv", csv(1)).bad_records(&notes)).await, &["new file"]);
    assert_eq!(fs::read(notes).unwrap(), b"mine");
    let files = folder.list("a.csv", csv(1)).bad_records(folder.path("a.csv"));
    assert_refused(read(files).await, &["is an input"]);
}

#[tokio::test]
async fn messages_hide_the_secrets_in_urls_and_only_the_owner_reads_the_records() {
    use std::os::unix::fs::PermissionsExt;

    use arrow_schema::{DataType, Field, Schema};

    let (folder, url) = (Folder::new(), "http://me:hunter2@a/?token=hunter2");
    let target = Arc::new(Schema::new(vec![Field::new("id", DataType::Int64, true)]));
    let swapped = || folder.list("a.csv", format!("id,url\n{url},1\n"));
    for files in [
        swapped().fit_to(target.clone()),
        swapped().filter("id > 0".parse().unwrap()),
        folder.list("b.jsonl", format!("{{\"url\":\"a\"}}\n{{\"url\":\"{url}\"!}}")),
        folder.list("c.jsonl", format!("{{\"{url}\":1}}")),
    ] {
        let message = read(files).await.unwrap_err();
        let quotes_it = message.contains("redacted") || message.contains("near");
        assert!(quotes_it && !message.contains("hunter2"), "{message}");
    }
    read(swapped().fit_to(target).bad_records(folder.path("bad.jsonl"))).await.unwrap();
    assert_eq!(set_aside(&folder)[0]["record"], format!("{url},1"));
    let mode = fs::metadata(folder.path("bad.jsonl")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}
