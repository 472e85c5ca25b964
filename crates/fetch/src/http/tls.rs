//! The TLS configuration. The system's roots are loaded once, at the first HTTPS request.

use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use rustls_platform_verifier::Verifier;

use crate::error::LocalFault;
use crate::settings::{SettingError, Settings};

pub(super) struct Tls {
    extra_roots: Vec<CertificateDer<'static>>,
    insecure: bool,
    /// Index 0 is for plain HTTP, which needs no root certificates. Index 1 is for HTTPS.
    configs: [OnceLock<Arc<ClientConfig>>; 2],
}

impl Tls {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let mut extra_roots = Vec::new();
        for path in &settings.ca_certs {
            let invalid = |problem: &dyn std::fmt::Display| {
                SettingError::new(
                    "`FetcherBuilder::ca_cert`",
                    format!("{}: {problem}", path.display()),
                )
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
        Ok(Self { extra_roots, insecure: settings.insecure, configs: Default::default() })
    }

    pub fn config(&self, speaks_tls: bool) -> Result<Arc<ClientConfig>, LocalFault> {
        let cell = &self.configs[usize::from(speaks_tls)];
        if let Some(config) = cell.get() {
            return Ok(config.clone());
        }
        let remedy = "Install the system's CA certificates, or set `FetcherBuilder::ca_cert`";
        let config =
            self.build(speaks_tls).map_err(|e| LocalFault::new("set up TLS", e, remedy))?;
        Ok(cell.get_or_init(|| config.into()).clone())
    }

    fn build(&self, speaks_tls: bool) -> Result<ClientConfig, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        if !speaks_tls {
            return Ok(builder
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth());
        }
        let verifier: Arc<dyn ServerCertVerifier> = match self.insecure {
            true => Arc::new(AnyCertificate(provider.signature_verification_algorithms)),
            false => Arc::new(Verifier::new_with_extra_roots(self.extra_roots.clone(), provider)?),
        };
        let mut config =
            builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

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
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
