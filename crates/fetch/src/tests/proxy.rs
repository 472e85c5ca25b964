//! Fetching through a proxy, whose own failures never become NULL.

use std::net::TcpStream;

use super::tls::{TlsServer, ok};
use super::*;

fn through(proxy: &Origin, builder: FetcherBuilder) -> Rig {
    Rig::new(builder.proxy(format!("http://a:b@{}", proxy.address())))
}

#[tokio::test]
async fn plain_requests_go_to_the_proxy_with_its_credentials() {
    let (proxy, _) = scripted(|x| {
        let seen = format!("{} {}", x.path, x.header("proxy-authorization").unwrap());
        x.reply(200, seen.as_bytes(), &[])
    });
    let fetched = through(&proxy, quick()).get("http://a.test/x").await;
    assert_body(fetched, b"http://a.test/x Basic YTpi");
}

#[tokio::test(flavor = "multi_thread")]
async fn https_goes_through_a_tunnel() {
    let server = TlsServer::abrupt(ok).await;
    let address = server.address;
    let (proxy, _) = scripted(move |x| {
        assert_eq!(x.header("proxy-authorization"), Some("Basic YTpi"));
        let (mut client, mut host) = (x.socket.try_clone()?, TcpStream::connect(address)?);
        let mut from_host = host.try_clone()?;
        x.head(200, &[])?;
        std::thread::spawn(move || io::copy(&mut client, &mut host));
        io::copy(&mut from_host, &mut x.socket).and(hang_up())
    });
    assert_body(through(&proxy, server.trusted()).get(&server.url).await, b"ok");
    assert_eq!(proxy.requests_for(&address.to_string()), 1);
}

#[tokio::test]
async fn the_proxys_own_failure_is_local_and_the_hosts_is_not() {
    let ((_socket, closed), dns) = (closed_port(), names::NameServer::start().await);
    let answering = |status| scripted(move |x| x.reply(status, b"", &[])).0;
    let builder = || quick().insecure(true).dns_server(dns.address);
    for (url, reason) in [("http://a.test/", Reason::Http5xx), ("https://a.test/", Reason::Connect)]
    {
        for proxy in
            [format!("http://{closed}"), "gone.test:1".into(), format!("socks5://{closed}")]
        {
            assert_local(Rig::new(builder().proxy(proxy)).get(url).await, "use the proxy");
        }
        assert_local(through(&answering(407), builder()).get(url).await, "use the proxy");
        assert_null(through(&answering(502), builder()).get(url).await, reason);
    }
    let (waiting, _) = scripted(|x| {
        x.stall();
        hang_up()
    });
    let rig = through(&waiting, builder().retries(0).connect_timeout(Duration::from_millis(200)));
    assert_null(rig.get("https://a.test/").await, Reason::Timeout);
}

#[tokio::test]
async fn the_guard_checks_each_redirect_and_spares_the_proxy() {
    let (proxy, _) = scripted(|x| x.reply(302, b"", &["Location: http://127.0.0.1/private"]));
    let rig = through(&proxy, quick().public_only(true));
    assert_null(rig.get("http://a.test/").await, Reason::Refused);
    assert_eq!(proxy.requests(), 1);
}

/// Runs its client in a child process, whose environment it can set.
#[tokio::test]
async fn the_proxy_variables_are_honoured() {
    const SPARED: &str = "BLOBFLOW_TEST_SPARED";
    if let Ok(spared) = std::env::var(SPARED) {
        let rig = Rig::new(Fetcher::builder());
        assert_body(rig.get(&spared.replace("127.0.0.1", "localhost")).await, b"proxy");
        return assert_body(rig.get(&spared).await, b"origin");
    }
    let (proxy, _) = scripted(|x| x.reply(200, b"proxy", &[]));
    let (origin, url) = scripted(|x| x.reply(200, b"origin", &[]));
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child
        .args(["`FetcherBuilder::exact`", std::thread::current().name().unwrap()])
        .env(SPARED, url);
    child.env("HTTP_PROXY", format!("http://{}", proxy.address())).env("NO_PROXY", "127.0.0.1");
    assert!(child.output().unwrap().status.success());
    assert_eq!((proxy.requests(), origin.requests()), (1, 1));
}
