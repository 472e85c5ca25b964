//! Retries, cut bodies and timeouts.

use super::*;

#[tokio::test]
async fn every_behaviour_ends_whole_or_null() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    origin.release();
    let kinds = Behaviour::ALL.iter().filter(|kind| **kind != Behaviour::Drip);
    let cases = kinds.flat_map(|&kind| SIZES.map(|size| (kind, size)));
    let (origin, rig) = (&origin, &rig);
    join_all(cases.map(|(kind, size)| async move {
        let fetched = rig.get(&origin.url(kind, size, "a")).await;
        let right = match (&fetched, kind.expected()) {
            (Ok(Outcome::Body(bytes)), Expected::Whole | Expected::WholeOrFailed) => {
                *bytes == Origin::body("a", size)
            }
            (Ok(Outcome::Null(error)), Expected::Missing) => error.is_missing(),
            (Ok(Outcome::Null(error)), Expected::Failed | Expected::WholeOrFailed) => {
                !error.is_missing()
            }
            _ => false,
        };
        assert!(right, "{kind:?} of {size}: {}", summary(&fetched));
    }))
    .await;
    rig.assert_clean();
}

#[tokio::test]
async fn direct_streams_recover_too_and_never_spill() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let kinds = Behaviour::ALL.iter().filter(|kind| kind.expected() == Expected::Whole);
    origin.release();
    for &kind in kinds {
        let (outcome, sent) = rig.direct(&origin.url(kind, 400_000, "a")).await;
        assert!(matches!(outcome, Ok(Outcome::Body(400_000))), "{kind:?}: {}", summary(&outcome));
        assert!(sent == Origin::body("a", 400_000), "{kind:?}");
    }
    assert_eq!(rig.count("spills"), 0);
}

#[tokio::test]
async fn a_direct_stream_is_null_only_before_its_first_byte() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    assert_null(rig.direct(&origin.url(Behaviour::NotFound, 9, "a")).await.0, Reason::NotFound);
    for kind in [Behaviour::CutAlways, Behaviour::CutThenChanged] {
        let (outcome, sent) = rig.direct(&origin.url(kind, 9000, "a")).await;
        assert!(matches!(assert_fatal(outcome), FetchError::Partial { .. }));
        assert_eq!(sent.len(), 3000);
    }
}

#[tokio::test]
async fn only_transient_statuses_are_retried() {
    let rig = Rig::new(quick().retries(2));
    for (status, requests, reason) in [
        (408, 3, Reason::Http4xx),
        (500, 3, Reason::Http5xx),
        (502, 3, Reason::Http5xx),
        (503, 3, Reason::Http5xx),
        (504, 3, Reason::Http5xx),
        (501, 1, Reason::Http5xx),
        (400, 1, Reason::Http4xx),
        (403, 1, Reason::Http4xx),
        (410, 1, Reason::Http4xx),
        (404, 1, Reason::NotFound),
        (300, 1, Reason::Redirect),
        (302, 1, Reason::Redirect),
        (304, 1, Reason::Redirect),
        (202, 1, Reason::Protocol),
        (206, 1, Reason::Protocol),
    ] {
        let (origin, url) = scripted(move |x| x.reply(status, b"", &[]));
        assert_null(rig.get(&url).await, reason);
        assert_eq!(origin.requests(), requests, "{status}");
    }
}

#[tokio::test]
async fn without_retries_a_busy_host_gets_one_request() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick().retries(0)));
    assert_null(rig.get(&origin.url(Behaviour::DownOnce, 9, "a")).await, Reason::Http5xx);
    assert_null(rig.get(&origin.url(Behaviour::BusyOnce, 9, "a")).await, Reason::Http4xx);
    assert_eq!(origin.requests(), 2);
}

#[tokio::test]
async fn a_hang_up_before_the_response_is_retried() {
    let (origin, url) = scripted(|x| if x.attempt < 3 { hang_up() } else { x.whole("a", 9, &[]) });
    assert_null(Rig::new(quick().retries(0)).get(&url).await, Reason::Connect);
    assert_body(Rig::new(quick()).get(&url).await, &Origin::body("a", 9));
    assert_eq!(origin.requests(), 3);
}

