//! Where a schema registry is, and how to log in.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};

/// A registry with Confluent's REST API, for [`KafkaRows::registry`](crate::KafkaRows::registry) and
/// [`Kafka::avro`](crate::Kafka::avro).
///
/// ```
/// use blobflow_kafka::SchemaRegistry;
///
/// let registry = SchemaRegistry::new("https://registry.example.com").basic_auth("me", "hunter2");
/// assert!(!format!("{registry:?}").contains("hunter2"));
/// ```
///
/// It is reached directly, as the brokers are, and its redirects are not followed.
#[derive(Clone)]
#[must_use]
pub struct SchemaRegistry {
    pub(super) url: String,
    pub(super) authorization: Option<String>,
}

impl SchemaRegistry {
    /// The registry at an `http://` or `https://` URL, which must hold no credentials.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), authorization: None }
    }

    /// Logs in with a user and a password, or with an API key and its secret.
    pub fn basic_auth(mut self, user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        let login = format!("{}:{}", user.as_ref(), password.as_ref());
        self.authorization = Some(format!("Basic {}", BASE64_STANDARD.encode(login)));
        self
    }

    /// Logs in with a bearer token.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.authorization = Some(format!("Bearer {}", token.as_ref()));
        self
    }
}

/// It leaves out the URL too, in which a user may have put a password.
impl fmt::Debug for SchemaRegistry {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("SchemaRegistry").finish_non_exhaustive()
    }
}
