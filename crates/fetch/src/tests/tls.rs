//! HTTPS and HTTP/2, against a server with a certificate of its own.

use std::net::SocketAddr;

use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::*;

pub(super) struct TlsServer {
    pub address: SocketAddr,
    pub url: String,
    certificate: tempfile::NamedTempFile,
}

/// The key need not be the certificate's.
fn config(
    certificate: CertificateDer<'static>,
    key: &rcgen::KeyPair,
    provider: CryptoProvider,
) -> rustls::ServerConfig {
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let key =
        CertifiedKey::new(vec![certificate], provider.key_provider.load_private_key(key).unwrap());
    rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
}

async fn reply(mut stream: TlsStream<TcpStream>, response: String) {
    let _ = stream.read(&mut [0; 4096]).await;
    let _ = stream.write_all(response.as_bytes()).await;
    let _ = stream.flush().await;
}

impl TlsServer {
    /// Offers the `protocols`, which are separated by spaces. `serve` gets each connection and its
    /// number, from 0.
    async fn start<F: Future<Output = ()> + Send + 'static>(
        protocols: &str,
        serve: impl Fn(TlsStream<TcpStream>, u64) -> F + Send + 'static,
    ) -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let mut config =
            config(issued.cert.der().clone(), &issued.signing_key, aws_lc_rs::default_provider());
        config.alpn_protocols = protocols.split(' ').map(Into::into).collect();
        let server = Self::listen(config, serve).await;
        std::fs::write(&server.certificate, issued.cert.pem()).unwrap();
        server
    }

    /// Sends this certificate alone, and answers `ok`.
    pub async fn presenting(certificate: CertificateDer<'static>, key: &rcgen::KeyPair) -> Self {
        let config = config(certificate, key, aws_lc_rs::default_provider());
        Self::listen(config, |stream, number| reply(stream, ok(number))).await
    }

    async fn listen<F: Future<Output = ()> + Send + 'static>(
        config: rustls::ServerConfig,
        serve: impl Fn(TlsStream<TcpStream>, u64) -> F + Send + 'static,
    ) -> Self {
        let certificate = tempfile::NamedTempFile::new().unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            for number in 0.. {
                if let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                    tokio::spawn(serve(stream, number));
                }
            }
        });
        Self { address, url: format!("https://{address}/x"), certificate }
    }

    /// Sends `response` for each connection's number, and closes without TLS's notice.
    pub async fn abrupt(response: impl Fn(u64) -> String + Send + 'static) -> Self {
        Self::start("http/1.1", move |stream, number| reply(stream, response(number))).await
    }

    /// Answers each request with `body` of its connection's number.
    async fn http2(body: fn(u64) -> String) -> Self {
        Self::start("h2", move |stream, number| async move {
            let service = hyper::service::service_fn(move |_| async move {
                hyper::Response::builder().body(body(number))
            });
            let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
        })
        .await
    }

    pub fn trusted(&self) -> FetcherBuilder {
        quick().ca_cert(self.certificate.path())
    }
}

pub(super) fn ok(_: u64) -> String {
    "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok".into()
}

#[tokio::test]
async fn a_certificate_must_be_trusted_and_name_the_host_unless_insecure() {
    let (server, stranger) = (TlsServer::abrupt(ok).await, TlsServer::abrupt(ok).await);
    let dns = names::NameServer::start().await;
    let rig = Rig::new(server.trusted().dns_server(dns.address));
    assert_body(rig.get(&server.url).await, b"ok");
    assert_null(rig.get(&stranger.url).await, Reason::Tls);
    assert_null(rig.get(&server.url.replace("127.0.0.1", "a.test")).await, Reason::Tls);
    assert_eq!(rig.count("retries"), 0);
    assert_body(Rig::new(quick().insecure(true)).get(&stranger.url).await, b"ok");
}

#[tokio::test]
async fn a_close_without_notice_ends_a_body_only_if_a_replay_ends_there_too() {
    let lengths = |lengths: &'static [usize]| {
        move |n: u64| format!("HTTP/1.1 200 OK\r\n\r\n{}", &"0123456789"[..lengths[n as usize]])
    };
    let rig = Rig::new(quick().insecure(true));
    let server = TlsServer::abrupt(lengths(&[4, 10, 10])).await;
    assert_body(rig.get(&server.url).await, b"0123456789");
    let server = TlsServer::abrupt(lengths(&[9, 3, 3, 3, 3, 3])).await;
    assert_null(rig.get(&server.url).await, Reason::Body);
    for framing in ["Content-Length: 9\r\n\r\nok", "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"]
    {
        let server = TlsServer::abrupt(move |_| format!("HTTP/1.1 200 OK\r\n{framing}")).await;
        assert_null(rig.get(&server.url).await, Reason::Body);
    }
}

#[tokio::test]
async fn a_header_is_dropped_on_a_redirect_from_https_to_http() {
    let (_origin, url) = scripted(|x| x.reply(200, &[x.header("key").is_some().into()], &[]));
    let moved = format!("HTTP/1.1 302 Found\r\nLocation: {url}\r\nContent-Length: 0\r\n\r\n");
    let server = TlsServer::abrupt(move |_| moved.clone()).await;
    let rig = Rig::new(server.trusted().header("127.0.0.1", "Key", "secret"));
    assert_body(rig.get(&url).await, &[1]);
    assert_body(rig.get(&server.url).await, &[0]);
}

