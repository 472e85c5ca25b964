//! Encodings, odd responses, headers, opt-outs and digests.

use std::io::Write;

use async_compression::Level;
use async_compression::tokio::bufread::{
    BrotliEncoder, DeflateEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder,
};
use sha2::Digest;
use tokio::io::AsyncReadExt;

use super::*;

pub(super) async fn encodings(plain: &[u8]) -> Vec<(String, Vec<u8>)> {
    async fn all(mut encoder: impl AsyncReadExt + Unpin) -> Vec<u8> {
        let mut bytes = Vec::new();
        encoder.read_to_end(&mut bytes).await.unwrap();
        bytes
    }
    let gzip = async |bytes| all(GzipEncoder::with_quality(bytes, Level::Fastest)).await;
    let (head, tail) = plain.split_at(plain.len() / 5);
    let zstd = all(ZstdEncoder::new(plain)).await;
    [
        ("GZIP", gzip(plain).await),
        ("x-gzip", [gzip(head).await, gzip(tail).await].concat()),
        ("deflate", all(ZlibEncoder::new(plain)).await),
        ("deflate", all(DeflateEncoder::new(plain)).await),
        ("br", all(BrotliEncoder::with_quality(plain, Level::Fastest)).await),
        ("zstd, gzip", gzip(&zstd).await),
        ("zstd", zstd.clone()),
    ]
    .map(|(name, bytes)| (format!("Content-Encoding: {name}"), bytes))
    .into()
}

#[tokio::test]
async fn an_encoded_body_is_decoded_and_recovers_by_replay_alone() {
    let rig = Rig::new(quick());
    for plain in SIZES.map(|size| Origin::body("a", size)) {
        for (field, bytes) in encodings(&plain).await {
            let (origin, url) = scripted(move |x| {
                assert_eq!(x.header("accept-encoding"), Some("identity"));
                assert_eq!(x.header("range"), None);
                x.promise(200, bytes.len() as u64, &[&field, "ETag: \"v1\""])?;
                let end = if x.attempt == 1 { bytes.len() * 2 / 3 } else { bytes.len() };
                x.send(&bytes[..end]).and(hang_up())
            });
            assert_body(rig.get(&url).await, &plain);
            assert_eq!(origin.requests(), 2);
        }
    }
}

#[tokio::test]
async fn an_encoded_body_that_is_cut_inside_sound_framing_is_tried_again() {
    let (rig, plain) = (Rig::new(quick()), Origin::body("a", 30_000));
    for (field, bytes) in encodings(&plain).await {
        for end in [bytes.len() / 2, bytes.len() - 1] {
            let (field, bytes) = (field.clone(), bytes.clone());
            let (_origin, url) = scripted(move |x| {
                x.reply(200, if x.attempt <= 7 { &bytes[..end] } else { &bytes }, &[&field])
            });
            assert_null(rig.get(&url).await, Reason::Body);
            assert_body(rig.get(&url).await, &plain);
        }
    }
}

#[tokio::test]
async fn the_size_limit_counts_decoded_bytes() {
    let origin = Origin::start().unwrap();
    for size in SIZES {
        let rig = Rig::new(quick().max_size(size));
        for kind in [Behaviour::Ok, Behaviour::Chunked, Behaviour::Gzipped] {
            assert_body(rig.get(&origin.url(kind, size, "a")).await, &Origin::body("a", size));
            assert_null(rig.get(&origin.url(kind, size + 1, "a")).await, Reason::TooLarge);
        }
        // Refused by its declared length, or this would wait for the body.
        let stalled = origin.url(Behaviour::StallBody, size + 1, "a");
        assert_null(rig.get(&stalled).await, Reason::TooLarge);
        rig.assert_clean();
    }
}

