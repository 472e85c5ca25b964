//! Decides whether to trust a server's certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme};
use url::Url;

use super::issuer_cache::{IssuerCache, MOST_MISSING};
use super::x509::Certificate;
use crate::base::is_http;

/// A chain leads to no trusted root, but names a URL for the certificate that it lacks.
#[derive(Debug, thiserror::Error)]
#[error("the certificate's issuer is unknown")]
pub(crate) struct MissingIssuer(pub Arc<Url>);

/// The system's verifier, which also takes pinned certificates and cached intermediates.
#[derive(Debug)]
pub(crate) struct Verifier {
    pub system: rustls_platform_verifier::Verifier,
    /// The user's own certificates. A server may present one of them as it is.
    pub pinned: Vec<CertificateDer<'static>>,
    pub issuers: Arc<IssuerCache>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify =
            |chain: &[CertificateDer]| self.system.verify_server_cert(leaf, chain, name, ocsp, now);
        let mut verdict = verify(intermediates);
        if self.pinned.contains(leaf) {
            return verdict.or_else(|error| verify_pinned(leaf, name, error));
        }
        let (mut chain, mut last_url) = (intermediates.to_vec(), None);
        for _ in 0..MOST_MISSING {
            if !matches!(verdict, Err(Error::InvalidCertificate(CertificateError::UnknownIssuer))) {
                break;
            }
            let Some(url) =
                next_issuer_url(leaf, &chain).filter(|url| last_url.as_ref() != Some(url))
            else {
                break;
            };
            let Some(fetched) = self.issuers.certificates(&url) else {
                let missing = OtherError(Arc::new(MissingIssuer(url.into())));
                return Err(CertificateError::Other(missing).into());
            };
            // They are only candidates for the chain, which must still end in a trusted root.
            chain.extend(fetched);
            (verdict, last_url) = (verify(&chain), Some(url));
        }
        verdict
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.system.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.system.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.system.supported_verify_schemes()
    }
}

/// `openssl req -x509` marks a certificate as an authority's, and by default gives the host only as
/// its common name. The system's verifier refuses both, after it has checked the dates.
fn verify_pinned(
    leaf: &CertificateDer,
    name: &ServerName,
    refusal: Error,
) -> Result<ServerCertVerified, Error> {
    use CertificateError::{NotValidForNameContext, Other, UnknownIssuer};
    if !matches!(
        refusal,
        Error::InvalidCertificate(Other(_) | UnknownIssuer | NotValidForNameContext { .. })
    ) {
        return Err(refusal);
    }
    let parsed = ParsedCertificate::try_from(leaf)?;
    let common_name = Certificate::parse(leaf).and_then(|leaf| leaf.only_name());
    if !common_name.is_some_and(|it| it.eq_ignore_ascii_case(name.to_str().as_bytes())) {
        verify_server_name(&parsed, name)?;
    }
    Ok(ServerCertVerified::assertion())
}

/// Follows the chain up from the leaf as far as it goes, and gives the URL of the next certificate.
fn next_issuer_url(leaf: &CertificateDer, others: &[CertificateDer]) -> Option<Url> {
    let mut top = Certificate::parse(leaf)?;
    let mut others: Vec<_> = others.iter().filter_map(|it| Certificate::parse(it)).collect();
    while let Some(at) = others.iter().position(|other| top.names_as_issuer(other)) {
        top = others.remove(at);
    }
    let mut urls = top.issuer_urls().filter_map(|url| Url::parse(url).ok());
    urls.find(is_http).filter(|_| !top.names_as_issuer(&top))
}

/// Accepts every server. It skips the handshake's signature too, which proves nothing when any key
/// is welcome, and which rustls cannot check for a version 1 certificate or a short RSA key.
#[derive(Debug)]
pub(crate) struct AnyCertificate(pub Vec<SignatureScheme>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
