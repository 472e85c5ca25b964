//! The settings that reach object stores, and their URLs.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use blobflow_runtime::StateDir;

use super::config;
use crate::setting::SINGLE_WRITER;
use crate::{Bucket, KeyIssuer, Object};

/// How to reach object stores. The default takes everything from the usual `AWS_` variables.
///
/// Clones share their connections.
#[derive(Clone, Default)]
#[must_use]
pub struct Storage {
    pub(super) options: BTreeMap<String, String>,
    pub(super) single_writer: bool,
    /// If set, response bodies are streamed instead of buffered, and this is the default
    /// `retry_for`.
    pub(super) streaming: Option<Duration>,
    pub(super) key_issuer: Option<Arc<dyn KeyIssuer>>,
    buckets: Arc<Mutex<HashMap<String, Bucket>>>,
}

impl Storage {
    /// Sets an option of the store's [OpenDAL service](https://opendal.apache.org/services/), such
    /// as `endpoint`, `region`, `profile`, `access_key_id` or `secret_access_key`, or one of these:
    ///
    /// | Key | Default | Meaning |
    /// |---|---|---|
    /// | `retry_for` | `2m`, and `10s` for fetched objects | How long a request may fail or get no answer |
    /// | `instance_metadata` | `false` | Whether to ask a cloud machine for its credentials |
    /// | `sts_endpoint` | `AWS_ENDPOINT_URL_STS`, else the store's or AWS's | Where a role is assumed |
    /// | `part_size` | 8 MiB, growing after 16 GiB except on R2 | One size for all parts of an upload |
    ///
    /// An unknown key is an error when a bucket is opened.
    pub fn option(mut self, key: impl AsRef<str>, value: impl Into<String>) -> Self {
        self.options.insert(config::canonical(key.as_ref()), value.into());
        Self { buckets: Arc::default(), ..self }
    }

    /// Sets an option unless it is set already.
    #[doc(hidden)]
    pub fn default_option(self, key: &str, value: impl Into<String>) -> Self {
        if self.options.contains_key(key) { self } else { self.option(key, value) }
    }

    /// Takes S3 keys from `issuer`, unless an option names keys or a profile.
    #[doc(hidden)]
    pub fn key_issuer(self, issuer: impl KeyIssuer + 'static) -> Self {
        Self { key_issuer: Some(Arc::new(issuer)), buckets: Arc::default(), ..self }
    }

    /// Promises that only one process at a time writes to a table. Without this promise, a store
    /// that cannot create an object only if it is absent is refused.
    pub fn single_writer(self, single_writer: bool) -> Self {
        Self { single_writer, buckets: Arc::default(), ..self }
    }

    /// Returns the place for a job's checkpoints at `location`, which is a local folder or a URL.
    pub fn state_dir(&self, location: impl AsRef<Path>) -> Result<StateDir, StorageError> {
        Ok(match as_url(location.as_ref()) {
            Some(url) => self.object(url.trim_end_matches('/'))?.into_state_dir(),
            None => location.as_ref().into(),
        })
    }

    /// Returns a copy that streams response bodies, so that it can read objects of any size.
    #[doc(hidden)]
    pub fn streaming(&self, retry_for: Duration) -> Self {
        Self { streaming: Some(retry_for), buckets: Arc::default(), ..self.clone() }
    }

    /// Returns a handle to the object at `url`, without contacting the store.
    #[doc(hidden)]
    pub fn object(&self, url: &str) -> Result<Object, StorageError> {
        let (scheme, name, key) = split(url)?;
        let root = format!("{scheme}://{name}");
        let mut buckets = blobflow_runtime::lock(&self.buckets);
        let bucket = match buckets.get(&root) {
            Some(bucket) => bucket.clone(),
            None => config::open(self, &scheme, name)?,
        };
        buckets.insert(root, bucket.clone());
        Ok(bucket.object(key))
    }
}

impl fmt::Debug for Storage {
    /// Shows only the options' keys, because their values may be secret.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Storage").field("options", &self.options.keys()).finish_non_exhaustive()
    }
}

