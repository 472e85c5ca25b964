//! Asks a schema registry, and waits out its outages. No error repeats what it answered, since that
//! may hold the credentials.

use std::sync::Arc;
use std::time::Duration;

use blobflow_runtime::{BoxError, CancellationToken, Counter};
use http::header::{ACCEPT, AUTHORIZATION};
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls_platform_verifier::BuilderVerifierExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::SchemaRegistry;
use crate::KafkaError;
use crate::outage::Outage;
use crate::setting::{REGISTRY, REGISTRY_AUTH};

const TIMEOUT: Duration = Duration::from_secs(20);
const LARGEST_ANSWER: usize = 16 << 20;
/// The registry's codes for a subject, a version and a schema that it lacks.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

#[derive(Deserialize)]
struct Failure {
    error_code: u32,
}

pub(super) struct Session {
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    url: String,
    authorization: Option<HeaderValue>,
    token: CancellationToken,
    /// How long an outage may last.
    patience: Duration,
    pub errors: Counter,
}

impl Session {
    pub fn new(
        registry: &SchemaRegistry,
        token: CancellationToken,
        patience: Duration,
    ) -> Result<Self, KafkaError> {
        let url = registry.url.trim_end_matches('/').to_owned();
        let uri = url.parse::<Uri>().ok().filter(|_| !url.contains(['@', '?', '#']));
        let is_tls = match uri.as_ref().and_then(Uri::scheme_str) {
            Some("http") => false,
            Some("https") => true,
            _ => {
                return Err(KafkaError::setting(format!(
                    "give {REGISTRY} as http://HOST:PORT or https://HOST:PORT; credentials go in \
                     {REGISTRY_AUTH}"
                )));
            }
        };
        let unfit = |_| KafkaError::setting(format!("{REGISTRY_AUTH} holds a control character"));
        let authorization = registry.authorization.as_deref().map(HeaderValue::from_str);
        let mut authorization = authorization.transpose().map_err(unfit)?;
        authorization.iter_mut().for_each(|it| it.set_sensitive(true));
        let connector = connector(is_tls).map_err(|cause| KafkaError::Registry {
            url: url.clone(),
            cause: format!("TLS cannot be set up: {cause}"),
        })?;
        // Schemas are asked for too rarely to keep a connection.
        let client =
            Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        Ok(Self { client, url, authorization, token, patience, errors: Counter::default() })
    }

    /// Gives `None` only if the registry itself says that it has no such thing.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, KafkaError> {
        let mut outage = Outage::default();
        loop {
            let request = async { tokio::time::timeout(TIMEOUT, self.request(path)).await? };
            let cause = match blobflow_storage::wait(&self.token, request)? {
                Ok((status, body)) if !is_transient(status) => return self.read(status, &body),
                Ok((status, _)) => format!("it answers {status}"),
                Err(error) => {
                    let causes = std::iter::successors(Some(&*error as _), source);
                    causes.last().map(ToString::to_string).unwrap_or_default()
                }
            };
            self.errors.add(1);
            if outage.age() >= self.patience {
                return Err(self.fault(cause));
            }
            let awaited = format!("the schema registry at {}: {cause}", self.url);
            outage.pause(&awaited, &self.token).map_err(std::io::Error::other)?;
        }
    }

    pub fn fault(&self, cause: String) -> KafkaError {
        KafkaError::Registry { url: self.url.clone(), cause }
    }

    async fn request(&self, path: &str) -> Result<(StatusCode, Bytes), BoxError> {
        let mut request = Request::get(format!("{}/{path}", self.url))
            .header(ACCEPT, "application/vnd.schemaregistry.v1+json, application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let (head, body) = self.client.request(request.body(Empty::new())?).await?.into_parts();
        Ok((head.status, Limited::new(body, LARGEST_ANSWER).collect().await?.to_bytes()))
    }

    fn read<T: DeserializeOwned>(
        &self,
        status: StatusCode,
        body: &[u8],
    ) -> Result<Option<T>, KafkaError> {
        let code = serde_json::from_slice(body).ok().map(|it: Failure| it.error_code);
        match status {
            StatusCode::OK => serde_json::from_slice(body)
                .map(Some)
                .map_err(|_| self.fault("its answer holds no schema".to_owned())),
            StatusCode::NOT_FOUND if code.is_some_and(|it| NOT_FOUND.contains(&it)) => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(KafkaError::RegistryDenied { url: self.url.clone(), status: status.as_u16() })
            }
            _ => Err(self.fault(format!("it answers {status}"))),
        }
    }
}

fn source<'a>(
    error: &&'a (dyn std::error::Error + 'static),
) -> Option<&'a (dyn std::error::Error + 'static)> {
    (*error).source()
}

fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status.as_u16(), 408 | 429)
}

fn connector(is_tls: bool) -> Result<HttpsConnector<HttpConnector>, rustls::Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    // A machine without certificates can still use plain HTTP.
    let tls = match is_tls {
        true => tls.with_platform_verifier()?,
        false => tls.with_root_certificates(rustls::RootCertStore::empty()),
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    Ok(HttpsConnector::from((tcp, tls.with_no_client_auth())))
}
