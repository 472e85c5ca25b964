//! The retry loop for a bucket's requests. It paces, signs and sends each attempt.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use blobflow_runtime::lock;
use http::header::RANGE;
use http::{HeaderValue, Method, Request, Response, Uri};
use opendal::raw::new_task_join_error;
use opendal::{Buffer, Error, ErrorKind, HttpBody, HttpTransport};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::client::{Body, Client, Failure};
use super::error::local_fault;
use super::pace::Pace;
use super::patience::{AFTERMATH, Patience};
use super::runtime::runtime;
use super::signer::{Signed, Signer};
use super::verdict::Verdict;

/// A warning is logged when a server is silent, or a credential process runs, for this long.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// Shorter than the fetcher's default timeouts. If one of those fired first, a slow credential
/// service would be recorded as a dead link.
const FETCH_CREDENTIALS_WITHIN: Duration = Duration::from_secs(30);

type Judge = fn(&Request<Buffer>, &Response<Body>) -> Verdict;

#[derive(Clone)]
pub(crate) struct Transport {
    client: Client,
    runtime: &'static Handle,
    /// What messages call the server.
    role: &'static str,
    judge: Judge,
    pub retry_for: Duration,
    /// Whether bodies are streamed. If not, they are buffered, so a truncated body can be retried.
    streaming: bool,
    pub instance_metadata: bool,
    /// `None` if requests come signed, or need no signature.
    signer: Option<Arc<Signer>>,
    shared: Arc<Shared>,
}

/// State that all requests to one bucket share.
#[derive(Default)]
struct Shared {
    pace: Pace,
    warned_at: Mutex<Option<Instant>>,
    gave_up_at: Mutex<Option<Instant>>,
}

