//! The HTTP client under every bucket, which retries each request by itself.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use blobflow_runtime::{CancellationToken, Cancelled};
use http::{Request, Response, Uri};
use opendal::raw::new_task_join_error;
use opendal::{Buffer, Error, ErrorKind, HttpBody, HttpTransport};
use opendal_http_transport_reqwest::ReqwestTransport;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// It also covers sending one part of an upload.
const READ_TIMEOUT: Duration = Duration::from_secs(90);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Connections live here, so that plain threads can use a bucket, and so can one runtime after
/// another.
pub(crate) fn runtime() -> io::Result<&'static Handle> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&STARTING);
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime.handle());
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let mut builder = Builder::new_multi_thread();
    let started = builder.worker_threads(threads).thread_name("storage").enable_all().build()?;
    Ok(RUNTIME.get_or_init(|| started).handle())
}

/// Blocks this thread until `work` ends or `stop` fires.
pub(crate) fn wait<F: Future>(stop: &CancellationToken, work: F) -> io::Result<F::Output> {
    let _entered = runtime()?.enter();
    let work = tokio::task::unconstrained(stop.run_until_cancelled(work));
    futures::executor::block_on(work).ok_or_else(|| io::Error::other(Cancelled))
}

#[derive(Clone)]
pub(super) struct Transport {
    client: ReqwestTransport,
    runtime: &'static Handle,
    retry_for: Duration,
    /// Otherwise a response is read whole, so that a cut body is retried too.
    streaming: bool,
    instance_metadata: bool,
}

impl Transport {
    pub(super) fn new(
        retry_for: Duration,
        streaming: bool,
        instance_metadata: bool,
    ) -> io::Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(BuilderVerifierExt::with_platform_verifier)
            .map_err(io::Error::other)?;
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.with_no_client_auth())
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate();
        let client = client.build().map_err(io::Error::other)?.into();
        Ok(Self { client, runtime: runtime()?, retry_for, streaming, instance_metadata })
    }

    async fn persist(self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        let (mut first_failure, mut pause, mut warned) = (None, FIRST_PAUSE, false);
        loop {
            let reply = self.send(request.clone()).await;
            let problem = match &reply {
                // 409 is two conditional writes that met.
                Ok(reply)
                    if matches!(reply.status().as_u16(), 408 | 409 | 429 | 500 | 502..=504) =>
                {
                    reply.status().to_string()
                }
                Err(error) if error.is_temporary() => super::describe(error),
                _ => return reply,
            };
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = self.retry_for.checked_sub(failing_for) else { return reply };
            if !self.streaming
                && pause >= Duration::from_secs(1)
                && !std::mem::replace(&mut warned, true)
            {
                let (host, seconds) = (request.uri().host().unwrap_or_default(), left.as_secs());
                tracing::warn!("the store at {host} fails ({problem}); retrying for {seconds} s");
            }
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64()).min(left)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn send(&self, request: Request<Buffer>) -> opendal::Result<Response<HttpBody>> {
        let response = self.client.fetch(request).await?;
        if self.streaming {
            return Ok(response);
        }
        let (head, mut body) = response.into_parts();
        let whole = body.to_buffer().await.map_err(Error::set_temporary)?;
        Ok(Response::from_parts(head, HttpBody::new(futures::stream::iter([Ok(whole)]), None)))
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

/// Not every service's credential chain has a switch for these. A container's credential endpoint
/// is not among them, since only a variable leads there.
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
