//! Denied hosts, headers for every host, and cookies.

use tempfile::NamedTempFile;

use super::responses::echo;
use super::*;

fn deny_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[tokio::test]
async fn a_denied_host_gets_no_look_up_and_no_connection_even_by_a_redirect() {
    let ((_open, url), (closed, closed_url)) = (echo("host"), echo("host"));
    let (file, dns) = (deny_file("# ours\nbad.test\n"), names::NameServer::start().await);
    let rig = Rig::new(quick().deny_hosts(file.path()).dns_server(dns.address));
    // The name server says that this name does not exist, which would be another reason.
    for name in ["bad.test", "gone.bad.test"] {
        let denied = closed_url.replace("127.0.0.1", name);
        assert_null(rig.get(&denied).await, Reason::Refused);
        assert_null(rig.get(&format!("{url}?to={denied}")).await, Reason::Refused);
    }
    assert_eq!(closed.connections(), 0);
    let lookalike = closed_url.replace("127.0.0.1", "notbad.test");
    assert_body(
        rig.get(&lookalike).await,
        format!("notbad.test:{}", closed.address().port()).as_bytes(),
    );
}

#[tokio::test]
async fn a_denied_address_is_not_reached_under_any_name() {
    let ((origin, url), dns) = (echo("host"), names::NameServer::start().await);
    let file = deny_file(&origin.address().to_string());
    let rig = Rig::new(quick().deny_hosts(file.path()).dns_server(dns.address));
    assert_null(rig.get(&url.replace("127.0.0.1", "alias.test")).await, Reason::Refused);
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_run_of_denied_rows_is_no_outage() {
    let (origin, url) = echo("host");
    let file = deny_file(&origin.address().to_string());
    let rig = Rig::new(quick().deny_hosts(file.path()).max_failure_ratio(0.06));
    for _ in 0..100 {
        assert_null(rig.get(&url).await, Reason::Refused);
    }
}

#[tokio::test]
async fn a_header_for_every_host_follows_redirects_and_yields_to_a_hosts_own() {
    let ((home, url), (_other, elsewhere)) = (echo("referer"), echo("referer"));
    let builder = quick().header(&home.address().to_string(), "Referer", "own");
    let rig = Rig::new(builder.header("*", "Referer", "all").insecure(true));
    assert_body(rig.get(&url).await, b"own");
    assert_body(rig.get(&format!("{url}?to={elsewhere}")).await, b"all");
    let moved = format!("HTTP/1.1 302 Found\r\nLocation: {url}\r\nContent-Length: 0\r\n\r\n");
    assert_body(rig.get(&tls::TlsServer::abrupt(move |_| moved.clone()).await.url).await, b"all");

    let error = quick().header("*", "Authorization", "hunter2").build().unwrap_err().to_string();
    assert!(error.contains("every host") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn cookies_last_for_one_elements_redirects() {
    let (origin, url) =
        scripted(|x| match (x.path.as_str(), x.header("cookie").map(str::to_owned)) {
            ("/gate", _) => x.reply(302, b"", &["Set-Cookie: seen=1; HttpOnly", "Location: /x"]),
            (_, cookie) => {
                x.reply(200, cookie.unwrap_or_default().as_bytes(), &["Set-Cookie: b=2"])
            }
        });
    let (rig, gate) = (Rig::new(quick()), url.replace("/x", "/gate"));
    assert_body(rig.get(&gate).await, b"seen=1");
    assert_body(rig.get(&url).await, b"");
    let rig = Rig::new(quick().header(&origin.address().to_string(), "Cookie", "mine=0"));
    assert_body(rig.get(&gate).await, b"mine=0; seen=1");
}