#[tokio::test]
async fn retry_after_is_obeyed_unless_it_is_past_the_deadline() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
    let start = std::time::Instant::now();
    assert_body(rig.get(&origin.url(Behaviour::BusyOnce, 9, "a")).await, &Origin::body("a", 9));
    assert!(start.elapsed() >= Duration::from_secs(1));

    let (origin, url) = scripted(|x| x.reply(429, b"", &["Retry-After: 18446744073709551615"]));
    assert_null(rig.get(&url).await, Reason::Http4xx);
    assert_eq!(origin.requests(), 1);
}

#[tokio::test]
async fn a_cut_body_gets_five_recoveries_whatever_the_retries_and_policy() {
    let rig = Rig::with_policy(quick().retries(0), NullPolicy::default());
    for size in SIZES {
        let cutting = |cuts| {
            scripted(move |x| match x.attempt <= cuts {
                true => x.cut("a", size, &[]),
                false => x.whole("a", size, &[]),
            })
        };
        assert_body(rig.get(&cutting(5).1).await, &Origin::body("a", size));
        let (origin, url) = cutting(6);
        let message = assert_fatal(rig.get(&url).await).to_string();
        let counts = format!("expected {size} bytes, received {}", size / 3);
        assert!(message.contains(&counts), "{message}");
        assert_eq!(origin.requests(), 6);
    }
    assert_eq!((rig.count("resumes"), rig.count("retries")), (20, 0));
    rig.assert_clean();
}

#[tokio::test]
async fn a_strong_etag_resumes_with_no_byte_sent_or_hashed_twice() {
    for size in SIZES {
        let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick()));
        rig.faults.fail_nth("stage.read", 1);
        let url = origin.url(Behaviour::CutStrongEtag, size, "a");
        assert_body(rig.get(&url).await, &Origin::body("a", size));
        assert_eq!((origin.requests(), origin.body_bytes()), (2, size));
    }
}

#[tokio::test]
async fn a_range_that_fails_any_check_is_dropped_for_a_replay() {
    const V1: &str = "ETag: \"v1\"";
    type Lie = fn(&mut Exchange<'_>, std::ops::Range<u64>) -> io::Result<()>;
    let lies: [Lie; 8] = [
        |x, r| x.partial("b", r.start + 1..r.end, r.end, &[V1]),
        |x, r| x.partial("b", r.clone(), r.end + 1, &[V1]),
        |x, r| x.partial("b", r.clone(), r.end, &["ETag: \"v2\""]),
        |x, r| x.partial("b", r.clone(), r.end, &[]),
        |x, r| x.partial("b", r.clone(), r.end, &[V1, "Content-Encoding: gzip"]),
        |x, r| x.reply(206, &Origin::body("b", r.end - r.start), &[V1]),
        |x, _| x.reply(416, b"", &[]),
        |x, r| match x.path == "/x" {
            true => x.reply(302, b"", &["Location: /other"]),
            false => x.partial("b", r.clone(), r.end, &[V1]),
        },
    ];
    let rig = Rig::new(quick());
    for (lie, size) in lies.into_iter().flat_map(|lie| SIZES.map(|size| (lie, size))) {
        let (_origin, url) = scripted(move |x| match x.range(size) {
            Some(range) => lie(x, range),
            None if x.attempt == 1 => x.cut("a", size, &[V1]),
            None => x.whole("a", size, &[V1]),
        });
        assert_body(rig.get(&url).await, &Origin::body("a", size));
    }
}

#[tokio::test]
async fn a_200_in_answer_to_a_range_is_checked_as_a_replay() {
    let rig = Rig::new(quick());
    for size in SIZES {
        let then = |name: &'static str| {
            scripted(move |x| match x.range(size) {
                None => x.cut("a", size, &["ETag: \"v1\""]),
                Some(_) => x.whole(name, size, &["ETag: \"v1\""]),
            })
        };
        assert_body(rig.get(&then("a").1).await, &Origin::body("a", size));
        assert_null(rig.get(&then("b").1).await, Reason::Changed);
    }
    rig.assert_clean();
}