/// Returns `path` as text if it is an object store's URL, and `None` if it is local.
pub fn as_url(path: &Path) -> Option<&str> {
    let text = path.to_str()?;
    let (scheme, _) = text.split_once("://")?;
    let is_scheme = scheme.chars().all(|letter| letter.is_ascii_alphanumeric());
    (is_scheme && !scheme.is_empty() && !scheme.eq_ignore_ascii_case("file")).then_some(text)
}

/// Splits a URL into its scheme, bucket and key. As with the `aws` command, the key is not
/// percent-decoded.
pub fn split(url: &str) -> Result<(String, &str, &str), StorageError> {
    let (scheme, rest) = url.split_once("://").ok_or(StorageError::Url("it has no scheme"))?;
    let scheme = config::known_scheme(scheme)?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if !bucket.starts_with(|it: char| it.is_ascii_alphanumeric()) || !bucket.chars().all(plain) {
        return Err(StorageError::Url(
            "a bucket's name has only letters, digits, `-`, `_` and `.`",
        ));
    }
    // URL normalization would remove these, and the request would go to another key or bucket.
    let has_dots = key.split('/').any(|part| part == "." || part == "..");
    if has_dots || rest.contains("//") || key.trim() != key {
        return Err(StorageError::Url(
            "a key cannot have `.`, `..`, `//` or a space at either end",
        ));
    }
    Ok((scheme, bucket, key))
}

/// Why an object store cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StorageError {
    /// This build has no such store.
    #[error(
        "`{0}` storage is not supported; use s3://, or build with the cargo feature `oss`, `gcs` \
         or `azure` for oss://, gs:// or azblob://"
    )]
    Scheme(String),
    /// The URL is not `SCHEME://BUCKET/KEY`.
    #[error("{0}; write the URL as s3://BUCKET/KEY")]
    Url(&'static str),
    /// An option is unknown or has a wrong value.
    #[error("invalid storage option: {0}")]
    Option(String),
    /// The store cannot create an object only if it is absent, which concurrent writers rely on.
    #[error(
        "{0} does not honour create-if-absent, so two writers could overwrite each other's \
         commits; if only one process at a time writes to the table, set {SINGLE_WRITER}"
    )]
    NotExclusive(String),
    /// A request failed, or its client cannot be set up.
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_never_leaves_its_bucket_or_carries_a_password() {
        for url in
            ["s3://a/../b/k", "s3://a/x/./k", "s3://../k", "s3:///k", "s3://a//k", "s3://a/k "]
        {
            assert!(matches!(split(url), Err(StorageError::Url(_))), "{url}");
        }
        assert!(!split("s3://me:secret@a/k").unwrap_err().to_string().contains("secret"));
        assert_eq!(split("S3://a/b c%20?#.jpg").unwrap(), ("s3".into(), "a", "b c%20?#.jpg"));
        assert_eq!(split("s3a://a").unwrap(), ("s3".into(), "a", ""));
    }

    #[test]
    fn options_are_checked_and_their_values_never_shown() {
        let open = |key, value| Storage::default().option(key, value).object("s3://a/k").map(drop);
        open("AWS_SECRET_ACCESS_KEY", "x").unwrap();
        open("endpoint-url", "http://127.0.0.1:1").unwrap();
        for key in [
            "secret_key",
            "root",
            "retry_for",
            "instance_metadata",
            "part_size",
            "checksum_algorithm",
            "enable_virtual_host_style",
        ] {
            let message = open(key, "hunter2").unwrap_err().to_string();
            assert!(message.contains(key) && !message.contains("hunter2"), "{message}");
        }
        for (key, value) in [("secret_access_key:hunter2", "x"), ("hunter2", "="), ("hunter2", "")]
        {
            let message = open(key, value).unwrap_err().to_string();
            assert!(message.contains("usual keys") && !message.contains("hunter2"), "{message}");
        }
        assert!(!format!("{:?}", Storage::default().option("a", "hunter2")).contains("hunter2"));
    }
}
