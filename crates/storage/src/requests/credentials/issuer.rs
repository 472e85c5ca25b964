//! Credentials that another service hands out, as a table catalog does.

use blobflow_runtime::async_trait;
use reqsign_aws_v4::Credential;
use reqsign_core::time::Timestamp;

/// Hands out S3 keys. It is asked again shortly before they expire, and if the store rejects them.
#[async_trait]
pub trait KeyIssuer: Send + Sync {
    /// The error is a sentence for the user.
    async fn issue(&self) -> Result<Keys, String>;
}

/// S3 credentials.
pub struct Keys {
    /// The access key's ID.
    pub id: String,
    /// The secret key.
    pub secret: String,
    /// The session token of temporary keys.
    pub session_token: Option<String>,
    /// When they expire, in milliseconds since 1970.
    pub expires_at: Option<i64>,
}

impl From<Keys> for Credential {
    fn from(keys: Keys) -> Self {
        Self {
            access_key_id: keys.id,
            secret_access_key: keys.secret,
            session_token: keys.session_token,
            expires_in: keys.expires_at.and_then(|at| Timestamp::from_millisecond(at).ok()),
        }
    }
}