impl Transport {
    pub(crate) fn new(
        retry_for: Duration,
        streaming: bool,
        instance_metadata: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            client: Client::new()?,
            runtime: runtime()?,
            role: "the store",
            judge: Verdict::on,
            retry_for,
            streaming,
            instance_metadata,
            signer: None,
            shared: Arc::default(),
        })
    }

    /// Returns a transport for calling credential services, such as STS, on behalf of this one.
    pub(crate) fn for_credentials(&self) -> Self {
        let most = if self.streaming { FETCH_CREDENTIALS_WITHIN } else { Duration::MAX };
        Self {
            role: "the credential service",
            retry_for: self.retry_for.min(most),
            streaming: false,
            signer: None,
            shared: Arc::default(),
            ..self.clone()
        }
    }

    /// Returns a transport for a server that does not speak S3.
    pub(crate) fn for_service(self, role: &'static str, judge: Judge) -> Self {
        Self { role, judge, ..self }
    }

    pub(crate) fn signed_by(self, signer: Signer) -> Self {
        Self { signer: Some(Arc::new(signer)), ..self }
    }

    async fn persist(self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        let (server, pace) = (Server(self.role, request.uri()), &self.shared.pace);
        let (began, mut patience) = (Instant::now(), self.patience());
        let (mut redirected, mut renewed) = (false, false);
        loop {
            self.wait_for_turn(&mut patience).await;
            let Signed { request: signed, credential } = self.sign(request.clone()).await?;
            let sent = Instant::now();
            let mut outcome = self.send(signed, self.streaming, &mut patience).await;
            if let Ok(response) = &mut outcome {
                self.explain_refused_head(&request, response, &mut patience).await?;
            }
            let verdict = match &outcome {
                Ok(response) => (self.judge)(&request, response),
                Err(failure) => Verdict::Retry { problem: failure.to_string(), throttled: false },
            };
            let problem = match (verdict, &self.signer) {
                (Verdict::Retry { problem, throttled }, _) => {
                    if throttled {
                        pace.throttled(sent);
                    }
                    problem
                }
                (Verdict::WrongRegion { region: Some(region), .. }, Some(signer))
                    if !redirected =>
                {
                    signer.move_to(region);
                    redirected = true;
                    continue;
                }
                (Verdict::BadCredentials(_), Some(signer))
                    if !renewed && signer.renew(credential).await? =>
                {
                    renewed = true;
                    continue;
                }
                (
                    Verdict::WrongRegion { problem, .. }
                    | Verdict::BadCredentials(problem)
                    | Verdict::LocalFault(problem),
                    _,
                ) => return Err(local_fault(format!("{server} answered {problem}"))),
                (Verdict::Final, _) => {
                    pace.served();
                    return finish(outcome, &server);
                }
            };
            let Some(pause) = patience.pause_after_failure() else {
                if !pace.has_served_since(began) {
                    *lock(&self.shared.gave_up_at) = Some(Instant::now());
                }
                return finish(outcome, &server);
            };
            if patience.has_failed_often() {
                let seconds = patience.left().as_secs();
                self.warn(format_args!("{server} fails ({problem}); retrying for {seconds} s"));
            }
            sleep(pause).await;
        }
    }

    /// Returns the retry budget for a new request. Right after one request has given up, those that
    /// follow it (its clean-up, for example) get one attempt, so that the error is not delayed.
    /// Streamed fetches are independent of each other, and always get the full budget.
    fn patience(&self) -> Patience {
        let is_down = lock(&self.shared.gave_up_at).is_some_and(|then| {
            then.elapsed() < AFTERMATH && !self.shared.pace.has_served_since(then)
        });
        if is_down && !self.streaming { Patience::spent() } else { Patience::new(self.retry_for) }
    }

    /// Waits until pacing lets the request start. If the store served other requests meanwhile, it
    /// is not down, so the wait does not count against `retry_for`.
    async fn wait_for_turn(&self, patience: &mut Patience) {
        let queued = Instant::now();
        let _ = timeout(patience.left(), self.shared.pace.turn()).await;
        if self.shared.pace.has_served_since(queued) {
            patience.excuse(queued.elapsed());
        }
    }

    async fn sign(&self, request: Request<Buffer>) -> opendal::Result<Signed> {
        match &self.signer {
            Some(signer) => signer.sign(request).await,
            None => Ok(Signed { request, credential: None }),
        }
    }

    /// Makes one attempt. It times out only when no byte is sent or received for too long.
    async fn send(
        &self,
        request: Request<Buffer>,
        streaming: bool,
        patience: &mut Patience,
    ) -> Result<Response<Body>, Failure> {
        let (uri, limit) = (request.uri().clone(), patience.silence_limit());
        let (exchange, traffic) = self.client.send(request, streaming);
        let mut exchange = pin!(exchange);
        loop {
            let moved_at = traffic.moved_at();
            let silence = moved_at.elapsed();
            if silence >= limit {
                patience.fell_silent_at(moved_at);
                return Err(Failure::Silence(silence));
            }
            let mut next_check = limit.min(WARN_AFTER);
            if silence >= WARN_AFTER {
                let server = Server(self.role, &uri);
                let seconds = patience.left().max(limit).saturating_sub(silence).as_secs_f32();
                self.warn(format_args!(
                    "{server} does not answer; waiting for up to {seconds:.0} s more"
                ));
                next_check = limit.min(silence + WARN_AFTER);
            }
            if let Ok(outcome) = timeout_at(moved_at + next_check, &mut exchange).await {
                return outcome;
            }
        }
    }

    /// Repeats a refused HEAD as a one-byte GET to get the error code, since a HEAD response has no
    /// body.
    async fn explain_refused_head(
        &self,
        request: &Request<Buffer>,
        response: &mut Response<Body>,
        patience: &mut Patience,
    ) -> opendal::Result<()> {
        let is_refused = matches!(response.status().as_u16(), 301 | 400 | 403);
        if !is_refused || request.method() != Method::HEAD || self.signer.is_none() {
            return Ok(());
        }
        let mut get = request.clone();
        *get.method_mut() = Method::GET;
        get.headers_mut().insert(RANGE, HeaderValue::from_static("bytes=0-0"));
        if let Ok(explained) = self.send(self.sign(get).await?.request, true, patience).await
            && explained.status() == response.status()
        {
            *response.body_mut() = explained.into_body();
        }
        Ok(())
    }

    /// Logs at most one warning per `WARN_EVERY`, because many requests hit the same problem at
    /// once.
    fn warn(&self, message: fmt::Arguments<'_>) {
        let mut warned_at = lock(&self.shared.warned_at);
        if warned_at.is_none_or(|then| then.elapsed() >= WARN_EVERY) {
            *warned_at = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

impl HttpTransport for Transport {
    async fn fetch(&self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        if !self.instance_metadata && is_instance_metadata(request.uri()) {
            return Err(Error::new(ErrorKind::PermissionDenied, "instance metadata is off"));
        }
        let work = self.runtime.spawn(self.clone().persist(request));
        AbortOnDropHandle::new(work).await.map_err(new_task_join_error)?
    }
}

/// Shows as "the store at HOST".
struct Server<'a>(&'static str, &'a Uri);

impl fmt::Display for Server<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} at {}", self.0, self.1.host().unwrap_or_default())
    }
}

fn finish(
    outcome: Result<Response<Body>, Failure>,
    server: &Server<'_>,
) -> opendal::Result<Response<HttpBody>> {
    outcome.map(|response| response.map(HttpBody::from)).map_err(|failure| {
        Error::new(ErrorKind::Unexpected, format!("cannot reach {server}")).set_source(failure)
    })
}

/// Whether `uri` is a cloud's instance metadata service. We block these here because not every
/// service's credential chain can turn them off. A container's credential endpoint is allowed,
/// since it is only used when an environment variable names it.
fn is_instance_metadata(uri: &Uri) -> bool {
    const AWS_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']', '.']);
    let v4 = host.parse::<Ipv4Addr>().map(|address| address.octets());
    matches!(v4, Ok([169, 254, 169, 254] | [100, 100, 100, 200]))
        || host.parse() == Ok(AWS_V6)
        || host.eq_ignore_ascii_case("metadata.google.internal")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_addresses_are_told_from_stores() {
        let is_metadata = |host| is_instance_metadata(&format!("http://{host}/x").parse().unwrap());
        let metadata = [
            "169.254.169.254:80",
            "[fd00:ec2::254]",
            "metadata.google.internal",
            "100.100.100.200",
        ];
        assert!(metadata.into_iter().all(is_metadata));
        assert!(!["127.0.0.1:9000", "169.254.170.2", "s3.example"].into_iter().any(is_metadata));
    }
}
