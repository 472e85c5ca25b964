//! Fetches the intermediate certificates that a server leaves out, as browsers do.
//!
//! The handshake fails with the issuer's URL. Anyone can have written it, so it is requested under
//! every guard and with no secret. The next handshake finds the certificate in the cache.

use std::time::Duration;

use http::HeaderMap;
use rustls::pki_types::CertificateDer;
use tokio::time::Instant;
use url::Url;

use super::requester::{Answer, Requester, Trail, status_error};
use super::robots;
use crate::base::{Fault, LinkError, Reason};
use crate::http::route::Trust;
use crate::http::tls::{Fetched, MOST_MISSING, certificates_in};

const MAX_FILE: usize = 32 << 10;
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// How long a failure is remembered. A multiple of the first backoff: 30 s by default.
const FAILURE_LIFETIME: u32 = 120;

/// Requests an object, and completes the certificate chain of any host on the way.
pub(crate) async fn get_with_issuers(
    requester: &mut Requester<'_>,
    url: &Url,
    headers: &HeaderMap,
) -> Result<Answer, Fault> {
    let (mut trail, mut fetched) = (Trail::new(url, Trust::of_list(requester.reach())), 0);
    loop {
        let allowed = match requester.web.settings.robots_txt {
            true => Box::pin(robots::check_file(requester, &trail)).await,
            false => Ok(()),
        };
        let step = match allowed {
            Ok(()) => requester.follow(&mut trail, headers).await,
            Err(fault) => Err(fault),
        };
        let issuer = match step {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => continue,
            // Redirects can lead through several such hosts.
            Err(Fault::Link(LinkError { missing_issuer: Some(issuer), .. }))
                if fetched < 2 * MOST_MISSING =>
            {
                issuer
            }
            Err(fault) => return Err(fault),
        };
        Box::pin(fill_cache(requester, &issuer)).await?;
        fetched += 1;
    }
}

/// One fetch reads the certificate while all others that need it wait.
async fn fill_cache(requester: &mut Requester<'_>, url: &Url) -> Result<(), Fault> {
    let web = requester.web;
    let (entry, retry_after) =
        (web.tls.issuers.entry(url), web.settings.backoff * FAILURE_LIFETIME);
    // Give up the concurrency slot while waiting, because the fetch that reads may need it.
    requester.step_aside();
    let fetch = || async move {
        let (certificates, lifetime) = match read(requester, url).await {
            Ok(certificates) => (Ok(certificates), LIFETIME),
            // A refusal depends on who names the URL, so it is not kept.
            Err(Fault::Link(error)) if !error.is_denied => (Err(error), retry_after),
            Err(fault) => return Err(fault),
        };
        requester.forget_tries();
        Ok(Fetched { certificates, expires: Instant::now() + lifetime })
    };
    let error = match entry.get_or_try_init(fetch).await.map(|it| it.certificates.as_ref()) {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(error)) => error.clone(),
        Err(Fault::Link(error)) => error,
        Err(fault) => return Err(fault),
    };
    let detail = format!("the certificate's issuer is unknown, and could not be fetched ({error})");
    Err(Fault::link(Reason::Tls, detail))
}

async fn read(
    requester: &mut Requester<'_>,
    url: &Url,
) -> Result<Vec<CertificateDer<'static>>, Fault> {
    let trust = Trust::without_secrets(requester.onward);
    let Answer { response, lease: _lease } = requester.get(url, trust).await?;
    if response.status() != 200 {
        return Err(status_error(response.status()).into());
    }
    let file = requester.read_small(response, MAX_FILE).await??;
    let certificates = certificates_in(&file);
    if file.len() > MAX_FILE || certificates.is_empty() {
        return Err(LinkError::new(Reason::Body, "it is not a certificate").into());
    }
    Ok(certificates)
}