#[tokio::test]
async fn responses_that_browsers_accept_are_accepted() {
    let rig = Rig::new(quick());
    let many = "X-Filler: 1\r\n".repeat(1500);
    let long = format!("Set-Cookie: {}\r\n", "x".repeat(100_000));
    for fields in [
        &many,
        &long,
        "X-Folded: a\r\n  b\r\n",
        "X-Spaced : a\r\n",
        "no colon here\r\n",
        "Bad(Name): é\r\n",
        "Content-Length: 2\r\n",
        "Content-Encoding: UTF-8\r\n",
        "X-Bare-Newline: 1\n",
    ] {
        let response = format!("HTTP/1.0 200\r\n{fields}Content-Length: 2\r\n\r\nok");
        let (_origin, url) = scripted(move |x| x.send(response.as_bytes()).and(hang_up()));
        assert_body(rig.get(&url).await, b"ok");
    }
    let (_origin, url) = scripted(|x| x.head(103, &[]).and(x.reply(200, b"ok", &[])));
    assert_body(rig.get(&url).await, b"ok");
    let (_origin, url) = scripted(|x| x.reply(200, b"", &["Content-Encoding: gzip"]));
    assert_body(rig.get(&url).await, b"");
    let (_origin, url) = scripted(|x| x.send(b"SSH-2.0\r\n\r\n"));
    assert_null(rig.get(&url).await, Reason::Protocol);
}

#[tokio::test]
async fn a_large_head_takes_one_request() {
    let large_head = |x: &mut Exchange<'_>, status, field: &str| {
        x.reply(status, b"ok", &[vec!["Set-Cookie: a=b"; 500], vec![field]].concat())
    };
    let (last, to) = scripted(move |x| large_head(x, 200, "Server: last"));
    let (first, url) = scripted(move |x| large_head(x, 302, &format!("Location: {to}")));
    assert_body(Rig::new(quick().retries(0)).get(&url).await, b"ok");
    assert_eq!((first.requests(), last.requests()), (1, 1));
}

async fn raw(rig: &Rig, response: impl Into<Vec<u8>>) -> Fetched {
    let response = response.into();
    let (_origin, url) = scripted(move |x| x.send(&response).and(hang_up()));
    rig.get(&url).await
}

#[tokio::test]
async fn sloppy_framing_is_accepted_where_it_leaves_no_doubt() {
    let (rig, chunked) = (Rig::new(quick()), "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    for response in [
        "HTTP/1.1  200  OK\r\nContent-Length: 2\r\n\r\nok",
        "\r\nHTTP/1.1 200 OK\nContent-Length: 2, 2\n\nok",
        "HTTP/1.1 200 OK\r\nContent-Length: \r\n\r\nok",
        "HTTP/1.1 200 OK\r\nContent-Length:\r\nContent-Length: 2\r\n\r\nok\r\n",
        &format!("HTTP/1.1 {chunked}1\no\n1\nk\n0\n\n"),
        &format!("HTTP/1.1 {chunked}2\r\nok\n0\r\n\r\n"),
        &format!("HTTP/1.0 {chunked}2\r\nok\r\n0\r\n\r\n"),
    ] {
        assert_body(raw(&rig, response).await, b"ok");
    }
    for (response, reason) in [
        ("HTTP/1.1  200 OK\r\nContent-Length: 3\r\n\r\nok", Reason::Body),
        ("HTTP/1.1 200 OK\r\nContent-Length: \r\nContent-Length: 3\r\n\r\nok", Reason::Body),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\nContent-Length: 3\r\n\r\nok",
            Reason::Body,
        ),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nok", Reason::Protocol),
        ("HTTP/1.1 200 OK\r\nContent-Length: 3 bytes\r\n\r\nok", Reason::Protocol),
        (&format!("HTTP/1.1 {chunked}2\nok\n"), Reason::Body),
        (&format!("HTTP/1.0 {chunked}2\r\nok\r\n"), Reason::Body),
        (&format!("HTTP/1.0 {chunked}ok"), Reason::Body),
        (&format!("HTTP/1.1 200 OK\r\n{}", "A: b\r\n".repeat(100_000)), Reason::Protocol),
    ] {
        assert_null(raw(&rig, response).await, reason);
    }
}

#[tokio::test]
async fn bytes_after_gzip_are_ignored_unless_they_begin_another_member() {
    let (rig, gzip) = (Rig::new(quick()), encodings(b"whole").await.remove(0).1);
    let head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n";
    for junk in [&b"\n"[..], &[0; 512], b"<!-- 0.2 s -->"] {
        assert_body(raw(&rig, [head, &gzip[..], junk].concat()).await, b"whole");
    }
    for cut in 1..gzip.len() {
        assert_null(raw(&rig, [head, &gzip[..], &gzip[..cut]].concat()).await, Reason::Body);
    }
}

