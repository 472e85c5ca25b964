//! What a host may make us reach or send. A loopback proxy plays the public hosts.

use super::names::NameServer;
use super::responses::echo;
use super::*;

/// Answers for every host, and keeps each request's URL and credentials. `?to=URL` redirects.
struct Web {
    proxy: Origin,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Web {
    fn start() -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let (proxy, _) = scripted(move |x| {
            let sent = ["key", "cookie", "authorization"].map(|name| x.header(name));
            let sent = sent.into_iter().flatten().collect::<Vec<_>>().join(" ");
            log.lock().unwrap().push(format!("{} {sent}", x.path));
            match x.path.clone().split_once("?to=") {
                Some((from, to)) if from.ends_with("/login") => x.reply(
                    302,
                    b"",
                    &[&format!("Location: {to}"), "Set-Cookie: s=1; Domain=own.test"],
                ),
                Some((_, to)) => x.reply(302, b"", &[&format!("Location: {to}")]),
                None if x.path == "http://moved.test/robots.txt" => {
                    x.reply(302, b"", &["Location: http://localhost/robots.txt"])
                }
                None => {
                    x.reply(if x.path.ends_with("/down") { 500 } else { 200 }, sent.as_bytes(), &[])
                }
            }
        });
        Self { proxy, seen }
    }

    fn rig(&self, builder: FetcherBuilder) -> Rig {
        Rig::new(builder.proxy(format!("http://{}", self.proxy.address())))
    }

    fn has_seen(&self, start: &str) -> bool {
        self.seen.lock().unwrap().iter().any(|request| request.starts_with(start))
    }
}

#[tokio::test]
async fn a_public_host_never_leads_to_a_private_one() {
    let web = Web::start();
    let rig = web.rig(quick().public_only(false).robots_txt(true).max_failure_ratio(0.0));
    for url in [
        "http://a.test/?to=http://127.0.0.1/x",
        "http://a.test/?to=http://b.test/?to=http://localhost/x",
        "http://inside/?to=http://a.test/?to=http://inside/x",
        "http://moved.test/x",
    ] {
        let error = assert_null(rig.get(url).await, Reason::Refused);
        assert!(error.contains("a public host points to"), "{error}");
    }
    for private in ["http://127.0.0.1", "http://localhost", "http://inside/x"] {
        assert!(!web.has_seen(private), "{private}");
    }
    assert_body(rig.get("http://inside/?to=http://localhost/?to=http://a.test/").await, b"");
}

#[tokio::test]
async fn one_session_turns_public_only_on_despite_kept_connections_and_addresses() {
    let ((origin, url), dns) = (echo("key"), NameServer::start().await);
    let url = url.replace("127.0.0.1", "a.test");
    let rig = Rig::new(quick().dns_server(dns.address).max_failure_ratio(0.0));
    let (other, part) =
        (rig.fetcher.session(&rig.context, NullPolicy::default()), rig.session.within(1 << 20));
    let get = async |session: &Session| {
        read_back(session.admit(Location::Url(url.clone())).await.unwrap()).await
    };
    assert_body(get(&part).await, b"none");
    rig.session.refuse_private_addresses();
    assert_null(get(&part).await, Reason::Refused);
    assert_body(get(&other).await, b"none");
    assert_eq!((origin.requests(), origin.connections()), (2, 1));

    other.refuse_private_addresses();
    let message = assert_fatal(get(&other).await).to_string();
    assert!(message.contains("set `FetcherBuilder::public_only` to false"), "{message}");
}

