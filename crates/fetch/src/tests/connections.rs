//! Keeping connections when so many are open that their buffers must be small.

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
    assert_eq!(rig.count("retries"), 1);
}
