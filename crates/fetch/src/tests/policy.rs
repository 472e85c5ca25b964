//! What becomes NULL, what is counted, and what messages show.

use super::*;

#[tokio::test]
async fn each_policy_covers_its_own_class_and_the_message_names_what_is_off() {
    let origin = Origin::start().unwrap();
    for (missing, failure) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::with_policy(quick(), NullPolicy::new(missing, failure));
        for (kind, covered, reason, flag) in [
            (Behaviour::NotFound, missing, Reason::NotFound, "`null_on_missing`"),
            (Behaviour::Forbidden, failure, Reason::Http4xx, "`null_on_fetch_failure`"),
        ] {
            let url = origin.url(kind, 9, "a");
            let fetched = rig.get(&url).await;
            if covered {
                assert!(assert_null(fetched, reason).starts_with(&format!("{reason}: HTTP 40")));
            } else {
                let message = assert_fatal(fetched).to_string();
                assert!(message.contains(&url) && message.contains(flag), "{message}");
                let named =
                    ["`null_on_missing`", "`null_on_fetch_failure`"].map(|it| message.contains(it));
                assert_eq!(named, [!missing, !failure], "{message}");
            }
        }
    }
}

#[tokio::test]
async fn each_element_is_counted_once() {
    use Behaviour::*;
    let origin = Origin::start().unwrap();
    let rig = Rig::with_policy(quick(), NullPolicy::new(false, true));
    for kind in [Ok, Redirect, DownOnce, CutOnce, CutAlways, Forbidden, NotFound] {
        let _ = rig.get(&origin.url(kind, 400_000, "a")).await;
    }
    assert_null(rig.get("nonsense").await, Reason::InvalidUri);
    for (name, count) in [
        ("total", 8),
        ("success", 4),
        ("bytes", 1_600_000),
        ("null_missing", 0),
        ("null_failure", 3),
        ("fatal", 1),
        ("failed.not_found", 1),
        ("failed.http_4xx", 1),
        ("failed.http_5xx", 0),
        ("failed.body", 1),
        ("failed.invalid_uri", 1),
        ("retries", 1),
        ("resumes", 6),
        ("spills", 5),
    ] {
        assert_eq!(rig.count(name), count, "{name}");
    }
    assert_eq!(rig.context.latency("fetch.latency").summary().count, 8);
    assert_eq!(rig.fetcher.top_failing_hosts(5), [(origin.address().to_string(), 3)]);
}

#[tokio::test]
async fn an_outage_fails_the_job_and_missing_objects_are_none() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(quick().max_failure_ratio(0.06)));
    for _ in 0..70 {
        assert_null(rig.get(&origin.url(Behaviour::NotFound, 9, "a")).await, Reason::NotFound);
    }
    assert!(!rig.fetcher.0.outage.suspects_outage());
    let forbidden = origin.url(Behaviour::Forbidden, 9, "a");
    for _ in 0..60 {
        assert_null(rig.get(&forbidden).await, Reason::Http4xx);
    }
    assert!(rig.fetcher.0.outage.suspects_outage());
    let message = assert_fatal(rig.get(&forbidden).await).to_string();
    assert!(message.contains("set `FetcherBuilder::max_failure_ratio` to 1"), "{message}");
    assert_eq!(["null_missing", "null_failure", "fatal"].map(|name| rig.count(name)), [70, 60, 1]);
}

#[tokio::test]
async fn no_message_shows_a_query_string_or_credentials() {
    let (origin, (_socket, closed)) = (Origin::start().unwrap(), closed_port());
    let with_secrets = |url: String| url.replace("//", "//secret:secret@") + "?secret#secret";
    let kinds = [Behaviour::Forbidden, Behaviour::CutAlways, Behaviour::RedirectLoop];
    let mut urls: Vec<_> = kinds.map(|kind| with_secrets(origin.url(kind, 900, "a"))).into();
    urls.push(with_secrets(format!("http://{closed}/")));
    urls.push(with_secrets(format!("ftp://{closed}/")));
    urls.push(format!("http://{closed}/?{}", "secret".repeat(20_000)));
    urls.extend(
        ["http://secret:secret?secret@[/", "http://[/?a@secret", "secret:secret@b/c", "/a?secret"]
            .map(String::from),
    );
    let (lenient, strict) = (Rig::new(quick()), Rig::with_policy(quick(), NullPolicy::default()));
    for url in urls {
        let (null, fatal) = (lenient.get(&url).await, assert_fatal(strict.get(&url).await));
        let shown = format!("{} {fatal} {fatal:?}", summary(&null));
        assert!(shown.starts_with("NULL") && !shown.contains("secret"), "{shown}");
    }
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    for (builder, name) in [
        (quick().concurrency(0), "`FetcherBuilder::concurrency`"),
        (quick().timeout(Duration::ZERO), "`FetcherBuilder::timeout`"),
        (quick().max_failure_ratio(f64::NAN), "`FetcherBuilder::max_failure_ratio`"),
        (quick().host_rate(f64::NAN), "`FetcherBuilder::host_rate`"),
        (quick().allow_files(empty.path().join("none")), "`FetcherBuilder::allow_files`"),
        (quick().ca_cert(empty.path()), "`FetcherBuilder::ca_cert`"),
        (quick().header("a.test", "Range", "bytes=0-1"), "`FetcherBuilder::header`"),
        (quick().header("a.test", "Key", "a\nb"), "`FetcherBuilder::header`"),
        (quick().user_agent("a\nb"), "`FetcherBuilder::user_agent`"),
        (quick().proxy("not a proxy"), "proxy"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.starts_with(&format!("invalid {name}:")), "{message}");
    }
}

#[tokio::test]
async fn the_largest_settings_mean_no_limit() {
    let builder = quick().concurrency(usize::MAX).host_concurrency(usize::MAX).retries(u32::MAX);
    let builder = builder.timeout(Duration::MAX).connect_timeout(Duration::MAX).memory(u64::MAX);
    let builder = builder.idle_timeout(Duration::MAX).host_rate(f64::INFINITY).bandwidth(u64::MAX);
    let origin = Origin::start().unwrap();
    let fetched = Rig::new(builder).get(&origin.url(Behaviour::DownOnce, 9, "a")).await;
    assert_body(fetched, &Origin::body("a", 9));
}

#[test]
fn the_manual_lists_every_reason() {
    let manual = include_str!("../../../../docs/reference/reasons.md");
    for reason in Reason::ALL {
        assert!(manual.contains(&format!("| `{reason}` |")), "{reason}");
    }
}
