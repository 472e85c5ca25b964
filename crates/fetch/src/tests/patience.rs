//! Hosts that are silent, down or banning us, and URLs that fail on their own.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::*;

/// A response's head gets a second.
fn impatient() -> FetcherBuilder {
    quick().connect_timeout(Duration::from_millis(200)).idle_timeout(Duration::from_millis(800))
}

fn numbered(url: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{url}{n}")).collect()
}

async fn get_all(rig: &Rig, urls: &[String]) -> Vec<Fetched> {
    join_all(urls.iter().map(|url| rig.get(url))).await
}

#[tokio::test]
async fn a_silent_host_gets_one_verdict_for_all_its_rows() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(impatient().host_concurrency(8)));
    for fetched in get_all(&rig, &numbered(&origin.url(Behaviour::StallHeaders, 9, ""), 100)).await
    {
        assert_null(fetched, Reason::Timeout);
    }
    assert!(origin.requests() <= 12, "{}", origin.requests());
}

#[tokio::test]
async fn the_tries_of_an_unanswered_element_overlap() {
    let (_origin, url) = scripted(|x| {
        if x.attempt < 3 {
            x.stall();
        }
        x.reply(200, b"third", &[])
    });
    // Tries that waited for each other would pass this deadline.
    let wait = Duration::from_secs(3);
    let rig = Rig::new(impatient().idle_timeout(wait).timeout(wait));
    assert_body(rig.get(&url).await, b"third");
}

#[tokio::test]
async fn a_late_first_answer_wins_and_its_wait_takes_no_slot() {
    let (origin, late) = scripted(|x| {
        if x.attempt > 1 {
            return hang_up();
        }
        x.stall();
        x.reply(200, b"late", &[])
    });
    let rig = Rig::new(quick().connect_timeout(Duration::from_millis(500)));
    let slots = rig.fetcher.concurrency();
    let meanwhile = async {
        until(|| rig.count("waiting") == 1).await;
        let urls = (0..slots).map(|n| format!("http://host{n}.test/")).collect::<Vec<_>>();
        let _every_slot = join_all(urls.iter().map(|url| rig.admit(url))).await;
        assert_eq!(rig.count("total"), 0);
        origin.release();
    };
    assert_body(tokio::join!(rig.get(&late), meanwhile).0, b"late");
    assert_eq!(rig.count("waiting"), 0);
}

#[tokio::test]
async fn a_host_that_has_answered_keeps_a_whole_wait_for_each_try() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(impatient().retries(1)));
    let good = origin.url(Behaviour::Ok, 0, "a");
    assert_body(rig.get(&good).await, b"");
    for fetched in get_all(&rig, &numbered(&origin.url(Behaviour::StallHeaders, 9, ""), 4)).await {
        assert_null(fetched, Reason::Timeout);
    }
    assert_eq!(rig.count("retries"), 4);
    assert_body(rig.get(&good).await, b"");
}

#[tokio::test]
async fn the_rows_of_a_host_that_is_down_wait_for_it() {
    for status in [502, 503, 0] {
        let is_down = Arc::new(AtomicBool::new(false));
        let seen = is_down.clone();
        let (origin, url) = scripted(move |x| match (seen.load(SeqCst), status) {
            (false, _) => x.reply(200, b"ok", &[]),
            (true, 0) => hang_up(),
            (true, _) => x.reply(status, b"", &[]),
        });
        let rig = Rig::new(quick().host_concurrency(4).backoff(Duration::from_millis(10)));
        assert_body(rig.get(&url).await, b"ok");
        is_down.store(true, SeqCst);
        let restart = async {
            until(|| origin.requests_for("/x") > 4 || rig.count("null_failure") > 0).await;
            is_down.store(false, SeqCst);
        };
        let urls = numbered(&url, 40);
        tokio::join!(get_all(&rig, &urls), restart);
        assert_eq!(rig.count("success"), 41, "{status}");
    }
}

#[tokio::test]
async fn a_host_that_stays_down_is_given_up_and_a_bad_url_costs_one_probe() {
    let (origin, url) =
        scripted(|x| x.reply(if x.path == "/x" && x.attempt <= 2 { 200 } else { 500 }, b"", &[]));
    let rig = Rig::new(quick());
    assert_body(rig.get(&url).await, b"");
    assert_null(rig.get(&format!("{url}-bad")).await, Reason::Http5xx);
    assert_eq!(origin.requests(), 1 + 4 + 1);
    for fetched in get_all(&rig, &numbered(&url, 20)).await {
        assert_null(fetched, Reason::Http5xx);
    }
    assert!((5..25).contains(&origin.requests_for("/x")), "{}", origin.requests_for("/x"));
}

