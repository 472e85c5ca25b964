//! The TLS configuration. The system's roots are loaded once, at the first HTTPS request.

use std::sync::{Arc, OnceLock};

use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, Error, PeerIncompatible, PeerMisbehaved,
    RootCertStore,
};
use rustls_platform_verifier::Verifier as SystemVerifier;

use super::issuer_cache::IssuerCache;
use super::verifier::{AnyCertificate, MissingIssuer, Verifier};
use crate::base::{FetcherConfig, LinkError, LocalFault, Reason, SettingError};
use crate::setting::CA_CERT;

pub(crate) struct Tls {
    extra_roots: Vec<CertificateDer<'static>>,
    insecure: bool,
    pub issuers: Arc<IssuerCache>,
    config: OnceLock<Arc<ClientConfig>>,
}

impl Tls {
    pub fn new(settings: &FetcherConfig) -> Result<Self, SettingError> {
        let mut extra_roots = Vec::new();
        for path in &settings.ca_certs {
            let invalid = |problem: &dyn std::fmt::Display| {
                SettingError::new(CA_CERT, format!("{}: {problem}", path.display()))
            };
            let roots = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            let roots: Vec<CertificateDer> = roots.map_err(|error| invalid(&error))?;
            if roots.is_empty() {
                return Err(invalid(&"it holds no PEM certificate"));
            }
            for root in &roots {
                RootCertStore::empty().add(root.clone()).map_err(|error| invalid(&error))?;
            }
            extra_roots.extend(roots);
        }
        let issuers = IssuerCache::new().into();
        Ok(Self { extra_roots, insecure: settings.insecure, issuers, config: OnceLock::new() })
    }

    pub fn config(&self) -> Result<Arc<ClientConfig>, LocalFault> {
        if let Some(config) = self.config.get() {
            return Ok(config.clone());
        }
        let remedy = format!("Install the system's CA certificates, or set {CA_CERT}");
        let config = self.build().map_err(|e| LocalFault::new("set up TLS", e, remedy))?;
        Ok(self.config.get_or_init(|| config.into()).clone())
    }

    fn build(&self) -> Result<ClientConfig, Error> {
        let provider = Arc::new(provider());
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let verifier: Arc<dyn ServerCertVerifier> = match self.insecure {
            true => Arc::new(AnyCertificate(
                provider.signature_verification_algorithms.supported_schemes(),
            )),
            false => Arc::new(Verifier {
                system: SystemVerifier::new_with_extra_roots(self.extra_roots.clone(), provider)?,
                pinned: self.extra_roots.clone(),
                issuers: self.issuers.clone(),
            }),
        };
        Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
    }
}

/// Offers key exchanges in a browser's order. P-384 costs both sides many times what X25519 does.
fn provider() -> CryptoProvider {
    use aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
    let kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() }
}

/// Words a TLS failure for the error column.
pub(crate) fn tls_error(error: &Error) -> LinkError {
    use AlertDescription::{HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    let hint = match error {
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            if let Some(missing) = other.0.downcast_ref::<MissingIssuer>() {
                let mut error = LinkError::new(Reason::Tls, missing.to_string());
                error.missing_issuer = Some(missing.0.clone());
                return error;
            }
            // The cause's type belongs to a crate that rustls does not re-export.
            let is_own_authority = other.0.to_string().contains("CaUsedAsEndEntity");
            if is_own_authority { "; the certificate is probably self-signed" } else { "" }
        }
        Error::AlertReceived(HandshakeFailure | InsufficientSecurity)
        | Error::PeerMisbehaved(PeerMisbehaved::SelectedUnofferedCipherSuite) => {
            "; the server probably offers only ciphers that blobflow lacks, such as CBC, DHE or RSA \
             key exchange"
        }
        Error::AlertReceived(ProtocolVersion)
        | Error::PeerIncompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13) => {
            "; the server offers only TLS versions older than 1.2"
        }
        _ => "",
    };
    LinkError::new(Reason::Tls, format!("{error}{hint}"))
}