#[tokio::test]
async fn urls_and_redirect_targets_are_encoded_as_a_browser_does() {
    let (_origin, url) = scripted(|x| match x.path.clone().as_str() {
        "/x" => x
            .socket
            .write_all(b"HTTP/1.1 302\r\nLocation: /a b/\xe9\xc3\xa9\r\nContent-Length: 0\r\n\r\n"),
        path => x.reply(200, path.as_bytes(), &[]),
    });
    let rig = Rig::new(quick());
    assert_body(rig.get(&url).await, b"/a%20b/%E9%C3%A9");
    let fetched = rig.get(&format!(" {url}/é [1]?q={{a b}}`#top\r")).await;
    assert_body(fetched, b"/x/%C3%A9%20[1]?q={a%20b}`");
}

pub(super) fn echo(name: &'static str) -> (Origin, String) {
    scripted(move |x| match x.path.clone().split_once("?to=") {
        Some((_, to)) => x.reply(302, b"", &[&format!("Location: {to}")]),
        None => x.reply(200, x.header(name).unwrap_or("none").to_owned().as_bytes(), &[]),
    })
}

#[tokio::test]
async fn the_user_agent_is_honest_unless_it_is_set() {
    let (_origin, url) = echo("user-agent");
    let honest = concat!("blobflow/", env!("CARGO_PKG_VERSION"));
    assert_body(Rig::new(quick()).get(&url).await, honest.as_bytes());
    assert_body(Rig::new(quick().user_agent("mine/2")).get(&url).await, b"mine/2");
}

#[tokio::test]
async fn headers_and_credentials_stay_with_their_host() {
    let ((home, url), (_other, elsewhere)) = (echo("authorization"), echo("authorization"));
    let rig = Rig::new(quick().header(&home.address().to_string(), "Authorization", "key"));
    assert_body(rig.get(&format!("{url}?to=/y")).await, b"key");
    assert_body(rig.get(&format!("{url}?to={elsewhere}")).await, b"none");

    let (rig, url) = (Rig::new(quick()), url.replace("//", "//a:b@"));
    assert_body(rig.get(&format!("{url}?to=/y")).await, b"Basic YTpi");
    assert_body(rig.get(&format!("{url}?to={elsewhere}")).await, b"none");
}

#[tokio::test]
async fn a_robots_tag_opts_out_before_the_body_is_read() {
    let (origin, url) = scripted(|x| {
        x.promise(200, 2, &["X-Robots-Tag: noindex", "X-Robots-Tag: NoImageAI"])?;
        x.stall();
        x.send(b"ok")
    });
    assert_null(Rig::new(quick()).get(&url).await, Reason::OptedOut);
    assert_null(Rig::new(quick().robots_tags(["noindex"])).get(&url).await, Reason::OptedOut);
    origin.release();
    assert_body(Rig::new(quick().robots_tags([""])).get(&url).await, b"ok");
}

#[tokio::test]
async fn robots_txt_is_read_once_and_only_on_request() {
    let (origin, url) = scripted(|x| match x.path.as_str() {
        "/robots.txt" if x.attempt == 1 => x.reply(500, b"", &[]),
        "/robots.txt" => x.reply(200, b"User-agent: *\nDisallow: /x/private", &[]),
        "/x/moved" => x.reply(302, b"", &["Location: /x/private"]),
        _ => x.reply(200, b"ok", &[]),
    });
    assert_body(Rig::new(quick()).get(&format!("{url}/private")).await, b"ok");
    assert_eq!(origin.requests_for("/robots.txt"), 0);

    let rig = Rig::new(quick().robots_txt(true).concurrency(2));
    for fetched in join_all((0..8).map(|_| rig.get(&url))).await {
        assert_body(fetched, b"ok");
    }
    assert_null(rig.get(&format!("{url}/private")).await, Reason::RobotsTxt);
    assert_null(rig.get(&format!("{url}/moved")).await, Reason::RobotsTxt);
    assert_eq!(["/robots.txt", "/x/private"].map(|path| origin.requests_for(path)), [2, 1]);

    let with_status =
        |status| scripted(move |x| x.reply(if x.path == "/x" { 200 } else { status }, b"ok", &[]));
    assert_body(rig.get(&with_status(404).1).await, b"ok");
    assert_null(rig.get(&with_status(500).1).await, Reason::RobotsUnreachable);
}