#[tokio::test]
async fn a_ban_that_each_request_restarts_is_waited_out() {
    let (allowed_gap, ban) = (Duration::from_millis(10), Duration::from_millis(300));
    let next = Mutex::new(Instant::now());
    let (origin, url) = scripted(move |x| {
        let (mut next, now) = (next.lock().unwrap(), Instant::now());
        let is_early = now < *next;
        *next = now + if is_early { ban } else { allowed_gap };
        x.reply(if is_early { 429 } else { 200 }, b"", &[])
    });
    let rig = Rig::new(quick().backoff(Duration::from_millis(10)));
    get_all(&rig, &numbered(&url, 80)).await;
    assert_eq!(rig.count("success"), 80, "after {} requests", origin.requests());
}

#[tokio::test]
async fn urls_that_always_ask_for_a_pause_do_not_pause_their_host() {
    let (_origin, url) = scripted(|x| match x.path.as_str() {
        "/x" => x.reply(200, b"", &[]),
        _ => x.reply(429, b"", &["Retry-After: 50"]),
    });
    let (rig, busy) = (Rig::new(quick()), numbered(&url, 3));
    let mut waiting = Vec::new();
    for (nth, busy) in (1..).zip(&busy) {
        for _ in 0..8 {
            let fetched = tokio::time::timeout(Duration::from_secs(30), rig.get(&url)).await;
            assert_body(fetched.expect("the host was paused"), b"");
        }
        let mut fetch = Box::pin(rig.get(busy));
        tokio::select! {
            fetched = &mut fetch => panic!("{}", summary(&fetched)),
            () = until(|| rig.count("retries") == nth) => waiting.push(fetch),
        }
    }
}

#[tokio::test]
async fn quick_refusals_do_not_fail_a_host_whose_objects_are_on_their_way() {
    let (all_asked, go) = (std::sync::Barrier::new(4), Arc::new(std::sync::OnceLock::new()));
    let gate = go.clone();
    let (_origin, url) = scripted(move |x| {
        let number: u32 = x.path[2..].parse().unwrap();
        if number < 4 && x.attempt == 1 {
            all_asked.wait();
        }
        if number < 2 {
            return x.reply(429, b"", &["Retry-After: 600"]);
        }
        gate.wait();
        x.reply(200, b"ok", &[])
    });
    let (rig, urls) = (Rig::new(quick().host_concurrency(4)), numbered(&url, 5));
    let serve = async {
        until(|| rig.count("retries") > 0 && rig.count("null_failure") > 0).await;
        // The second refusal has closed the host, so this row is not requested yet.
        let mut late = std::pin::pin!(rig.get(&urls[4]));
        assert!(futures::poll!(&mut late).is_pending());
        go.set(()).unwrap();
        late.await
    };
    tokio::select! {
        biased;
        never = get_all(&rig, &urls[..4]).then(|_| std::future::pending()) => never,
        late = serve => assert_body(late, b"ok"),
    }
}

#[tokio::test]
async fn a_long_retry_after_keeps_every_request_from_the_host() {
    let limit = |x: &mut Exchange<'_>| match x.path == "/x" && x.attempt == 1 {
        true => x.reply(200, b"", &[]),
        false => x.reply(429, b"", &["Retry-After: 600"]),
    };
    let rig = Rig::new(quick().host_concurrency(1));

    let (stranger, url) = scripted(limit);
    for fetched in get_all(&rig, &numbered(&url, 20)).await {
        assert_null(fetched, Reason::Http4xx);
    }
    assert_eq!(stranger.requests(), 2, "a host that has served nothing is not waited for");

    let (known, url) = scripted(limit);
    assert_body(rig.get(&url).await, b"");
    let (urls, retries) = (numbered(&url, 20), rig.count("retries"));
    tokio::select! {
        _ = get_all(&rig, &urls) => panic!("the rows did not wait"),
        () = until(|| rig.count("retries") > retries) => {}
    }
    assert_eq!((known.requests(), rig.count("null_failure")), (3, 20));
    assert!(rig.admit(&url).now_or_never().is_none());
}