#[tokio::test]
async fn http2_carries_many_fetches_on_one_connection() {
    let server = TlsServer::http2(|number| number.to_string().repeat(400_000)).await;
    let rig = Rig::new(server.trusted());
    assert_body(rig.get(&server.url).await, &[b'0'; 400_000]);
    for fetched in join_all((0..8).map(|_| rig.get(&server.url))).await {
        assert_body(fetched, &[b'0'; 400_000]);
    }
}

#[tokio::test]
async fn the_key_exchange_is_post_quantum_or_else_x25519_in_one_round_trip() {
    use aws_lc_rs::kx_group::{SECP384R1, X25519, X25519MLKEM768};
    let issued = rcgen::generate_simple_self_signed([]).unwrap();
    for (kx_groups, expected) in [
        (vec![X25519, X25519MLKEM768], "X25519MLKEM768 Full"),
        (vec![X25519], "X25519 Full"),
        (vec![SECP384R1], "secp384r1 FullWithHelloRetryRequest"),
    ] {
        let provider = CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() };
        let config = config(issued.cert.der().clone(), &issued.signing_key, provider);
        let server = TlsServer::listen(config, |stream, _| {
            let session = stream.get_ref().1;
            let group = session.negotiated_key_exchange_group().unwrap().name();
            let body = format!("{group:?} {:?}", session.handshake_kind().unwrap());
            reply(
                stream,
                format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
            )
        })
        .await;
        assert_body(Rig::new(quick().insecure(true)).get(&server.url).await, expected.as_bytes());
    }
}

#[tokio::test]
async fn x25519_is_offered_before_the_slower_curves() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    let offered = async {
        let stream = listener.accept().await.unwrap().0;
        let hello = tokio_rustls::LazyConfigAcceptor::new(Default::default(), stream).await;
        format!("{:?}", hello.unwrap().client_hello().named_groups().unwrap())
    };
    let rig = Rig::new(quick().insecure(true));
    tokio::select! {
        biased;
        offered = offered => assert_eq!(offered, "[X25519MLKEM768, X25519, secp256r1, secp384r1]"),
        fetched = rig.get(&url) => panic!("{}", summary(&fetched)),
    }
}

#[tokio::test]
async fn a_refused_handshake_names_its_likely_cause() {
    const HANDSHAKE_FAILURE: u8 = 40;
    const PROTOCOL_VERSION: u8 = 70;
    for (alert, words) in [(HANDSHAKE_FAILURE, "only ciphers"), (PROTOCOL_VERSION, "older than")] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(&[21, 3, 3, 0, 2, 2, alert]).await.unwrap();
            let _ = stream.read_to_end(&mut Vec::new()).await;
        });
        let error = assert_null(Rig::new(quick().insecure(true)).get(&url).await, Reason::Tls);
        assert!(error.contains(words), "{error}");
    }
}

/// Speaks just enough HTTP/2 (RFC 9113) to answer the first request with `frame`.
async fn answer_with_frame(mut stream: TlsStream<TcpStream>, frame: Vec<u8>) -> io::Result<()> {
    stream.read_exact(&mut [0; 24]).await?;
    stream.write_all(&http2_frame(4, 0, 0, &[])).await?;
    let mut header = [0; 9];
    while header[3] != 1 {
        stream.read_exact(&mut header).await?;
        stream.read_exact(&mut vec![0; u16::from_be_bytes([header[1], header[2]]).into()]).await?;
    }
    stream.write_all(&frame).await?;
    stream.read_to_end(&mut Vec::new()).await.map(drop)
}

fn http2_frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}

#[tokio::test]
async fn a_host_whose_http2_does_not_work_is_asked_in_http1_without_a_retry() {
    const HTTP_1_1_REQUIRED: u8 = 13;
    let reset = http2_frame(3, 0, 1, &[0, 0, 0, HTTP_1_1_REQUIRED]);
    let go_away = http2_frame(7, 0, 0, &[0, 0, 0, 0, 0, 0, 0, HTTP_1_1_REQUIRED]);
    let ok_with_connection_header = http2_frame(1, 5, 1, b"\x88\x00\x0aconnection\x05close");
    for frame in [reset, go_away, ok_with_connection_header] {
        let server = TlsServer::start("h2 http/1.1", move |stream, number| {
            let frame = frame.clone();
            async move {
                match (stream.get_ref().1.alpn_protocol(), number) {
                    (Some(b"h2"), 0) => drop(answer_with_frame(stream, frame).await),
                    (Some(b"http/1.1"), 1..) => {
                        reply(stream, ok(0).replace("OK", "OK\r\nConnection: close")).await;
                    }
                    _ => {}
                }
            }
        })
        .await;
        let rig = Rig::new(server.trusted().retries(0));
        for _ in 0..2 {
            assert_body(rig.get(&server.url).await, b"ok");
        }
        assert_eq!(rig.count("retries"), 0);
    }
}

#[tokio::test]
async fn fetches_that_start_together_share_the_first_handshake() {
    let server = TlsServer::http2(|number| number.to_string()).await;
    let rig = Rig::new(server.trusted());
    for fetched in join_all((0..20).map(|_| rig.get(&server.url))).await {
        assert_body(fetched, b"0");
    }
}
