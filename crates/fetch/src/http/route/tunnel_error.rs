//! Why a proxy gave no tunnel.

pub(crate) enum TunnelError {
    /// The proxy answered that it would not or could not connect to the host.
    Declined(String),
    /// The proxy will serve no request, for example because our credentials are wrong.
    Unusable(&'static str),
    /// The connection closed or broke without an answer.
    HungUp,
}

impl From<std::io::Error> for TunnelError {
    fn from(_: std::io::Error) -> Self {
        Self::HungUp
    }
}

pub(super) fn declined(answer: &str) -> TunnelError {
    TunnelError::Declined(format!(
        "the proxy would not or could not connect to the host ({answer})"
    ))
}
