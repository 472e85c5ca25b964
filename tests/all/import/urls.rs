//! Values that are not quite URLs, and answers that are not quite the object.

use sha2::{Digest, Sha256};

use super::*;
use crate::defaults::site::{Site, body};

#[tokio::test]
async fn a_data_uri_is_its_own_bytes() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "data:image/png;base64,QUJD\ndata:,a%20b\ndata:;base64,!\n");
    ingest(&scratch, &format!("a.txt {NULLS}")).await;
    assert_eq!(table(&scratch, "blob blob_error").await, ["-|invalid_uri", "ABC|-", "a b|-"]);
}

#[tokio::test]
async fn an_escaped_ampersand_is_unescaped_only_after_a_4xx() {
    let scratch = Scratch::new();
    let site = Site::with_rule(|head| {
        head.contains("strict?a=1&amp;").then(|| (403, String::new(), Vec::new()))
    });
    scratch.write(
        "a.txt",
        ["strict", "lax"].map(|it| site.url(&format!("{it}?a=1&amp;b=2\n"))).concat(),
    );
    ingest(&scratch, "a.txt").await;
    assert_eq!(table(&scratch, "blob").await, ["body of lax", "body of strict"]);
    assert_eq!([site.saw("strict?a=1&b=2"), site.saw("lax")], [1, 1]);
}

#[tokio::test]
async fn several_urls_in_a_cell_are_never_sent_as_one() {
    let (scratch, site) = (Scratch::new(), Site::start());
    let cells =
        [" ", "|", ", "].map(|gap| format!("\"{}{gap}{}\"\n", site.url("a"), site.url("b")));
    scratch.write("a.csv", format!("url\n{}", cells.concat()));
    assert_says(&scratch, "a.csv", 1, &["several URLs", "[]"]).await;
    assert_eq!(site.saw(""), 0);
    drop_table(&scratch);
    ingest(&scratch, "a.csv --fetch url[]:blob").await;
    assert_eq!(table(&scratch, "blob").await, ["body of a+body of b"; 3]);
    drop_table(&scratch);
    scratch.write("proxy.txt", site.url("w_100,https://origin.example/c"));
    ingest(&scratch, "proxy.txt").await;
    assert_eq!(table(&scratch, "blob").await, ["body of c"]);
}

#[tokio::test]
async fn a_206_is_taken_only_if_it_covers_the_whole_object() {
    let scratch = Scratch::new();
    let site = Site::with_rule(|head| {
        let size = if head.contains("whole") { 3 } else { 4 };
        Some((206, format!("Content-Range: bytes 0-2/{size}\r\n"), "ABC".into()))
    });
    scratch.write("a.txt", site.url("whole\n") + &site.url("part"));
    ingest(&scratch, &format!("a.txt {NULLS}")).await;
    assert_eq!(table(&scratch, "blob blob_error").await, ["-|protocol", "ABC|-"]);
}

#[tokio::test]
async fn a_placeholder_is_named_and_can_be_denied_by_its_url_or_its_hash() {
    let scratch = Scratch::new();
    let site = Site::with_rule(|head| {
        head.contains("/gone").then(|| (302, "Location: /removed.png\r\n".into(), Vec::new()))
    });
    let urls = (0..30).map(|n| site.url(&format!("gone{n}\n"))).collect::<String>();
    scratch.write("a.txt", urls + &site.url("good"));
    let done = summary(&scratch, &format!("{INGEST} a.txt --details final-url")).await;
    let (hash, url) =
        (format!("{:x}", Sha256::digest(body("removed.png"))), site.url("removed.png"));
    assert_eq!(
        [&done["most_repeated"]["sha256"], &done["most_repeated"]["count"]],
        [&Value::from(&*hash), &30.into()]
    );
    assert_eq!(table(&scratch, "blob_final_url").await.iter().filter(|it| **it == url).count(), 30);

    for (nth, line) in [hash, format!("url:{url}")].iter().enumerate() {
        scratch.write("deny.txt", line);
        let done =
            summary(&scratch, &format!("download a.txt --output out{nth} --deny-hosts deny.txt"))
                .await;
        assert_eq!([&done["samples"], &done["nulls"]["refused"]], [1, 30], "{line}");
        assert_eq!(done["most_repeated"], Value::Null);
    }
}
