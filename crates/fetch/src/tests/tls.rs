//! HTTPS and HTTP/2, against a server with a certificate of its own.

use std::net::SocketAddr;

use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::*;

pub(super) struct TlsServer {
    pub address: SocketAddr,
    pub url: String,
    certificate: tempfile::NamedTempFile,
}

impl TlsServer {
    /// `serve` gets each connection and its number, from 0.
    async fn start<F: Future<Output = ()> + Send + 'static>(
        protocol: &str,
        serve: impl Fn(TlsStream<TcpStream>, u64) -> F + Send + 'static,
    ) -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let certificate = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&certificate, issued.cert.pem()).unwrap();
        let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![issued.cert.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![protocol.into()];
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
        Self::start("http/1.1", move |mut stream, number| {
            let response = response(number);
            async move {
                let _ = stream.read(&mut [0; 4096]).await;
                let _ = stream.write_all(response.as_bytes()).await;
                let _ = stream.flush().await;
            }
        })
        .await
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
async fn the_key_exchange_is_post_quantum_where_the_server_allows_it() {
    let server = TlsServer::start("http/1.1", |mut stream, _| async move {
        let group = stream.get_ref().1.negotiated_key_exchange_group().unwrap().name();
        let _ = stream.read(&mut [0; 4096]).await;
        let _ = stream.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{group:?}").as_bytes()).await;
        let _ = stream.shutdown().await;
    })
    .await;
    assert_body(Rig::new(server.trusted()).get(&server.url).await, b"X25519MLKEM768");
}

#[tokio::test]
async fn fetches_that_start_together_share_the_first_handshake() {
    let server = TlsServer::http2(|number| number.to_string()).await;
    let rig = Rig::new(server.trusted());
    for fetched in join_all((0..20).map(|_| rig.get(&server.url))).await {
        assert_body(fetched, b"0");
    }
}
