//! Certificates that browsers or curl accept, and a plain TLS library does not.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DnType, IsCa, KeyPair,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::NamedTempFile;

use super::proxy::relay;
use super::tls::TlsServer;
use super::*;

/// A version 1 certificate for an RSA key of 1,024 bits, as `openssl x509 -req` makes it.
const ANCIENT: &str = include_str!("ancient.pem");

fn params(name: &str, hosts: &[&str], issuer_url: Option<&str>) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.custom_extensions.extend(issuer_url.map(|url| {
        let method = der(6, &[0x2b, 6, 1, 5, 5, 7, 48, 2]);
        let access = der(0x30, &der(0x30, &[method, der(0x86, url.as_bytes())].concat()));
        CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], access)
    }));
    params
}

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = (content.len() as u16).to_be_bytes();
    match content.len() {
        ..128 => [&[tag, length[1]], content].concat(),
        _ => [&[tag, 0x82], &length, content].concat(),
    }
}

fn authority(mut params: CertificateParams) -> CertificateParams {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn key() -> KeyPair {
    KeyPair::generate().unwrap()
}

fn pem_file(pem: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, pem).unwrap();
    file
}

#[tokio::test]
async fn insecure_accepts_a_version_1_certificate_with_a_short_key() {
    let certificate = CertificateDer::from_pem_slice(ANCIENT.as_bytes()).unwrap();
    let server = TlsServer::presenting(certificate, &key()).await;
    assert_body(Rig::new(quick().insecure(true)).get(&server.url).await, b"ok");
    // The server lacks that certificate's key.
    let pinned = pem_file(ANCIENT);
    assert_null(Rig::new(quick().ca_cert(pinned.path())).get(&server.url).await, Reason::Tls);
}

#[tokio::test]
async fn a_servers_own_certificate_is_trusted_for_its_name_and_its_dates() {
    let mut expired = params("127.0.0.1", &[], None);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    for (params, has_key, is_trusted) in [
        (params("any", &["127.0.0.1"], None), true, true),
        (params("127.0.0.1", &[], None), true, true),
        (params("127.0.0.1", &[], None), false, false),
        (params("127.0.0.1", &["other.test"], None), true, false),
        (params("other.test", &[], None), true, false),
        (expired, true, false),
    ] {
        let own_key = key();
        let certificate = authority(params).self_signed(&own_key).unwrap();
        let server_key = if has_key { own_key } else { key() };
        let server = TlsServer::presenting(certificate.der().clone(), &server_key).await;
        let pinned = pem_file(&certificate.pem());
        let fetched = Rig::new(quick().ca_cert(pinned.path())).get(&server.url).await;
        match is_trusted {
            true => assert_body(fetched, b"ok"),
            false => drop(assert_null(fetched, Reason::Tls)),
        }
    }
}

/// A server that sends its own certificate alone. Two intermediates lie between it and the root.
struct ShortChain {
    server: TlsServer,
    /// Publishes the certificates, each in another format, unless it is sent a `Key`.
    repository: Origin,
    root: NamedTempFile,
}

impl ShortChain {
    async fn start() -> Self {
        let files = Arc::new(Mutex::new(std::collections::HashMap::<String, Vec<u8>>::new()));
        let served = files.clone();
        let (repository, _) = scripted(move |x| {
            let file = served.lock().unwrap()[&x.path].clone();
            x.reply(if x.header("key").is_some() { 400 } else { 200 }, &file, &[])
        });
        let at = |name| format!("http://{}/{name}", repository.address());
        let root =
            CertifiedIssuer::self_signed(authority(params("root", &[], None)), key()).unwrap();
        let upper = authority(params("upper", &[], Some(&at("root.pem"))));
        let upper = CertifiedIssuer::signed_by(upper, key(), &root).unwrap();
        let lower = authority(params("lower", &[], Some(&at("upper.p7c"))));
        let lower = CertifiedIssuer::signed_by(lower, key(), &upper).unwrap();
        let (leaf, leaf_key) =
            (params("leaf", &["127.0.0.1", "a.test"], Some(&at("lower.der"))), key());
        let leaf = leaf.signed_by(&leaf_key, &lower).unwrap();

        let signed_data = [der(2, &[1]), der(0x31, &[]), der(0x30, &[]), der(0xa0, upper.der())];
        let kind = der(6, &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 7, 2]);
        let bundle = der(0x30, &[kind, der(0xa0, &der(0x30, &signed_data.concat()))].concat());
        files.lock().unwrap().extend([
            ("/lower.der".into(), lower.der().to_vec()),
            ("/upper.p7c".into(), bundle),
            ("/root.pem".into(), root.pem().into_bytes()),
        ]);
        let server = TlsServer::presenting(leaf.der().clone(), &leaf_key).await;
        Self { server, repository, root: pem_file(&root.pem()) }
    }
}

