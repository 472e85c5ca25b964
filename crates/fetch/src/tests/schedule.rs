//! Slots, pacing and dead hosts.

use std::time::Instant;

use super::*;
use crate::hosts::{Health, Limited, Pace};

#[tokio::test]
async fn a_crowded_host_holds_back_only_its_own_elements() {
    let (crowded, other) = (Origin::start().unwrap(), Origin::start().unwrap());
    let rig = Rig::new(quick().concurrency(3).host_concurrency(2));
    let held = crowded.url(Behaviour::Held, 9, "a");
    let meanwhile = async {
        crowded.requested(2).await;
        assert_body(rig.get(&other.url(Behaviour::Ok, 0, "a")).await, b"");
        assert_eq!(crowded.requests(), 2);
        crowded.release();
    };
    tokio::join!(join_all((0..50).map(|_| rig.get(&held))), meanwhile);
    assert_eq!(rig.count("success"), 51);
}

#[tokio::test]
async fn the_process_has_no_more_slots_than_its_concurrency() {
    let rig = Rig::new(quick().concurrency(2));
    let admit = |n| rig.session.admit(Location::Url(format!("http://127.0.0.{n}/")));
    let (first, _second) = (admit(1).await, admit(2).await);
    assert!(size_of_val(&admit(3)) <= 768, "{}", size_of_val(&admit(3)));
    assert!(admit(3).now_or_never().is_none());
    drop(first);
    assert!(admit(3).now_or_never().is_some());
}

#[tokio::test]
async fn retry_after_pauses_that_host_alone_and_frees_the_slot() {
    let (busy, url) = scripted(|x| x.reply(429, b"", &["Retry-After: 50"]));
    let (other, rig) = (Origin::start().unwrap(), Rig::new(quick().concurrency(2)));
    let meanwhile = async {
        until(|| rig.count("retries") == 1).await;
        let both_slots = async { (rig.admit("a").await, rig.admit("b").await) };
        let others = async {
            drop(both_slots.await);
            rig.get(&other.url(Behaviour::Ok, 0, "a")).await
        };
        tokio::select! {
            biased;
            _ = rig.admit(&url) => panic!("the busy host was not paused"),
            fetched = others => assert_body(fetched, b""),
        }
    };
    tokio::select! {
        fetched = rig.get(&url) => panic!("{}", summary(&fetched)),
        () = meanwhile => assert_eq!(busy.requests(), 1),
    }
}

#[tokio::test]
async fn rows_of_a_rate_limited_host_arrive_late_and_not_null() {
    for status in [429, 503] {
        let next = Mutex::new(Instant::now());
        let (origin, url) = scripted(move |x| {
            let (mut next, now) = (next.lock().unwrap(), Instant::now());
            if now < *next {
                return x.reply(status, b"", &[]);
            }
            *next = now + Duration::from_millis(5);
            x.reply(200, b"ok", &[])
        });
        let rig = Rig::new(quick().host_concurrency(16).backoff(Duration::from_millis(10)));
        join_all((0..100).map(|_| rig.get(&url))).await;
        assert_eq!(rig.count("success"), 100, "after {} requests", origin.requests());
    }
}

#[test]
fn throttling_widens_the_gap_and_success_or_futility_closes_it() {
    let (now, mut pace) = (tokio::time::Instant::now(), Pace::new(Duration::ZERO));
    let at = |ms| now + Duration::from_millis(ms);
    assert!(!pace.throttled(at(0), at(1), true), "one URL is no evidence");
    assert!(pace.throttled(at(0), at(1), true));
    assert!(!pace.throttled(at(0), at(2), true), "it was in flight with the first");
    assert!(!pace.throttled(at(3), at(4), false), "its element has slowed the host before");
    assert!(pace.throttled(at(3), at(4), true));
    pace.start(at(5));
    assert_eq!(pace.due(at(5)), Some(at(13)));
    pace.turned_away(true);
    assert_eq!(pace.due(at(5)), Some(at(9)));
    for _ in 0..20 {
        pace.served(at(6));
    }
    assert!(!pace.is_metered(at(6)));

    assert!(pace.is_just_busy(503, at(6)) && !pace.is_just_busy(503, at(7)));
    (0..8).for_each(|_| pace.turned_away(false));
    assert!(!pace.is_just_busy(429, at(0)));
}

