//! Shards hold no secret, and no key twice.

use std::io::Write;
use std::process::Stdio;

use super::*;
use crate::download::{self, files_of, listed_in, names_in};
use crate::support::{files_in, finish};

#[tokio::test]
async fn passwords_and_signatures_reach_no_shard_and_a_retry_finds_them_in_the_list() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let with_password = site.url("a").replace("//", "//me:SECRET1@");
    let signed = site.url("b?X-Amz-Credential=SECRET2&X-Amz-Signature=SECRET3&w=1");
    scratch
        .write("urls.csv", format!("id,url,text\n0,{with_password},see {signed}\n1,{signed},\n"));
    ["a", "b"].into_iter().for_each(|path| site.kill(path));
    let download = "urls.csv --output out --caption text --key url --max-failure-ratio 1";
    download::run(&scratch, download, 0).await;
    ["a", "b"].into_iter().for_each(|path| site.revive(path));
    assert_eq!(
        download::summary(&scratch, &format!("{download} --retry-failed")).await["samples"],
        2
    );
    assert_eq!((site.saw("Basic bWU6U0VDUkVUMQ=="), site.saw("=SECRET3&w=1")), (2, 2));

    scratch.write("again.csv", format!("id,url,text\n2,{signed},\n"));
    let again = download::summary(
        &scratch,
        "again.csv --output out --caption text --key url --skip-existing url",
    )
    .await;
    assert_eq!(again["left_out"]["existing"], 1);

    run(&scratch, "ingest urls.csv", 0).await;
    run(&scratch, "export exported --caption text", 0).await;
    let files = ["out", "exported"].into_iter().flat_map(|it| files_in(scratch.path(it)));
    let mut texts: Vec<_> = files
        .map(|it| format!("{it:?}{}", String::from_utf8_lossy(&std::fs::read(&it).unwrap())))
        .collect();
    texts.push(format!("{:?}", listed_in(&scratch.path("out"))));
    assert!(texts.iter().any(|text| text.contains("X-Amz-Credential=redacted-")));
    assert_eq!(texts.iter().find(|text| text.contains("SECRET")), None);
}

#[tokio::test]
async fn a_retry_asks_for_no_url_whose_secret_it_cannot_tell() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let [ann, bob] = ["//ann:1@", "//bob:2@"].map(|user| site.url("me").replace("//", user));
    scratch.write("1.txt", format!("{ann}\n{bob}\n"));
    list(&scratch, &site, "2.txt", "@me?token=3");
    site.kill("me");
    download::run(&scratch, "1.txt 2.txt --output out", 0).await;
    site.revive("me");
    let done = download::summary(&scratch, "1.txt --output out --retry-failed").await;
    assert_eq!((&done["nulls"]["invalid_uri"], site.saw("/me")), (&3.into(), 3));
    assert_eq!(
        download::summary(&scratch, "2.txt --output out --retry-failed").await["samples"],
        1
    );
}

#[tokio::test]
async fn processes_must_agree_on_a_folder_that_has_no_rows_yet() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "none.csv", "id,url,text");
    download::run(&scratch, "none.csv --output out --shard 0/2 --caption text", 0).await;
    download::run(&scratch, "none.csv --output out --shard 1/2 --caption id", 2).await;
}

#[tokio::test]
async fn a_key_that_a_pipe_repeats_keeps_its_first_sample() {
    let (scratch, site) = (Scratch::new(), Site::start());
    for rows in ["1,@cat,cat 2,@x,x 1,@dog,dog", "3,@y,y 2,@hen,hen"] {
        list(&scratch, &site, "piped", &format!("id,url,text {rows}"));
        let flags = "- --format csv --output out --output-format files --key id --caption text";
        let mut child = download::command(&scratch, flags).stdin(Stdio::piped()).spawn().unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(&std::fs::read(scratch.path("piped")).unwrap())
            .unwrap();
        finish(child, 0).await;
    }
    let files = files_of(&scratch.path("out"));
    for (key, path) in [(1, "cat"), (2, "x"), (3, "y")] {
        let [text, bytes] = ["txt", "bin"].map(|it| &files[&format!("{key}.{it}")]);
        assert_eq!((&text[..], bytes), (path.as_bytes(), &site::body(path)));
    }
    assert_eq!(files["metadata.jsonl"].iter().filter(|byte| **byte == b'\n').count(), 3);
    let mut skipped = listed_in(&scratch.path("out/__index__"));
    skipped.retain(|row| row["__shard__"] == Cell::Null);
    assert_eq!(codes(skipped.iter().map(|row| row["blob_error"].clone())), ["filtered"; 2]);
}

#[tokio::test]
async fn every_process_refuses_a_key_that_any_two_rows_share() {
    let (scratch, site) = (Scratch::new(), Site::start());
    list(&scratch, &site, "urls.csv", "id,url 1,@a 1,@b");
    for share in ["0/2 --shard-by-host", "1/2 --shard-by-host", "0/2"] {
        let (_, log) =
            download::run(&scratch, &format!("urls.csv --output out --key id --shard {share}"), 1)
                .await;
        assert!(log.contains("\"1\" twice"), "{log}");
    }
    assert!(names_in(&scratch.path("out"), "").is_empty());
}

#[tokio::test]
async fn an_output_format_that_is_given_for_the_list_is_explained() {
    let scratch = Scratch::new();
    scratch.write("urls.csv", "url\nhttp://127.0.0.1:9/a\n");
    let (_, said) = download::run(&scratch, "urls.csv --output out --format parquet", 1).await;
    assert!(said.contains("--format describes the list, not the output"), "{said}");
}
