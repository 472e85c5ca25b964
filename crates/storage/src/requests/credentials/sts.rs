//! Assumes roles. reqsign's own client can reach only AWS, and takes only AWS's form of ARN.

use http::Request;
use http::header::CONTENT_TYPE;
use opendal::{Buffer, HttpTransporter};
use reqsign_aws_v4::Credential;
use reqsign_aws_v4::constants::X_AMZ_CONTENT_SHA_256;
use reqsign_core::hash::hex_sha256;
use serde::Deserialize;
use url::{Url, form_urlencoded};

use super::{Credentials, Loaded};
use crate::describe;
use crate::requests::region::{DEFAULT_REGION, aws_sts_endpoint, is_aws_host, is_aws_region};
use crate::requests::signer::Signer;
use crate::requests::transport::Transport;
use crate::requests::verdict::ErrorDocument;

pub struct Role {
    pub arn: String,
    pub session_name: Option<String>,
    pub external_id: Option<String>,
    pub seconds: Option<String>,
}

/// The Security Token Service to ask. An endpoint of `None` is AWS's.
#[derive(Clone)]
pub struct Sts {
    for_keys: Option<Url>,
    for_web_identity: Option<Url>,
    region: String,
}

impl Sts {
    /// `named` is the endpoint set for STS, and `general` the one set for all services.
    ///
    /// Stores such as MinIO and Ceph serve STS themselves, so a signed request goes there and not
    /// to AWS. A web identity token is a secret, so it is never sent to an endpoint that was set
    /// only for the store.
    pub fn new(named: Option<Url>, general: Option<Url>, store: &Url, region: &str) -> Self {
        let is_elsewhere = |url: &Url| !url.host_str().is_some_and(is_aws_host);
        Self {
            for_keys: named.clone().or(Some(store.clone()).filter(is_elsewhere)),
            for_web_identity: named.or(general.filter(is_elsewhere)),
            region: region.to_owned(),
        }
    }

    /// A profile's role is assumed in the profile's region, if it has one.
    pub(super) fn in_region(&self, region: Option<&str>) -> Self {
        Self { region: region.unwrap_or(&self.region).to_owned(), ..self.clone() }
    }

    pub(super) async fn assume(&self, role: &Role, source: Credential, via: &Transport) -> Loaded {
        let (endpoint, region) = self.locate(self.for_keys.as_ref());
        let signer = Signer::new("sts", region.to_owned(), Some(Credentials::fixed(source)));
        let form = [("Action", Some("AssumeRole")), ("ExternalId", role.external_id.as_deref())];
        let assumed = call(&endpoint, role, form, via.clone().signed_by(signer)).await;
        assumed.map_err(|problem| format!("cannot assume the role {}: {problem}", role.arn))
    }

    /// Assumes the role as the web identity whose token is in `token_file`.
    pub(super) async fn assume_as(&self, role: &Role, token_file: &str, via: &Transport) -> Loaded {
        let token = tokio::fs::read_to_string(token_file).await;
        let token = token.map_err(|error| format!("cannot read {token_file}: {error}"))?;
        let (endpoint, _) = self.locate(self.for_web_identity.as_ref());
        let token = token.trim();
        let form =
            [("Action", Some("AssumeRoleWithWebIdentity")), ("WebIdentityToken", Some(token))];
        call(&endpoint, role, form, via.clone()).await.map_err(|problem| {
            // Hide the token, in case the server's message repeats it.
            let problem = if token.is_empty() { problem } else { problem.replace(token, "***") };
            format!("cannot assume the role {}: {problem}", role.arn)
        })
    }

    /// The URL, and the region to sign for.
    fn locate(&self, endpoint: Option<&Url>) -> (String, &str) {
        match endpoint {
            Some(endpoint) => (endpoint.to_string(), &self.region),
            None if is_aws_region(&self.region) => (aws_sts_endpoint(&self.region), &self.region),
            None => (aws_sts_endpoint(DEFAULT_REGION), DEFAULT_REGION),
        }
    }
}

async fn call(
    endpoint: &str,
    role: &Role,
    particular: [(&str, Option<&str>); 2],
    transport: Transport,
) -> Loaded {
    let common = [
        ("Version", Some("2011-06-15")),
        ("RoleArn", Some(role.arn.as_str())),
        ("RoleSessionName", role.session_name.as_deref().or(Some("blobflow"))),
        ("DurationSeconds", role.seconds.as_deref()),
    ];
    let given = particular.into_iter().chain(common).filter_map(|(key, it)| Some((key, it?)));
    let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    let request = Request::post(endpoint)
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        // Unlike S3, STS takes no unsigned body.
        .header(X_AMZ_CONTENT_SHA_256, hex_sha256(form.as_bytes()))
        .body(Buffer::from(form))
        .map_err(|error| error.to_string())?;
    let response = HttpTransporter::new(transport).send(request).await;
    let (head, body) = response.map_err(|error| describe(&error))?.into_parts();
    let body = body.to_bytes();
    if let Ok(Reply { result: Outcome { credentials } }) = quick_xml::de::from_reader(&*body) {
        return Ok(Credential {
            access_key_id: credentials.access_key_id,
            secret_access_key: credentials.secret_access_key,
            session_token: Some(credentials.session_token),
            expires_in: credentials.expiration.parse().ok(),
        });
    }
    Err(match ErrorDocument::parse(&body).filter(|error| !error.code.is_empty()) {
        Some(error) => format!("{}: {}", error.code, error.message),
        None => format!("got {} and no credentials (check the option sts_endpoint)", head.status),
    })
}

#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "AssumeRoleResult", alias = "AssumeRoleWithWebIdentityResult")]
    result: Outcome,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outcome {
    credentials: Session,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Session {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_is_asked_for_roles_but_never_shown_a_web_identity() {
        let endpoints = |store: &str, region| {
            let sts = Sts::new(None, None, &store.parse().unwrap(), region);
            [&sts.for_keys, &sts.for_web_identity].map(|it| sts.locate(it.as_ref()).0)
        };
        assert_eq!(
            endpoints("https://store.example", "auto"),
            ["https://store.example/", "https://sts.us-east-1.amazonaws.com/"]
        );
        assert_eq!(
            endpoints("https://s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
            ["https://sts.cn-north-1.amazonaws.com.cn/"; 2]
        );
    }
}
