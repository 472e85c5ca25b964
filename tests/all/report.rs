//! `blobflow report`

use blobflow::testing::Behaviour::{self, Forbidden, NotFound};

use crate::retry::ingest;
use crate::support::{Scratch, finish};

const CAPTION: &str = "</p><script>alert('&')</script><img src=http://127.0.0.1/x>";

/// A BMP of one grey. Its width must be a multiple of 4.
fn picture(width: u32, height: u32, grey: u8) -> Vec<u8> {
    let size = width * height * 3;
    let header = [54 + size, 0, 54, 40, width, height, 24 << 16 | 1, 0, size, 0, 0, 0, 0];
    [b"BM".to_vec(), header.map(u32::to_le_bytes).concat(), vec![grey; size as usize]].concat()
}

/// Writes `urls.csv`: 6 wide pictures, 3 copies of a square one, a body that is none, 3 dead links.
fn gallery() -> Scratch {
    let scratch = Scratch::new();
    let pictures = (0..9).map(|n| if n < 6 { picture(300, 100, n) } else { picture(40, 40, 0) });
    let files = pictures.enumerate().map(|(n, it)| scratch.write(&format!("in/{n}.bmp"), it));
    let web = [Behaviour::Ok, NotFound, NotFound, Forbidden];
    let web = web.map(|it| scratch.origin.url(it, 100, "a") + "?token=hunter2");
    let urls = files.map(|path| path.display().to_string()).chain(web);
    let lines: String = urls.map(|url| format!("{url},{CAPTION}\n")).collect();
    scratch.write("urls.csv", format!("url,Caption\n{lines}"));
    scratch
}

/// Runs a command that takes no table.
async fn run(scratch: &Scratch, arguments: &[&str], code: i32) -> String {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.args(arguments).current_dir(scratch.path("")).env("NO_PROXY", "*");
    command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    finish(command.spawn().unwrap(), code).await.1
}

fn html(scratch: &Scratch) -> String {
    std::fs::read_to_string(scratch.path("report.html")).unwrap()
}

/// Asserts that the page, with a space for each run of tags, has each phrase.
#[track_caller]
fn assert_says(scratch: &Scratch, phrases: &[&str]) {
    let html = html(scratch);
    let texts = html.split('<').filter_map(|it| Some(it.split_once('>')?.1.trim()));
    let text = texts.filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" ");
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "{phrase} is not in {text}"));
}

#[track_caller]
fn assert_describes_the_gallery(scratch: &Scratch) {
    let url = url::Url::parse(&scratch.origin.url(NotFound, 1, "a")).unwrap();
    assert_says(
        scratch,
        &[
            "cover all rows. Rows 13 Bodies 10 Bytes 542.0 KiB Failed or filtered 3 (23.1%)",
            "not_found 2 15.4% http_4xx 1 7.7%",
            &format!("{} 3 75.0%, not_found", url.authority()),
            "of 10 sampled image/bmp 9 90.0% unknown 1 10.0%",
            "4 KiB – 8 KiB 3 30.0%",
            "64 KiB – 128 KiB 6 60.0%",
            "3 times (30.0%), 4.7 KiB",
        ],
    );
    if cfg!(feature = "image") {
        let shapes = ["32 – 64 3 33.3% 64 – 128 6 66.7%", "square 3 33.3%", "2:1 6 66.7%"];
        assert_says(scratch, &shapes);
        assert_eq!(html(scratch).matches("src=\"data:image/jpeg;base64,/9j/").count(), 9 + 1);
    }
}

#[tokio::test]
async fn a_table_is_described_and_its_text_stays_text() {
    let scratch = gallery();
    ingest(&scratch, &["urls.csv", "--allow-files", "in"]).await;
    scratch.run(&["report"], 0).await;
    assert_describes_the_gallery(&scratch);
    assert_says(&scratch, &["&#60;script&#62;alert(&#39;&#38;&#39;)"]);
    let html = html(&scratch);
    for unwanted in ["<script", "<img src", "<a ", "url(", "@import", "hunter2"] {
        assert!(!html.contains(unwanted), "{unwanted}");
    }
    assert!(html.contains("default-src 'none'"));
}

#[tokio::test]
async fn each_format_of_a_download_gives_the_same_findings() {
    let scratch = gallery();
    let sharded = ["--shard-samples", "4"];
    for (output, format, more) in [
        ("a", "webdataset", &sharded[..]),
        ("b", "parquet", &sharded),
        ("c", "files", &sharded),
        ("d", "files", &[]),
    ] {
        let download = ["download", "urls.csv", "--allow-files", "in", "--output", output];
        run(&scratch, &[&download[..], &["--output-format", format], more].concat(), 0).await;
        run(&scratch, &["report", output], 0).await;
        assert_describes_the_gallery(&scratch);
        run(&scratch, &["report", output, "--max-rows", "7", "--max-bodies", "2"], 0).await;
        assert_says(&scratch, &["a sample of 7 of about", "Types of 2 sampled"]);
    }
    std::fs::write(scratch.path("b/shard-000000.parquet"), "damaged").unwrap();
    assert!(
        run(&scratch, &["report", "b"], 1).await.contains("cannot read b/shard-000000.parquet")
    );
}

#[tokio::test]
async fn the_sample_is_bounded() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Behaviour::Ok, 10); 1500]);
    ingest(&scratch, &["urls.csv"]).await;
    scratch.run(&["report", "--max-rows", "1200", "--max-bodies", "5"], 0).await;
    assert_says(&scratch, &["of about 1,500 rows", "Types of 5 sampled"]);
    scratch.run(&["report", "--max-rows", "100"], 0).await;
    assert_says(&scratch, &["a sample of 100 of", "Types of 100 sampled"]);
}

#[tokio::test]
async fn each_element_of_a_collection_counts_in_a_table_and_in_a_download() {
    let scratch = Scratch::new();
    let urls = [(NotFound, "dead"), (Behaviour::Ok, "first"), (Behaviour::Ok, "second")];
    let urls = urls.map(|(behaviour, name)| scratch.origin.url(behaviour, 10, name));
    scratch.write("urls.jsonl", serde_json::json!({ "id": 1, "url": urls }).to_string());
    let phrases = ["Rows 1 Bodies 2 Bytes 20 B", "1 33.3%, not_found", "/first", "/second"];
    ingest(&scratch, &["urls.jsonl", "--primary-key", "id"]).await;
    scratch.run(&["report"], 0).await;
    assert_says(&scratch, &phrases);
    run(&scratch, &["download", "urls.jsonl", "--output=out", "--output-format=parquet"], 0).await;
    run(&scratch, &["report", "out"], 0).await;
    assert_says(&scratch, &phrases);
    assert!(!html(&scratch).contains("/dead"));
}

#[tokio::test]
async fn a_wrong_call_names_the_cause() {
    let scratch = gallery();
    assert!(scratch.run(&["report"], 1).await.1.contains("there is no table"));
    assert!(
        run(&scratch, &["report", "in"], 1).await.contains("found no download or export in in")
    );
    assert!(run(&scratch, &["report"], 2).await.contains("name a folder"));
    ingest(&scratch, &["urls.csv", "--allow-files", "in"]).await;
    assert!(scratch.run(&["report", "--caption", "alt"], 2).await.1.contains("Caption"));
    assert!(scratch.run(&["report", "--column", "url"], 2).await.1.contains("[\"blob\"]"));
    assert!(scratch.run(&["report", "--output", "no/r.html"], 1).await.1.contains("no/r.html"));
}