#[test]
fn scattered_refusals_are_about_their_urls_and_a_ban_is_remembered() {
    let (now, mut pace) = (tokio::time::Instant::now(), Pace::new(Duration::ZERO));
    for n in 1..=100 {
        assert!(if n % 5 == 0 { !pace.throttled(now, now, true) } else { !pace.served(now) });
        assert_eq!(pace.limited(), Limited::SomeUrls);
    }
    pace.ban_ended(Duration::from_secs(5), Duration::from_secs(8));
    for _ in 0..20 {
        pace.served(now);
    }
    pace.start(now);
    let gap = pace.due(now).unwrap() - now;
    assert!((95..100).contains(&gap.as_millis()), "80 were served in the window of 8 s: {gap:?}");
}

#[test]
fn a_dead_host_is_tried_again_after_ever_longer_periods() {
    let (now, mut health) = (tokio::time::Instant::now(), Health::default());
    let (at, second) = (|s| now + Duration::from_secs(s), Duration::from_secs(1));
    let cause = LinkError::new(Reason::Connect, "refused");
    (0..3).for_each(|_| health.unreachable(at(0), &cause, second));
    assert_eq!([0, 1].map(|s| health.death(at(s)).is_some()), [true, false]);
    health.unreachable(at(1), &cause, second);
    assert_eq!([2, 3].map(|s| health.death(at(s)).is_some()), [true, false]);
    health.served(at(2), None);
    assert!(health.death(at(2)).is_none() && !health.was_dead());
}

#[tokio::test]
async fn a_dead_host_fails_fast() {
    let ((_socket, closed), origin) = (closed_port(), Origin::start().unwrap());
    let rig = Rig::new(quick().retries(1).backoff(Duration::from_millis(100)));
    for n in 0..200 {
        assert_null(rig.get(&format!("http://{closed}/{n}")).await, Reason::Connect);
    }
    assert_eq!(rig.count("retries"), 3);
    assert_body(rig.get(&origin.url(Behaviour::Ok, 0, "a")).await, b"");
}

#[tokio::test]
async fn the_host_rate_spaces_requests_and_redirects() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick().host_rate(50.0)));
    let (url, start) = (origin.url(Behaviour::Redirect, 9, "a"), Instant::now());
    join_all((0..8).map(|_| rig.get(&url))).await;
    assert_eq!(rig.count("success"), 8);
    assert!(start.elapsed() >= 15 * Duration::from_millis(20));
}

#[tokio::test]
async fn the_bandwidth_cap_is_shared_and_its_delay_is_no_timeout() {
    let origins = [Origin::start().unwrap(), Origin::start().unwrap()];
    let start = Instant::now();
    let rig = Rig::new(quick().bandwidth(100_000).timeout(Duration::from_secs(1)));
    let urls = [
        origins[0].url(Behaviour::Ok, 75_000, "a"),
        origins[1].url(Behaviour::Gzipped, 75_000, "a"),
    ];
    join_all(urls.iter().map(|url| rig.get(url))).await;
    assert_eq!(rig.count("success"), 2);
    assert!(start.elapsed() >= Duration::from_millis(1400));
}

#[tokio::test]
async fn connections_are_reused_and_one_that_went_stale_costs_no_retry() {
    let (origin, url) =
        scripted(|x| if x.attempt == 30 { hang_up() } else { x.reply(200, b"ok", &[]) });
    let rig = Rig::new(quick().retries(0));
    for _ in 0..40 {
        assert_body(rig.get(&url).await, b"ok");
    }
    assert!(origin.connections() <= 10, "{}", origin.connections());
}

#[tokio::test]
async fn a_busy_host_gets_eight_tries_beyond_the_retries() {
    let (origin, url) = scripted(|x| x.reply(429, b"", &[]));
    assert_null(Rig::new(quick().retries(1)).get(&url).await, Reason::Http4xx);
    assert_eq!(origin.requests(), 10);
}

#[tokio::test]
async fn the_rate_holds_over_all_hosts() {
    let (origins, start) = ([0; 4].map(|_| Origin::start().unwrap()), Instant::now());
    let rig = Rig::new(quick().rate(40.0));
    let urls = origins.each_ref().map(|origin| origin.url(Behaviour::Redirect, 9, "a"));
    join_all(urls.iter().chain(&urls).map(|url| rig.get(url))).await;
    assert_eq!(rig.count("success"), 8);
    assert!(start.elapsed() >= 14 * Duration::from_millis(25));
}