#[tokio::test]
async fn a_replay_that_is_cut_early_does_not_vouch_for_the_prefix() {
    let (_origin, url) = scripted(|x| match (x.attempt, x.header("if-range")) {
        (1, _) => x.cut("old", 9000, &[]),
        (2, _) => x.promise(200, 9000, &["ETag: \"new\""]).and(hang_up()),
        (_, Some(_)) => x.partial("new", 3000..9000, 9000, &["ETag: \"new\""]),
        (_, None) => x.whole("new", 9000, &["ETag: \"new\""]),
    });
    assert_null(Rig::new(quick()).get(&url).await, Reason::Changed);
}

#[tokio::test]
async fn a_replay_without_a_length_must_meet_the_first_one() {
    let (_origin, url) = scripted(|x| match x.attempt {
        1 => x.cut("a", 9000, &[]),
        _ => x.head(200, &[]).and(x.stream("a", 0..5000)).and(hang_up()),
    });
    assert_null(Rig::new(quick()).get(&url).await, Reason::Body);
}

#[tokio::test]
async fn an_object_that_vanishes_after_a_cut_is_a_failure_and_not_missing() {
    let (_origin, url) = scripted(|x| match x.attempt {
        1 => x.cut("a", 9000, &[]),
        _ => x.reply(404, b"", &[]),
    });
    assert_null(Rig::new(quick()).get(&url).await, Reason::Changed);
}

#[tokio::test]
async fn each_timeout_is_a_fetch_failure() {
    let (origin, short) = (Origin::start().unwrap(), Duration::from_millis(60));
    let idle = Rig::new(quick().retries(0).connect_timeout(short).idle_timeout(short));
    let whole = Rig::new(quick().timeout(5 * short));
    for size in SIZES {
        for kind in [Behaviour::StallHeaders, Behaviour::StallBody] {
            assert_null(idle.get(&origin.url(kind, size, "a")).await, Reason::Timeout);
        }
        let dripped = whole.get(&origin.url(Behaviour::Drip, size, "a")).await;
        assert!(assert_null(dripped, Reason::Timeout).contains("timeout of 300ms"));
    }
    idle.assert_clean();

    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = Rig::new(quick().retries(0).connect_timeout(short).insecure(true));
    let fetched = connect.get(&format!("https://{}/", mute.local_addr().unwrap())).await;
    assert!(assert_null(fetched, Reason::Timeout).contains("no connection"));
}

#[tokio::test]
async fn random_cuts_and_versions_never_give_a_splice() {
    let rig = Rig::new(quick().spill_threshold(4000));
    let (origin, _) = scripted(|x| {
        let seed: u64 = x.path[1..].parse().unwrap();
        let mut random = fastrand::Rng::with_seed(seed * 100 + x.attempt);
        let name = if random.u8(..5) == 0 { "b" } else { "a" };
        let etag = format!("\"{name}\"");
        let field = format!("ETag: {}{etag}", if random.bool() { "" } else { "W/" });
        let fresh = x.header("if-range") == Some(&etag) || random.u8(..4) == 0;
        let start = x.range(20_000).filter(|_| fresh).map_or(0, |range| range.start);
        let span = format!("Content-Range: bytes {start}-19999/20000");
        x.promise(if start > 0 { 206 } else { 200 }, 20_000 - start, &[&field, &span])?;
        let end = if random.bool() { 20_000 } else { random.u64(start..20_000) };
        x.stream(name, start..end).and(hang_up())
    });
    let versions = ["a", "b"].map(|name| Origin::body(name, 20_000));
    for seed in 0..200 {
        if let Outcome::Body(bytes) =
            rig.get(&format!("http://{}/{seed}", origin.address())).await.unwrap()
        {
            assert!(versions.contains(&bytes), "seed {seed}");
        }
    }
    assert!(rig.count("success") > 100 && rig.count("failed.changed") > 0);
    rig.assert_clean();
}
