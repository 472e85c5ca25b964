//! Signs each attempt separately, with the current time, credentials and region.

use std::sync::Mutex;

use blobflow_runtime::lock;
use http::Request;
use opendal::Buffer;
use reqsign_aws_v4::{Credential, RequestSigner};
use reqsign_core::{Context, SignRequest};

use super::credentials::Credentials;
use super::error::local_fault;
use super::region;

pub(crate) struct Signer {
    service: &'static str,
    region: String,
    /// The region that a redirect named.
    moved_to: Mutex<Option<String>>,
    /// `None` for a public bucket.
    credentials: Option<Credentials>,
}

pub(crate) struct Signed {
    pub request: Request<Buffer>,
    pub credential: Option<Credential>,
}

impl Signer {
    pub(crate) fn new(
        service: &'static str,
        region: String,
        credentials: Option<Credentials>,
    ) -> Self {
        Self { service, region, moved_to: Mutex::default(), credentials }
    }

    /// Signs a request. If a redirect has named the bucket's region, the URL is changed to match.
    pub(crate) async fn sign(&self, request: Request<Buffer>) -> opendal::Result<Signed> {
        let credential = match &self.credentials {
            // Hide the expiry time and let the store decide. reqsign would reject credentials
            // shortly before they expire, and our clock may be wrong.
            Some(credentials) => {
                let current = credentials.current().await.map_err(local_fault)?;
                Some(Credential { expires_in: None, ..current })
            }
            None => None,
        };
        let (mut head, body) = request.into_parts();
        let moved_to = lock(&self.moved_to).clone();
        if let Some(uri) = moved_to.as_ref().and_then(|it| region::relocate(&head.uri, it)) {
            head.uri = uri;
        }
        RequestSigner::new(self.service, moved_to.as_ref().unwrap_or(&self.region))
            .sign_request(&Context::new(), &mut head, credential.as_ref(), None)
            .await
            .map_err(|error| local_fault(format!("cannot sign with these credentials: {error}")))?;
        Ok(Signed { request: Request::from_parts(head, body), credential })
    }

    pub(crate) fn move_to(&self, region: String) {
        *lock(&self.moved_to) = Some(region);
    }

    /// Reloads the credentials, and returns whether they now differ from the `rejected` ones.
    pub(crate) async fn renew(&self, rejected: Option<Credential>) -> opendal::Result<bool> {
        let Some((credentials, rejected)) = self.credentials.as_ref().zip(rejected) else {
            return Ok(false);
        };
        credentials.replace(&rejected).await.map_err(local_fault)
    }
}