#[tokio::test]
async fn a_header_follows_only_the_redirects_of_hosts_that_have_it() {
    let web = Web::start();
    let builder = quick().header("*.own.test", "Key", "k").header("twin.test", "Key", "k");
    let rig = web.rig(builder.header("other.test", "Key", "o").robots_txt(true));
    for (url, sent) in [
        ("http://a.own.test/?to=http://b.own.test/?to=http://twin.test/", "k"),
        ("http://foreign.test/?to=http://c.own.test/", ""),
        ("http://foreign.test/?to=http://c.own.test/?to=/y", ""),
        ("http://other.test/?to=http://a.own.test/", ""),
        ("http://a.own.test/?to=http://foreign.test/?to=http://a.own.test/", ""),
        ("http://u:p@basic.test/?to=http://foreign.test/?to=http://basic.test/", ""),
    ] {
        assert_body(rig.get(url).await, sent.as_bytes());
    }
    assert!(web.has_seen("http://a.own.test/robots.txt k"));
    assert!(!web.has_seen("http://c.own.test/robots.txt k"));
}

#[tokio::test]
async fn a_cookie_that_credentials_bought_does_not_pass_through_a_foreign_host() {
    let web = Web::start();
    let rig = web.rig(quick().header("a.own.test", "Key", "k"));
    let detour = "http://foreign.test/?to=http://b.own.test/";
    for (login, then, sent) in [
        ("a", "http://cdn.own.test/?to=/y", "s=1"),
        ("a", detour, ""),
        ("u:p@b", detour, ""),
        ("b", detour, "s=1"),
    ] {
        let url = format!("http://{login}.own.test/login?to={then}");
        assert_body(rig.get(&url).await, sent.as_bytes());
    }
}

#[tokio::test]
async fn a_probe_never_takes_a_secret_to_a_url_that_a_foreign_host_chose() {
    let web = Web::start();
    let rig = web.rig(quick().header("own.test", "Key", "k"));
    assert_body(rig.get("http://foreign.test/?to=http://own.test/chosen").await, b"");
    assert_null(rig.get("http://own.test/down").await, Reason::Http5xx);
    assert!(!web.has_seen("http://own.test/chosen k"));
}

fn rows(groups: &[(&str, usize)]) -> Vec<String> {
    let urls = |&(host, count): &(&str, usize)| {
        Vec::from_iter((0..count).map(|n| format!("http://{}/", host.replace('#', &n.to_string()))))
    };
    groups.iter().flat_map(urls).collect()
}

async fn is_public(rig: &Rig, groups: &[(&str, usize)]) -> Option<bool> {
    rig.fetcher.are_hosts_public(&rows(groups)).await
}

#[tokio::test]
async fn a_list_is_public_unless_nearly_all_its_rows_are_private() {
    let (web, denied) = (Web::start(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&denied, "bad.test").unwrap();
    let rig = web.rig(quick().deny_hosts(denied.path()));
    for (groups, verdict) in [
        (&[("127.0.0.#", 60), ("cdn.test", 940)][..], Some(true)),
        (&[("localhost", 1), ("a.test", 1)], Some(true)),
        (&[("minio:9000", 990), ("h#.test", 10)], Some(false)),
        (&[("127.0.0.1", 5), ("bad.test", 5)], Some(false)),
        (&[("", 5)], None),
    ] {
        assert_eq!(is_public(&rig, groups).await, verdict, "{groups:?}");
    }
    assert_eq!(web.proxy.requests(), 0);
}

#[tokio::test]
async fn judging_a_list_looks_each_name_up_once_and_outlasts_a_dead_name_server() {
    let (origin, dns) = (Origin::start().unwrap(), NameServer::start().await);
    let rig = Rig::new(quick().dns_server(dns.address));
    let host = format!("one.test:{}", origin.address().port());
    assert_eq!(is_public(&rig, &[(&host, 100)]).await, Some(false));
    assert_null(rig.get(&format!("http://{host}/")).await, Reason::NotFound);
    assert_eq!(dns.queries("one"), 1);
    for unknown in ["gone.test", "broken.test", "mute#.test"] {
        assert_eq!(is_public(&rig, &[("127.0.0.1", 1), (unknown, 9)]).await, None, "{unknown}");
    }
}