/// Serves `robots.txt` as the returned value says at the time, and every other path as `ok`.
fn changing_robots(
    first: (u16, &'static str),
) -> (Origin, String, Arc<Mutex<(u16, &'static str)>>) {
    let file = Arc::new(Mutex::new(first));
    let served = file.clone();
    let (origin, url) = scripted(move |x| {
        let (status, text) = if x.path == "/x" { (200, "ok") } else { *served.lock().unwrap() };
        x.reply(status, text.as_bytes(), &[])
    });
    (origin, url, file)
}

#[tokio::test]
async fn rows_wait_for_a_robots_txt_that_is_down_for_longer_than_the_retries() {
    let (_origin, url) = scripted(|x| {
        let is_down = x.path == "/robots.txt" && x.attempt <= 5;
        x.reply(if is_down { 503 } else { 200 }, b"ok", &[])
    });
    let rig = Rig::new(quick().robots_txt(true).retries(1).backoff(Duration::from_millis(20)));
    join_all((0..8).map(|_| rig.get(&url))).await.into_iter().for_each(|it| assert_body(it, b"ok"));
}

#[tokio::test]
async fn a_host_opens_again_once_its_robots_txt_is_back() {
    let (_origin, url, file) = changing_robots((500, ""));
    let rig = Rig::new(quick().robots_txt(true));
    assert_null(rig.get(&url).await, Reason::RobotsUnreachable);
    *file.lock().unwrap() = (404, "");
    let reopened = async {
        while !matches!(rig.get(&url).await, Ok(Outcome::Body(_))) {
            tokio::task::yield_now().await
        }
    };
    tokio::time::timeout(Duration::from_secs(60), reopened).await.unwrap();
}

#[tokio::test]
async fn an_old_robots_txt_is_read_again_and_stands_while_that_fails() {
    let (_origin, url, file) = changing_robots((200, ""));
    let mut builder = quick().robots_txt(true);
    builder.0.robots_lifetime = Duration::ZERO;
    let rig = Rig::new(builder);
    assert_body(rig.get(&url).await, b"ok");
    for later in [(200, "User-agent: *\nDisallow: /"), (500, "")] {
        *file.lock().unwrap() = later;
        assert_null(rig.get(&url).await, Reason::RobotsTxt);
    }
}

#[tokio::test]
async fn a_digest_may_be_base64_and_a_body_may_stay_encoded() {
    let (_origin, url) = scripted(|x| x.reply(200, b"a", &["Content-Encoding: gzip"]));
    assert_null(Rig::new(quick()).get(&url).await, Reason::Body);
    let rig = Rig::new(quick().keep_encoding(true));
    let published = [
        "DMF1ucDxtqgxw5niaXcmYQ==",
        "ypeBEsobvcr6wjGzmiPcTaeG7/gUfE5yuYB3ha/uSLs=",
        "ypeBEsobvcr6wjGzmiPcTaeG7_gUfE5yuYB3ha_uSLs",
    ];
    for digest in published {
        assert_body(read_back(rig.admit(&url).await.expect_digest(digest)).await, b"a");
    }
    let other = rig.admit(&url).await.expect_digest("AAF1ucDxtqgxw5niaXcmYQ==");
    assert_null(read_back(other).await, Reason::HashMismatch);
}

#[tokio::test]
async fn content_type_and_digests_describe_the_whole_body_across_a_cut() {
    let rig = Rig::new(quick());
    for size in SIZES {
        let (_origin, url) = scripted(move |x| match x.attempt {
            1 => x.cut("a", size, &["Content-Type: image/png"]),
            _ => x.whole("a", size, &["Content-Type: image/png"]),
        });
        let body = Origin::body("a", size);
        let Ok(Outcome::Body(staged)) = rig.admit(&url).await.with_sha256().stage().await else {
            panic!("no body");
        };
        assert_eq!(staged.sha256(), Some(sha2::Sha256::digest(&body).into()));
        assert_eq!(staged.content_type(), Some("image/png"));
        drop(staged);

        let verified = async |hex: &str| read_back(rig.admit(&url).await.expect_digest(hex)).await;
        for digest in [
            hex::encode(md5::Md5::digest(&body)),
            hex::encode_upper(sha2::Sha256::digest(&body)),
            hex::encode(sha2::Sha512::digest(&body)),
        ] {
            assert_body(verified(&digest).await, &body);
            assert_null(verified(&"0".repeat(digest.len())).await, Reason::HashMismatch);
        }
        assert_null(verified("not hex").await, Reason::HashMismatch);
    }
    rig.assert_clean();
}
