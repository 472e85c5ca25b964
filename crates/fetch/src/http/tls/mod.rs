//! Configures TLS, and decides which certificates to trust.

mod config;
mod issuer_cache;
mod verifier;
mod x509;

pub(crate) use config::{Tls, tls_error};
pub(crate) use issuer_cache::{Fetched, MOST_MISSING};
pub(crate) use x509::certificates_in;
