//! Which credentials sign a request. The mock is also the STS.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::OnceLock;

use blobflow::testing::Behaviour::Ok as Good;

use super::mock::{Act, Mock, Once, Request, Response, log_of};
use crate::support::{Cell, Scratch};

const CONFIG: &str = "
[profile keys]
aws_access_key_id = keys
aws_secret_access_key = hunter2
[profile process]
credential_process = sh \"get keys.sh\" process
[profile role]
role_arn = arn:aws:iam::123456789012:role/reader
source_profile = process
external_id = agreed
[profile chain]
role_arn = arn:aws:iam::123456789012:role/writer
source_profile = role
[profile own]
role_arn = arn:aws:iam::123456789012:role/own
source_profile = own
aws_access_key_id = own
aws_secret_access_key = hunter2
[profile variables]
role_arn = arn:aws:iam::123456789012:role/variables
credential_source = Environment
[profile web]
role_arn = arn:aws:iam::123456789012:role/web
web_identity_token_file = token
[profile circle]
role_arn = arn:aws:iam::123456789012:role/circle
source_profile = circle
[profile failing]
credential_process = sh -c \"echo log in first >&2; exit 3\"
[profile hanging]
credential_process = sleep 600
";

const GET_KEYS: &str = r#"
echo >> runs
echo '{"Version": 1, "AccessKeyId": "'$1'", "SecretAccessKey": "hunter2",
       "SessionToken": "token", "Expiration": "2999-01-01T00:00:00Z"}'
"#;

fn home() -> Scratch {
    let scratch = Scratch::new();
    scratch.write(".aws/config", CONFIG);
    scratch.write("get keys.sh", GET_KEYS);
    scratch.write("token", "hunter2\n");
    scratch
}

/// The session's key is `ROLE-by-CALLER`.
fn session(request: &Request, expiry: &str) -> Act {
    let role = request.parameter("RoleArn").rsplit('/').next().unwrap();
    let has_token = request.parameter("WebIdentityToken") == "hunter2";
    let caller = if has_token { "token" } else { request.key() };
    let action = request.parameter("Action");
    let body = format!(
        "<{action}Response><{action}Result><Credentials>\
         <AccessKeyId>{role}-by-{caller}</AccessKeyId><SecretAccessKey>hunter2</SecretAccessKey>\
         <SessionToken>session</SessionToken><Expiration>{expiry}</Expiration>\
         </Credentials></{action}Result></{action}Response>"
    );
    Act::Answer(Response::new(200, body))
}

fn store_with_sts() -> Mock {
    let mock = Mock::start(|request| match request.parameter("RoleArn") {
        "" => Act::Serve,
        "denied" => {
            let error = "<Error><Code>AccessDenied</Code><Message>no</Message></Error>";
            Act::Answer(Response::new(403, format!("<ErrorResponse>{error}</ErrorResponse>")))
        }
        _ => session(request, "2999-01-01T00:00:00Z"),
    });
    mock.put("in/a", b"x");
    mock
}

fn without_keys(command: &mut Command) -> &mut Command {
    command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY")
}

