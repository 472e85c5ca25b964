//! The resolver, against a name server on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicBool;

use tokio::net::UdpSocket;

use super::*;

/// Answers 127.0.0.1, except for names whose first label asks for something else.
pub(crate) struct NameServer {
    pub address: SocketAddr,
    /// The first label of each query for an IPv4 address.
    asked: Arc<Mutex<Vec<String>>>,
    /// Makes it fail every query.
    pub is_down: Arc<AtomicBool>,
}

impl NameServer {
    pub async fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let (asked, is_down) = Default::default();
        let server = Self { address: socket.local_addr().unwrap(), asked, is_down };
        let (asked, is_down) = (server.asked.clone(), server.is_down.clone());
        tokio::spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut query).await {
                if is_down.load(SeqCst) {
                    (query[2], query[3]) = (0x81, 0x82);
                    socket.try_send_to(&query[..length], peer).unwrap();
                } else if let Some(answer) = answer(&query, &mut asked.lock().unwrap()) {
                    socket.try_send_to(&answer, peer).unwrap();
                }
            }
        });
        server
    }

    pub fn queries(&self, label: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|asked| asked.starts_with(label)).count()
    }
}

/// The message format is in RFC 1035, section 4.1.
fn answer(query: &[u8], asked: &mut Vec<String>) -> Option<Vec<u8>> {
    const SERVFAIL: u8 = 2;
    const NXDOMAIN: u8 = 3;
    let label = String::from_utf8_lossy(&query[13..][..query[12] as usize]).to_lowercase();
    let end = 12 + query[12..].iter().position(|&byte| byte == 0)? + 5;
    let wants_v4 = query[end - 4..end - 2] == [0, 1];
    asked.extend(wants_v4.then(|| label.clone()));
    let searched = query[12..end].windows(4).any(|part| part == b"corp");
    let code = match label.as_str() {
        "inner" if query[12..end].windows(7).any(|part| part == b"failing") => SERVFAIL,
        "inner" if searched => 0,
        _ if searched || label == "inner" => NXDOMAIN,
        "gone" => NXDOMAIN,
        "broken" => SERVFAIL,
        "half" if wants_v4 => SERVFAIL,
        "flaky" if asked.iter().filter(|name| **name == label).count() < 5 => SERVFAIL,
        _ if label.starts_with("mute") || (label == "four" && !wants_v4) => return None,
        _ => 0,
    };
    let found = code == 0 && wants_v4 != (label == "six") && label != "empty";
    let head = [query[0], query[1], 0x81, 0x80 | code, 0, 1, 0, found.into(), 0, 0, 0, 0];
    let address = match wants_v4 {
        true => Ipv4Addr::LOCALHOST.octets().to_vec(),
        false => Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets().to_vec(),
    };
    let fields = [0xc0, 12, 0, query[end - 3], 0, 1, 0, 0, 1, 0, 0, address.len() as u8];
    let record = [&fields[..], &address].concat();
    Some([&head[..], &query[12..end], if found { &record } else { &[] }].concat())
}

fn at(name: &str, origin: &Origin) -> String {
    origin.url(Behaviour::Ok, 0, "a").replace("127.0.0.1", name)
}

#[tokio::test]
async fn one_look_up_serves_all_fetches_and_ports_of_a_name() {
    let (dns, origins) = (NameServer::start().await, [0; 2].map(|_| Origin::start().unwrap()));
    let rig = Rig::new(quick().dns_server(dns.address));
    for url in origins.iter().map(|origin| at("bücher_1.test", origin)) {
        join_all((0..20).map(|_| rig.get(&url))).await;
    }
    assert_eq!((rig.count("success"), dns.queries("xn--")), (40, 1));
    assert_body(rig.get(&at("localhost", &origins[0])).await, b"");
    assert_eq!(dns.queries("localhost"), 0);
    let rig = Rig::new(quick().dns_server(dns.address).connect_timeout(Duration::from_secs(2)));
    assert_body(rig.get(&at("four.test", &origins[0])).await, b"");
}

#[tokio::test]
async fn no_such_name_and_a_resolver_in_trouble_differ() {
    let (dns, origin) = (NameServer::start().await, Origin::start().unwrap());
    let rig = Rig::new(quick().dns_server(dns.address).retries(5));
    for name in ["gone.test", "gone.test", "empty.test"] {
        assert_null(rig.get(&at(name, &origin)).await, Reason::Dns);
    }
    assert_eq!((rig.count("retries"), dns.queries("gone")), (0, 1));
    for name in ["broken.test", "half.test"] {
        assert_null(rig.get(&at(name, &origin)).await, Reason::Resolver);
    }
    assert_body(rig.get(&at("flaky.test", &origin)).await, b"");
    assert_null(rig.get(&at(&"a".repeat(70), &origin)).await, Reason::InvalidUri);

    let rig = Rig::new(quick().dns_server(dns.address).connect_timeout(Duration::from_millis(10)));
    assert_null(rig.get(&at("mute.test", &origin)).await, Reason::Resolver);
}

#[tokio::test]
async fn look_ups_in_flight_are_capped() {
    let (dns, origin) = (NameServer::start().await, Origin::start().unwrap());
    let rig = Rig::new(quick().dns_server(dns.address));
    let cap = rig.fetcher.0.limits.lookups;
    let urls: Vec<_> = (0..2 * cap).map(|n| at(&format!("mute{n}.test"), &origin)).collect();
    let names = || dns.asked.lock().unwrap().iter().collect::<std::collections::HashSet<_>>().len();
    tokio::select! {
        _ = join_all(urls.iter().map(|url| rig.get(url))) => panic!("a mute server answered"),
        // The later queries are repeats, so every look-up that could start has started.
        () = until(|| dns.queries("mute") > 2 * cap) => assert!(names() <= cap),
    }
}

#[tokio::test]
async fn the_guard_sees_literals_in_any_spelling_and_resolved_names() {
    let (dns, origin) = (NameServer::start().await, Origin::start().unwrap());
    let rig = Rig::new(quick().dns_server(dns.address).public_only(true));
    for name in [
        "127.0.0.1",
        "0x7f.1",
        "2130706433",
        "[::ffff:127.0.0.1]",
        "localhost",
        "a.test",
        "six.test",
    ] {
        assert_null(rig.get(&at(name, &origin)).await, Reason::Refused);
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_name_server_that_fails_under_load_loses_no_name() {
    let (socket, origin) =
        (UdpSocket::bind("127.0.0.1:0").await.unwrap(), Origin::start().unwrap());
    let rig = Rig::new(
        quick().dns_server(socket.local_addr().unwrap()).backoff(Duration::from_millis(20)),
    );
    let (socket, capacity) = (Arc::new(socket), Arc::new(tokio::sync::Semaphore::new(10)));
    tokio::spawn(async move {
        let mut query = [0; 1500];
        while let Ok((length, peer)) = socket.recv_from(&mut query).await {
            let Ok(room) = capacity.clone().try_acquire_owned() else {
                (query[2], query[3]) = (0x81, 0x82);
                socket.send_to(&query[..length], peer).await.unwrap();
                continue;
            };
            let (socket, answer) = (socket.clone(), answer(&query, &mut Vec::new()).unwrap());
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(40)).await;
                drop(room);
                socket.send_to(&answer, peer).await
            });
        }
    });
    let urls: Vec<_> = (0..300).map(|n| at(&format!("h{n}.test"), &origin)).collect();
    join_all(urls.iter().map(|url| rig.get(url))).await;
    assert_eq!(rig.count("success"), 300);
}