#[tokio::test]
async fn missing_intermediates_are_fetched_once() {
    let chain = ShortChain::start().await;
    let rig = Rig::new(quick().ca_cert(chain.root.path()).concurrency(2).retries(0));
    for fetched in join_all((0..8).map(|_| rig.get(&chain.server.url))).await {
        assert_body(fetched, b"ok");
    }
    assert_eq!(chain.repository.requests(), 2);
}

#[tokio::test]
async fn a_fetched_root_is_not_trusted() {
    let (chain, other) = (ShortChain::start().await, ShortChain::start().await);
    let stranger =
        pem_file(&authority(params("stranger", &[], None)).self_signed(&key()).unwrap().pem());
    let error = assert_null(
        Rig::new(quick().ca_cert(stranger.path())).get(&chain.server.url).await,
        Reason::Tls,
    );
    assert!(error.contains("UnknownIssuer"), "{error}");
    assert_eq!(chain.repository.requests_for("/root.pem"), 1);
    assert_null(
        Rig::new(quick().ca_cert(other.root.path())).get(&chain.server.url).await,
        Reason::Tls,
    );
}

#[tokio::test]
async fn an_issuers_url_is_guarded_like_any_other() {
    let chain = ShortChain::start().await;
    let denied = pem_file(&chain.repository.address().to_string());
    let rig = Rig::new(quick().ca_cert(chain.root.path()).deny_hosts(denied.path()));
    let error = assert_null(rig.get(&chain.server.url).await, Reason::Tls);
    assert!(error.contains("could not be fetched (refused"), "{error}");
    assert_eq!(chain.repository.connections(), 0);
}

#[tokio::test]
async fn an_issuers_url_gets_no_secret() {
    let chain = ShortChain::start().await;
    let rig = Rig::new(quick().ca_cert(chain.root.path()).header("127.0.0.1", "Key", "secret"));
    assert_body(rig.get(&chain.server.url).await, b"ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_private_host_may_name_a_private_issuer() {
    let chain = ShortChain::start().await;
    let (server, repository) = (chain.server.address, chain.repository.address());
    let (proxy, _) = scripted(move |x| {
        if x.path.starts_with("http:") {
            let path = x.path.rsplit('/').next().unwrap();
            let mut upstream = std::net::TcpStream::connect(repository)?;
            io::Write::write_all(
                &mut upstream,
                format!("GET /{path} HTTP/1.1\r\n\r\n").as_bytes(),
            )?;
            upstream.shutdown(std::net::Shutdown::Write)?;
            return io::copy(&mut upstream, &mut x.socket).and(hang_up());
        }
        x.head(200, &[]).and_then(|()| relay(x.socket, server))
    });
    let builder = quick().ca_cert(chain.root.path()).backoff(Duration::from_secs(1));
    let rig = Rig::new(builder.proxy(format!("http://{}", proxy.address())));
    let error = assert_null(rig.get("https://a.test/x").await, Reason::Tls);
    assert!(error.contains("a public host points to 127.0.0.1"), "{error}");
    assert_eq!(chain.repository.connections(), 0);
    assert_body(rig.get(&chain.server.url).await, b"ok");
}
