//! Fetching under a low `ulimit -n`. Each test runs its client in a child process of its own.

use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::names::NameServer;
use super::*;

const SERVERS: &str = "BLOBFLOW_TEST_SERVERS";

/// In the child, gives the origin's port and a builder. In the parent, serves the child.
async fn under_limit(descriptors: u64) -> Option<(String, FetcherBuilder)> {
    if let Ok(servers) = std::env::var(SERVERS) {
        let limit = Rlimit { current: Some(descriptors), maximum: Some(descriptors) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let (port, dns) = servers.split_once(' ').unwrap();
        return Some((port.into(), quick().dns_server(dns.parse().unwrap())));
    }
    let (origin, dns) = (Origin::start().unwrap(), NameServer::start().await);
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]);
    child.env(SERVERS, format!("{} {}", origin.address().port(), dns.address));
    let output = tokio::task::spawn_blocking(move || child.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(origin.requests() > 0, "the child ran no test");
    None
}

/// Opens files until no more can be opened.
fn all_descriptors() -> Vec<std::fs::File> {
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

#[tokio::test]
async fn three_thousand_hosts_leave_the_job_its_descriptors() {
    let Some((port, builder)) = under_limit(256).await else { return };
    let rig = Arc::new(Rig::new(builder));
    let fetches = (0..3000).map(|n| {
        let (rig, url) = (rig.clone(), format!("http://h{n}.test:{port}/ok/100/a"));
        tokio::spawn(async move {
            assert_body(rig.get(&url).await, &Origin::body("a", 100));
            if n % 20 == 0 {
                let free = all_descriptors().len();
                assert!(free >= 64, "{free} descriptors are free");
            }
        })
    });
    assert!(join_all(fetches).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_fetch_waits_until_descriptors_come_free() {
    let Some((port, builder)) = under_limit(128).await else { return };
    let rig = Rig::new(builder.retries(0).concurrency(500));
    assert_eq!(rig.fetcher.concurrency(), 32);
    for host in ["127.0.0.1", "first.test", "second.test"] {
        let url = format!("http://{host}:{port}/until-close/400000/a");
        let mut fetch = Box::pin(rig.get(&url));
        let mut taken = all_descriptors();
        for _ in 0..5 {
            let early = tokio::time::timeout(Duration::from_millis(10), &mut fetch).await;
            assert!(early.is_err(), "{}", summary(&early.unwrap()));
            taken.extend(all_descriptors());
        }
        drop(taken);
        assert_body(fetch.await, &Origin::body("a", 400_000));
    }
}
