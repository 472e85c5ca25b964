//! The ways in which one HTTP request can fail.

use crate::base::{BoxError, Fault, LinkError};

/// Why one request failed, grouped by what the caller should do next.
pub(crate) enum Setback {
    /// This machine is out of descriptors or ports, or its proxy is failing. It costs no try.
    Shortage(BoxError),
    /// No connection was made.
    Unreachable(LinkError),
    /// The connection closed before a response, as a reused one may at any time.
    Dropped(LinkError),
    /// Another try may work.
    Transient(LinkError),
    Final(Fault),
}
