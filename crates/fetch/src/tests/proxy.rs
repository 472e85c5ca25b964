//! Fetching through a proxy, whose own failures never become NULL.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::tls::{TlsServer, ok};
use super::*;

fn through(proxy: &Origin, builder: FetcherBuilder) -> Rig {
    Rig::new(builder.proxy(format!("http://a:b@{}", proxy.address())))
}

pub(super) fn relay(mut client: &TcpStream, to: SocketAddr) -> io::Result<()> {
    let (mut from_client, mut host) = (client.try_clone()?, TcpStream::connect(to)?);
    let mut from_host = host.try_clone()?;
    std::thread::spawn(move || {
        let _ = io::copy(&mut from_client, &mut host);
        host.shutdown(std::net::Shutdown::Write)
    });
    io::copy(&mut from_host, &mut client)?;
    client.shutdown(std::net::Shutdown::Write).and(hang_up())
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
        x.head(200, &[]).and_then(|()| relay(x.socket, address))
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

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_that_hangs_up_fails_a_try_unless_it_hangs_up_on_everything() {
    let server = TlsServer::abrupt(ok).await;
    for scheme in ["http", "https"] {
        let (address, is_broken) = (server.address, Arc::new(Mutex::new(true)));
        let broken = is_broken.clone();
        let (proxy, _) = scripted(move |x| match x.path.as_str() {
            _ if *broken.lock().unwrap() => hang_up(),
            path if path.contains("never") || (path.contains("once") && x.attempt == 1) => {
                hang_up()
            }
            path if path.starts_with("http:") => x.reply(200, b"ok", &["Connection: close"]),
            _ => x.head(200, &[]).and_then(|()| relay(x.socket, address)),
        });
        let url = |name| format!("{scheme}://{name}.test/x");
        let rig = || through(&proxy, quick().insecure(true).retries(1));
        assert_local(rig().get(&url("good")).await, "closes every connection");

        *is_broken.lock().unwrap() = false;
        let rig = rig();
        assert_body(rig.get(&url("once")).await, b"ok");
        assert_body(rig.get(&url("once-more")).await, b"ok");
        assert_null(rig.get(&url("never")).await, Reason::Connect);
        assert_body(rig.get(&url("good")).await, b"ok");

        *is_broken.lock().unwrap() = true;
        assert_local(rig.get(&url("late")).await, "closes every connection");
    }
}

/// Wants the login `a:b` or `token`. It connects to 127.0.0.1, under that address or the name `inner.test`.
fn serve_socks5(mut client: &TcpStream) -> io::Result<()> {
    let read = move |count: u8| {
        let (mut bytes, mut client) = (vec![0; count.into()], client);
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    if !read(read(2)?[1])?.contains(&2) {
        return client.write_all(&[5, 0xff]);
    }
    client.write_all(&[5, 2])?;
    let login = [read(read(2)?[1])?, read(read(1)?[0])?];
    client.write_all(&[1, u8::from(login != [b"a", b"b"] && login != [&b"token"[..], b""])])?;
    let host = if read(4)? == [5, 1, 0, 1] { read(4)? } else { read(read(1)?[0])? };
    let port = u16::from_be_bytes(read(2)?.try_into().unwrap());
    let is_known = host == b"inner.test" || host == [127, 0, 0, 1];
    // Tor has reply codes of its own.
    let refusal = if host == b"tor.test" { 0xF0 } else { 4 };
    client.write_all(&[5, if is_known { 0 } else { refusal }, 0, 3, 1, b'p', 0, 0])?;
    if is_known { relay(client, ([127, 0, 0, 1], port).into()) } else { Ok(()) }
}

#[tokio::test(flavor = "multi_thread")]
async fn socks5_carries_http_and_https_and_resolves_the_name() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            std::thread::spawn(move || serve_socks5(&client));
        }
    });
    let (_origin, plain) = scripted(|x| {
        let is_direct = x.path == "/x" && x.header("proxy-authorization").is_none();
        x.reply(if is_direct { 200 } else { 407 }, b"ok", &[])
    });
    let server = TlsServer::abrupt(ok).await;
    let rig = |start: &str| Rig::new(quick().insecure(true).proxy(format!("{start}{address}")));
    for url in [&plain, &server.url] {
        assert_body(rig("socks5://a:b@").get(url).await, b"ok");
        assert_body(
            rig("socks5h://a:b@").get(&url.replace("127.0.0.1", "inner.test")).await,
            b"ok",
        );
        assert_body(rig("socks5://token@").get(url).await, b"ok");
        for dead in ["other.test", "tor.test"] {
            assert_null(
                rig("socks5://a:b@").get(&url.replace("127.0.0.1", dead)).await,
                Reason::Connect,
            );
        }
        for login in ["socks5://a:wrong@", "socks5://a@", "socks5://"] {
            assert_local(rig(login).get(url).await, "user name or password");
        }
    }
    assert_null(rig("socks5://a:b@").get(&format!("{plain}/407")).await, Reason::Http4xx);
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
    child.args(["--exact", std::thread::current().name().unwrap()]).env(SPARED, url);
    child.env("HTTP_PROXY", format!("http://{}", proxy.address())).env("NO_PROXY", "127.0.0.1");
    assert!(child.output().unwrap().status.success());
    assert_eq!((proxy.requests(), origin.requests()), (1, 1));
}
