//! Sends one request to a store: connections, credentials, signatures, pacing and retries.

mod client;
mod connect;
pub mod credentials;
pub mod environment;
pub mod error;
mod pace;
mod patience;
pub mod region;
pub mod runtime;
pub mod signer;
pub mod transport;
pub mod verdict;
