//! Responses that look whole and are not.

use super::*;

/// Sends what `body` gives for each request, with no length, and closes.
fn unframed(body: impl Fn(u64) -> Vec<u8> + Send + Sync + 'static) -> (Origin, String) {
    scripted(move |x| x.head(200, &[]).and(x.send(&body(x.attempt))).and(hang_up()))
}

#[tokio::test]
async fn a_body_with_no_length_is_stored_once_two_downloads_end_alike() {
    let rig = Rig::new(quick());
    for size in SIZES {
        for tenths in [&[10, 10][..], &[3, 10, 10], &[0, 10, 10], &[6, 3, 10, 10], &[10, 9, 10]] {
            let body = move |n| Origin::body("a", size * tenths[n as usize - 1] / 10);
            let (origin, url) = unframed(body);
            assert_body(rig.get(&url).await, &Origin::body("a", size));
            assert_eq!(origin.requests(), tenths.len() as u64, "{tenths:?}");
            let (_origin, url) = unframed(body);
            assert!(rig.direct(&url).await.1 == Origin::body("a", size), "{tenths:?}");
        }
        let (_origin, url) = unframed(move |n| Origin::body("a", size / (n + 1)));
        assert_null(rig.get(&url).await, Reason::Body);
    }
    rig.assert_clean();
}

#[tokio::test]
async fn a_page_with_no_length_that_differs_each_time_is_stored_whole() {
    let rig = Rig::new(quick());
    for size in SIZES {
        let version =
            move |n: u64, percent: u64| Origin::body(&n.to_string(), size * percent / 100);
        for (percents, stored) in [([100, 101, 0], 1), ([100, 50, 0], 1), ([30, 100, 99], 3)] {
            let (_origin, url) = unframed(move |n| version(n, percents[n as usize - 1]));
            let wanted = version(stored, percents[stored as usize - 1]);
            let digest = hex::encode(<md5::Md5 as md5::Digest>::digest(&wanted));
            assert_body(read_back(rig.admit(&url).await.expect_digest(&digest)).await, &wanted);
        }
    }
    rig.assert_clean();
}

#[tokio::test]
async fn a_link_for_one_download_stands_and_a_server_that_died_confirms_nothing() {
    let then = |status| {
        scripted(move |x| match x.attempt {
            1 => x.head(200, &[]).and(x.send(b"ok")).and(hang_up()),
            _ => x.reply(status, b"", &[]),
        })
    };
    let rig = Rig::new(quick().retries(0));
    assert_body(rig.get(&then(403).1).await, b"ok");
    assert_null(rig.get(&then(502).1).await, Reason::Http5xx);
}

#[tokio::test]
async fn a_200_with_a_part_is_completed_or_fails() {
    let rig = Rig::new(quick());
    for (span, length, reason) in [
        ("0-4999/20000", 5000, Some(Reason::Body)),
        ("0-5000/20000", 5000, Some(Reason::Body)),
        ("100-5099/20000", 5000, Some(Reason::Protocol)),
        ("0-19999/20000", 20_000, None),
        ("0-4999/20000", 20_000, None),
    ] {
        let field = format!("Content-Range: bytes {span}");
        let (_origin, url) = scripted(move |x| x.whole("a", length, &[&field]));
        match reason {
            Some(reason) => drop(assert_null(rig.get(&url).await, reason)),
            None => assert_body(rig.get(&url).await, &Origin::body("a", 20_000)),
        }
    }
    let (_origin, url) = scripted(|x| {
        let start = x.range(20_000).map_or(0, |range| range.start);
        let span = format!("Content-Range: bytes {start}-{}/20000", start + 4999);
        x.reply(200, &Origin::body_range("a", start..start + 5000), &[&span, "ETag: \"v1\""])
    });
    assert_body(rig.get(&url).await, &Origin::body("a", 20_000));
}

#[tokio::test]
async fn a_body_that_is_longer_than_it_declares_fails() {
    let rig = Rig::new(quick());
    for field in ["", "Transfer-Encoding: identity\r\n", "Connection: close\r\n"] {
        for declared in [0, 100, 20_000, 29_999] {
            let head = format!("HTTP/1.1 200 OK\r\n{field}Content-Length: {declared}\r\n\r\n");
            let (_origin, url) =
                scripted(move |x| x.send(&[head.as_bytes(), &[0; 30_000]].concat()));
            assert_null(rig.get(&url).await, Reason::Body);
        }
    }
}

#[tokio::test]
async fn stray_bytes_on_a_kept_connection_do_not_fail_the_next_url() {
    let (origin, url) = scripted(|x| {
        if x.attempt == 2 {
            x.send(b"<!-- the end of the last answer -->")?;
        }
        x.reply(200, b"ok", &[])
    });
    let rig = Rig::new(quick().retries(0));
    for _ in 0..2 {
        assert_body(rig.get(&url).await, b"ok");
    }
    assert_eq!(origin.connections(), 2);
}
