//! The S3 settings and the temporary keys that a catalog hands out for a table.

use std::sync::Arc;

use blobflow_storage::{KeyIssuer, Keys, Storage};
use serde::Deserialize;

use super::CatalogEntry;
use super::api::Options;
use crate::TableError;

#[derive(Default, Deserialize)]
struct Token {
    token: Options,
    /// The OpenAPI file has the second name, and Paimon's servers send the first.
    #[serde(rename = "expiresAtMillis", alias = "expiresAt")]
    expires_at: Option<i64>,
}

struct Issuer {
    entry: Arc<CatalogEntry>,
    /// If not, only the catalog's own options count.
    has_tokens: bool,
}

/// Completes the user's `storage` with what the catalog says about the table at `url`.
pub(super) async fn storage(
    entry: &Arc<CatalogEntry>,
    url: &str,
    mut storage: Storage,
    is_external: bool,
) -> Result<Storage, TableError> {
    if blobflow_storage::split(url)?.0 != "s3" {
        return Ok(storage);
    }
    let enabled = entry.api.options.get("data-token.enabled");
    let has_tokens = !is_external && enabled.is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let issuer = Issuer { entry: entry.clone(), has_tokens };
    let settings = issuer.settings().await?;
    for key in ["endpoint", "region"] {
        if let Some(value) = settings.get(key) {
            storage = storage.default_option(key, value);
        }
    }
    if let Some(path_style) = settings.get("path.style.access") {
        let in_host = path_style.eq_ignore_ascii_case("false");
        storage = storage.default_option("enable_virtual_host_style", in_host.to_string());
    }
    Ok(if settings.keys().is_some() { storage.key_issuer(issuer) } else { storage })
}

impl Issuer {
    async fn settings(&self) -> Result<S3Settings, TableError> {
        let CatalogEntry { api, route, .. } = &*self.entry;
        let Token { token, expires_at } = match self.has_tokens {
            true => {
                let token = api.get(&format!("{route}/token")).await;
                token.map_err(api.fault("get the table's storage token"))?
            }
            false => Token::default(),
        };
        Ok(S3Settings::new(api.options.iter().chain(&token), expires_at))
    }
}

#[async_trait::async_trait]
impl KeyIssuer for Issuer {
    async fn issue(&self) -> Result<Keys, String> {
        let settings = self.settings().await.map_err(|error| error.to_string())?;
        settings.keys().ok_or_else(|| "the catalog's storage token holds no S3 keys".into())
    }
}

/// The S3 options, each under one spelling: `s3.access-key` and `fs.s3a.access.key` are both
/// `access.key`.
struct S3Settings {
    options: Options,
    expires_at: Option<i64>,
}

impl S3Settings {
    /// A later option replaces an earlier one.
    fn new<'a>(
        all: impl Iterator<Item = (&'a String, &'a String)>,
        expires_at: Option<i64>,
    ) -> Self {
        let options = all.filter_map(|(key, value)| {
            let key = ["s3.", "s3a.", "fs.s3a."].iter().find_map(|it| key.strip_prefix(it))?;
            Some((key.replace('-', ".").replace("endpoint.region", "region"), value.clone()))
        });
        Self { options: options.collect(), expires_at }
    }

    fn get(&self, key: &str) -> Option<String> {
        self.options.get(key).filter(|value| !value.is_empty()).cloned()
    }

    fn keys(&self) -> Option<Keys> {
        Some(Keys {
            id: self.get("access.key")?,
            secret: self.get("secret.key")?,
            session_token: self.get("session.token"),
            expires_at: self.expires_at,
        })
    }
}
