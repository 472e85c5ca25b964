//! Opening connections, and keeping them when so many are open that their buffers must be small.

use super::*;

const MANY: u64 = 160;

/// Leaves `MANY` idle connections to `origin`, or uses them all once more.
async fn crowd(rig: &Rig, origin: &Origin) {
    let (url, before) = (origin.url(Behaviour::Held, 50_000, "a"), origin.requests());
    origin.hold();
    let release = async {
        origin.requested(before + MANY).await;
        origin.release();
    };
    for fetched in tokio::join!(join_all((0..MANY).map(|_| rig.get(&url))), release).0 {
        assert_body(fetched, &Origin::body("a", 50_000));
    }
}

fn wide() -> FetcherBuilder {
    quick().host_concurrency(MANY as usize)
}

#[tokio::test]
async fn each_of_many_connections_is_used_again() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(wide()));
    for _ in 0..3 {
        crowd(&rig, &origin).await;
    }
    assert_eq!((origin.connections(), rig.count("retries")), (MANY, 0));
}

#[tokio::test]
async fn a_head_larger_than_a_small_buffer_still_arrives() {
    let (origin, rig) = (Origin::start().unwrap(), Rig::new(wide().retries(0)));
    crowd(&rig, &origin).await;
    let cookie = format!("Set-Cookie: {}", "x".repeat(100_000));
    let (_verbose, url) = scripted(move |x| x.reply(200, b"ok", &[&cookie]));
    assert_body(rig.get(&url).await, b"ok");
    assert_eq!(rig.count("retries"), 0);
}

/// A name server that gives every name these addresses, in this order.
async fn name_server(addresses: &'static [[u8; 4]]) -> std::net::SocketAddr {
    let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let (address, mut query) = (socket.local_addr().unwrap(), [0; 1500]);
    tokio::spawn(async move {
        while let Ok((_, peer)) = socket.recv_from(&mut query).await {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let head = [query[0], query[1], 0x81, 0x80, 0, 1, 0, addresses.len() as u8, 0, 0, 0, 0];
            let record =
                |ip: &[u8; 4]| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 0, 0, 4][..], ip].concat();
            let records: Vec<_> = addresses.iter().flat_map(record).collect();
            socket.try_send_to(&[&head[..], &query[12..end], &records].concat(), peer).unwrap();
        }
    });
    address
}

/// Listens on another loopback address, at the port of `origin`, and accepts nothing.
fn beside(origin: &Origin, ip: [u8; 4], backlog: i32) -> (socket2::Socket, std::net::SocketAddr) {
    let address = std::net::SocketAddr::from((ip, origin.address().port()));
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&address.into()).and_then(|()| socket.listen(backlog)).unwrap();
    (socket, address)
}

#[tokio::test]
async fn silent_and_refusing_addresses_do_not_hide_a_good_one() {
    let (origin, url) = scripted(|x| x.reply(200, b"ok", &[]));
    // With its backlog full, a listener drops packets.
    let (_listener, silent) = beside(&origin, [127, 0, 0, 2], 0);
    let _filler = std::net::TcpStream::connect(silent).unwrap();
    let dns = name_server(&[[127, 0, 0, 2], [127, 0, 0, 3], [127, 0, 0, 1]]).await;
    let rig =
        Rig::new(quick().dns_server(dns).retries(0).connect_timeout(Duration::from_secs(600)));
    let url = url.replace("127.0.0.1", "three.test");
    assert_body(tokio::time::timeout(Duration::from_secs(60), rig.get(&url)).await.unwrap(), b"ok");
}

#[tokio::test]
async fn an_address_that_accepts_and_then_fails_is_tried_only_until_another_answers() {
    let (origin, url) = scripted(|x| x.reply(200, b"ok", &["Connection: close"]));
    let (listener, _) = beside(&origin, [127, 0, 0, 2], 8);
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener.into()).unwrap();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let rig = Rig::new(quick().dns_server(name_server(&[[127, 0, 0, 2], [127, 0, 0, 1]]).await));
    for _ in 0..4 {
        assert_body(rig.get(&url.replace("127.0.0.1", "two.test")).await, b"ok");
    }
    assert_eq!(rig.count("retries"), 1);
}
