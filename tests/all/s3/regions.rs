//! Buckets in other regions, and the hosts that requests may reach.

use blobflow::testing::Behaviour::Ok as Good;

use super::mock::{Act, Mock, Response, log_of};
use crate::support::{Cell, Scratch};

fn wrong_region(expected: &str) -> Response {
    let code = "<Code>AuthorizationHeaderMalformed</Code>";
    Response::new(400, format!("<Error>{code}<Region>{expected}</Region></Error>"))
}

#[tokio::test(flavor = "multi_thread")]
async fn each_bucket_is_signed_for_its_own_region_and_no_location_is_followed() {
    let stranger = Mock::start(|_| Act::Serve);
    let elsewhere = stranger.endpoint.clone();
    let mock = Mock::start(move |request| {
        let moved = |status, region| {
            let body = format!("<Error><Endpoint>{}</Endpoint></Error>", &elsewhere[7..]);
            let response = Response::new(status, body).header("location", &elsewhere);
            Act::Answer(response.header("x-amz-bucket-region", region))
        };
        match (request.path.split('/').next().unwrap(), request.region()) {
            ("lake", "eu-west-1") | ("a", "ap-south-1") | ("b", "home") | ("c", "us-east-1") => {
                Act::Serve
            }
            ("lake", _) => moved(301, "eu-west-1"),
            ("a", _) => moved(307, "ap-south-1"),
            ("b", _) => Act::Answer(wrong_region("home")),
            _ => Act::Answer(Response::new(403, "")),
        }
    });
    let scratch = Scratch::new();
    ["a/0", "b/1", "c/2"].iter().for_each(|path| mock.put(path, b"x"));
    scratch.write("urls.csv", "id,url\n0,s3://a/0\n1,s3://b/1\n2,s3://c/2\n");
    let allowed = ["--allow-bucket", "a", "--allow-bucket", "b", "--allow-bucket", "c"];
    log_of(mock.ingest(&scratch, &[]).args(allowed), 0).await;
    mock.download(&scratch);
    assert_eq!(scratch.column("blob").await, vec![Cell::Bytes(b"x".into()); 3]);
    assert!(stranger.requests(|_| true).is_empty());
    let wrong = mock.requests(|it| it.path.starts_with("lake/") && it.region() != "eu-west-1");
    assert!(wrong.len() < 5, "the region is not remembered: {wrong:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_region_is_found_when_the_first_request_is_a_head() {
    let mock = Mock::start(|request| match request.region() {
        "home" => Act::Serve,
        _ => Act::Answer(wrong_region("home")),
    });
    let scratch = Scratch::new();
    mock.put("lists/more.csv", &std::fs::read(scratch.url_list(&[(Good, 10)])).unwrap());
    let mut command = mock.fetch(&scratch, &[], &[]);
    log_of(command.arg("s3://lists/more.csv"), 0).await;
    assert_eq!(mock.requests(|_| true)[0].method, "HEAD");
    scratch.assert_whole(&[(Good, 10)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_is_reached_through_the_proxy_with_its_credentials() {
    let (store, proxy) = (Mock::start(|_| Act::Serve), Mock::start(|_| Act::Serve));
    proxy.put("in/a", b"x");
    let address = proxy.endpoint.replace("//", "//me:hunter2@");
    let through = async |endpoint: &str| {
        let (scratch, endpoint) = (Scratch::new(), format!("endpoint={endpoint}"));
        let mut command = store.fetch(&scratch, &["in/a"], &[&endpoint, "retry_for=0s"]);
        log_of(command.env("ALL_PROXY", &address).env_remove("NO_PROXY"), 0).await;
        proxy.requests(|_| true).pop().unwrap()
    };
    let plain = through(&store.endpoint).await;
    assert_eq!(plain.target, format!("{}/in/a", store.endpoint));
    assert_eq!(plain.header("proxy-authorization"), "Basic bWU6aHVudGVyMg==");
    let tunnel = through(&store.endpoint.replace("http", "https")).await;
    assert_eq!((&*tunnel.method, &*tunnel.target), ("CONNECT", &store.endpoint[7..]));
    assert_eq!(tunnel.header("proxy-authorization"), plain.header("proxy-authorization"));
    assert!(store.requests(|_| true).is_empty());
}
