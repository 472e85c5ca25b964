//! S3 credentials, kept until they are about to expire or the store rejects them.

mod issuer;
mod process;
mod sources;
mod sts;

use std::time::{Duration, Instant, SystemTime};

use reqsign_aws_v4::Credential;
use tokio::sync::Mutex;

use super::patience::AFTERMATH;

pub use issuer::{KeyIssuer, Keys};
pub(crate) use sources::Sources;
pub(crate) use sts::{Role, Sts};

const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);

/// The error is a sentence for the user.
type Loaded<T = Credential> = Result<T, String>;

pub(crate) struct Credentials {
    /// `None` if the credential is fixed.
    sources: Option<Sources>,
    /// Locked during a load, so that concurrent requests share one.
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    credential: Option<Credential>,
    renew_at: Option<SystemTime>,
    last_failure: Option<(Instant, String)>,
}

impl From<Sources> for Credentials {
    fn from(sources: Sources) -> Self {
        Self { sources: Some(sources), cache: Mutex::default() }
    }
}

impl Credentials {
    fn fixed(credential: Credential) -> Self {
        let cache = Cache { credential: Some(credential), ..Cache::default() };
        Self { sources: None, cache: Mutex::new(cache) }
    }

    pub(crate) async fn current(&self) -> Loaded {
        let (asked, mut cache) = (Instant::now(), self.cache.lock().await);
        let Some(held) = cache.credential.clone() else {
            return self.load(&mut cache, asked).await;
        };
        if cache.renew_at.is_none_or(|due| due > SystemTime::now()) {
            return Ok(held);
        }
        match self.load(&mut cache, asked).await {
            Err(problem) if time_left(&held).is_some_and(|left| !left.is_zero()) => {
                tracing::warn!("cannot renew the credentials yet: {problem}");
                cache.renew_at = renewal_time(&held);
                Ok(held)
            }
            loaded => loaded,
        }
    }

    /// Looks for credentials other than `rejected`, as in a file that was rewritten since.
    pub(crate) async fn replace(&self, rejected: &Credential) -> Loaded<bool> {
        let differs = |it: &Credential| {
            (&it.access_key_id, &it.secret_access_key, &it.session_token)
                != (&rejected.access_key_id, &rejected.secret_access_key, &rejected.session_token)
        };
        let (asked, mut cache) = (Instant::now(), self.cache.lock().await);
        Ok(cache.credential.as_ref().is_some_and(differs)
            || differs(&self.load(&mut cache, asked).await?))
    }

    async fn load(&self, cache: &mut Cache, asked: Instant) -> Loaded {
        let Some(sources) = &self.sources else {
            return Ok(cache.credential.clone().unwrap_or_default());
        };
        // If a load has just failed, return its error, so that queued requests do not each repeat
        // it.
        if let Some((failed, problem)) = &cache.last_failure
            && asked < *failed + AFTERMATH
        {
            return Err(problem.clone());
        }
        let loaded = sources.load().await;
        match &loaded {
            Ok(credential) => {
                cache.renew_at = renewal_time(credential);
                cache.credential = Some(credential.clone());
            }
            Err(problem) => cache.last_failure = Some((Instant::now(), problem.clone())),
        }
        loaded
    }
}

fn time_left(credential: &Credential) -> Option<Duration> {
    let expiry = credential.expires_in?.as_system_time();
    Some(expiry.duration_since(SystemTime::now()).unwrap_or_default())
}

/// When to renew a credential. A short-lived one is kept for half its life, because the usual
/// margin would make every request load a new one.
fn renewal_time(credential: &Credential) -> Option<SystemTime> {
    let left = time_left(credential)?;
    SystemTime::now().checked_add(left - RENEW_BEFORE_EXPIRY.min(left / 2))
}