/// The key that signs the fetch of an object.
async fn key_used(options: &[&str], adjust: fn(&mut Command) -> &mut Command) -> String {
    let (mock, scratch) = (store_with_sts(), home());
    log_of(adjust(&mut mock.fetch(&scratch, &["in/a"], options)), 0).await;
    mock.requests(|it| it.path == "in/a")[0].key().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn options_beat_an_explicit_profile_which_beats_the_environment() {
    assert_eq!(key_used(&["profile=keys"], |it| it).await, "keys");
    assert_eq!(key_used(&["profile=keys", "access_key_id=option"], |it| it).await, "option");
    assert_eq!(key_used(&[], |it| it.env("AWS_PROFILE", "keys")).await, "environment");
    assert_eq!(key_used(&[], |it| without_keys(it).env("AWS_PROFILE", "keys")).await, "keys");
    assert_eq!(key_used(&["skip_signature=true"], |it| it).await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn credential_process_runs_once_for_all_requests() {
    let (mock, scratch) = (store_with_sts(), home());
    scratch.url_list(&[(Good, 10)]);
    log_of(&mut mock.ingest(&scratch, &["profile=process"]), 0).await;
    let requests = mock.requests(|_| true);
    let used = requests.iter().map(|it| (it.key(), it.header("x-amz-security-token")));
    assert_eq!(used.collect::<BTreeSet<_>>(), [("process", "token")].into());
    assert_eq!(std::fs::read(scratch.path("runs")).unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_is_assumed_with_any_source_of_credentials() {
    for (options, key) in [
        (&["role_arn=arn:minio:iam:::role/a"][..], "a-by-environment"),
        (&["role_arn=a", "profile=keys"], "a-by-keys"),
        (&["profile=chain"], "writer-by-reader-by-process"),
        (&["profile=own"], "own-by-own"),
        (&["profile=variables"], "variables-by-environment"),
        (&["profile=web"], "web-by-token"),
    ] {
        assert_eq!(key_used(options, |it| it).await, key);
    }
    let pod = key_used(&[], |command| {
        without_keys(command).env("AWS_ROLE_ARN", "pod").env("AWS_WEB_IDENTITY_TOKEN_FILE", "token")
    });
    assert_eq!(pod.await, "pod-by-token");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_roles_settings_reach_its_own_endpoint_which_is_retried() {
    let (store, scratch, once) = (store_with_sts(), home(), Once::default());
    let sts = Mock::start(move |request| match once.now() {
        true => Act::Answer(Response::error(400, "Throttling", "")),
        false => session(request, "2999-01-01T00:00:00Z"),
    });
    let endpoint = format!("sts_endpoint={}", sts.endpoint);
    let role = ["role_arn=a", "external_id=b&c", "assume_role_duration_seconds=900", &endpoint];
    log_of(&mut store.fetch(&scratch, &["in/a"], &role), 0).await;
    let [_, asked] = &sts.requests(|_| true)[..] else { panic!("not asked twice") };
    let settings = ["ExternalId", "DurationSeconds", "RoleSessionName"];
    assert_eq!(settings.map(|name| asked.parameter(name)), ["b&c", "900", "blobflow"]);
    assert!(asked.header("authorization").contains("/us-east-1/sts/aws4_request"));
    assert_eq!(store.requests(|_| true)[0].header("x-amz-security-token"), "session");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_container_gets_its_credentials_from_its_endpoint() {
    let (mock, scratch) = (store_with_sts(), Scratch::new());
    let keys = br#"{"AccessKeyId": "task", "SecretAccessKey": "hunter2", "Token": "token",
                    "Expiration": "2999-01-01T00:00:00Z"}"#;
    mock.put("task/keys", keys);
    let mut command = mock.fetch(&scratch, &["in/a"], &[]);
    command.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{}/task/keys", mock.endpoint));
    log_of(without_keys(&mut command), 0).await;
    assert_eq!(mock.requests(|it| it.path == "in/a")[0].key(), "task");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_that_has_run_out_is_renewed_between_tries() {
    let (first_session, first_try) = (Once::default(), Once::default());
    let mock = Mock::start(move |request| match request.is_for_sts() {
        true if first_session.now() => session(request, "2001-01-01T00:00:00Z"),
        true => session(request, "2999-01-01T00:00:00Z"),
        false if first_try.now() => Act::Answer(Response::new(500, "")),
        false => Act::Serve,
    });
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 10)]);
    log_of(&mut mock.ingest(&scratch, &["role_arn=a"]), 0).await;
    assert_eq!(mock.requests(Request::is_for_sts).len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_token_is_replaced_from_a_file_that_was_rewritten() {
    let scratch = Scratch::new();
    let keys = |id| format!("[default]\naws_access_key_id={id}\naws_secret_access_key=hunter2\n");
    let (file, rewritten) = (scratch.write(".aws/credentials", keys("old")), OnceLock::new());
    let mock = Mock::start(move |request| match request.key() {
        "old" => {
            rewritten.get_or_init(|| std::fs::write(&file, keys("new")).unwrap());
            Act::Answer(Response::error(400, "ExpiredToken", ""))
        }
        _ => Act::Serve,
    });
    mock.put("in/a", b"x");
    log_of(without_keys(&mut mock.fetch(&scratch, &["in/a"; 8], &[])), 0).await;
    assert_eq!(scratch.column("blob").await, vec![Cell::Bytes(b"x".into()); 8]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_that_fails_is_named_and_no_other_is_used() {
    let case = async |(option, cause): (&str, &str)| {
        let (mock, scratch) = (store_with_sts(), home());
        let log = log_of(&mut mock.fetch(&scratch, &["in/a"], &[option, "retry_for=1s"]), 1).await;
        assert!(log.contains(cause), "{log}");
        assert!(mock.requests(|it| !it.is_for_sts()).is_empty());
    };
    let cases = [
        ("profile=typo", "the profile `typo`"),
        ("profile=failing", "log in first"),
        ("profile=hanging", "not done within 5 s"),
        ("profile=circle", "circle"),
        ("role_arn=denied", "cannot assume the role denied: AccessDenied: no"),
    ];
    futures::future::join_all(cases.map(case)).await;
}
