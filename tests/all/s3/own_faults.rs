//! Faults of our credentials, region, clock or proxy, which must never become NULL.

use std::net::TcpListener;

use blobflow::testing::Behaviour::Ok as Good;

use super::mock::{Act, Mock, Response, log_of};
use crate::support::{Cell, Scratch};

const WRONG_SECRET: &str = "The signature does not match. Check your key and signing method.";

#[tokio::test(flavor = "multi_thread")]
async fn our_own_fault_fails_the_job_and_names_the_remedy() {
    let moved = || Response::error(301, "PermanentRedirect", "");
    for (response, cause, remedy) in [
        (Response::error(400, "ExpiredToken", ""), "ExpiredToken", "renew"),
        (Response::error(400, "InvalidToken", ""), "InvalidToken", "the token"),
        (Response::error(403, "InvalidAccessKeyId", ""), "InvalidAccessKeyId", "access key"),
        (Response::error(403, "SignatureDoesNotMatch", WRONG_SECRET), "Signature", "the secret"),
        (Response::error(401, "Unauthorized", ""), "Unauthorized", "access key"),
        (Response::error(403, "RequestTimeTooSkewed", ""), "RequestTimeTooSkewed", "clock"),
        (Response::error(400, "AuthorizationHeaderMalformed", ""), "Malformed", "region"),
        (moved(), "PermanentRedirect", "region"),
        (moved().header("x-amz-bucket-region", "eu-west-1"), "Redirect", "that of eu-west-1"),
        (moved().header("x-amz-bucket-region", "a.example/"), "Redirect", "region and endpoint"),
        (Response::new(407, ""), "407", "proxy"),
    ] {
        let (mock, scratch) = (Mock::start(move |_| Act::Answer(response.clone())), Scratch::new());
        let log = log_of(&mut mock.fetch(&scratch, &["in/a"], &[]), 1).await;
        assert!(log.contains(cause) && log.contains(remedy), "{log}");
        assert!(mock.requests(|_| true).len() <= 2 && scratch.files(".blob").is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_that_is_down_fails_the_job() {
    let (mock, scratch) = (Mock::start(|_| Act::Serve), Scratch::new());
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = mock.fetch(&scratch, &["in/a"], &["retry_for=0s"]);
    command.env("ALL_PROXY", format!("http://{closed}")).env_remove("NO_PROXY");
    assert!(log_of(&mut command, 1).await.contains("cannot reach the proxy"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_of_one_object_is_a_fetch_failure() {
    let mock = Mock::start(|request| {
        let denied = |code, message| {
            let response = Response::error(403, code, message);
            Act::Answer(response.header("x-amz-bucket-region", "eu-west-1"))
        };
        match &*request.path {
            "in/private" => denied("AccessDenied", "Not allowed to read signing-keys."),
            "in/archived" => denied("InvalidObjectState", ""),
            _ => Act::Serve,
        }
    });
    let scratch = Scratch::new();
    mock.put("in/open", b"x");
    log_of(&mut mock.fetch(&scratch, &["in/private", "in/archived", "in/open"], &[]), 0).await;
    assert_eq!(scratch.column("blob").await, [Cell::Null, Cell::Null, Cell::Bytes(b"x".into())]);
    let errors = scratch.column("blob_error").await;
    assert!(errors[0].text().starts_with("http_4xx: AccessDenied"), "{errors:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_secret_is_not_taken_for_missing_credentials() {
    let wrong = Response::error(403, "SignatureDoesNotMatch", WRONG_SECRET);
    let (mock, scratch) = (Mock::start(move |_| Act::Answer(wrong.clone())), Scratch::new());
    scratch.url_list(&[(Good, 10)]);
    // The second begins with a HEAD, whose answer has no body.
    for lists in [&[][..], &["s3://lists/more.csv"]] {
        let output = mock.ingest(&scratch, &[]).args(lists).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && !log.contains("no credentials"), "{log}");
        assert!(log.contains("SignatureDoesNotMatch") && log.contains("the secret"), "{log}");
    }
}
