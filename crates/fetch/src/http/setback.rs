//! How one exchange failed.

use crate::error::{BoxError, Fault, LinkError};

/// How one exchange failed, by what is worth doing next.
pub(super) enum Setback {
    /// This machine is out of descriptors or ports.
    Shortage(BoxError),
    /// No connection was made.
    Unreachable(LinkError),
    /// The connection closed before a response, as a reused one may at any time.
    Dropped(LinkError),
    /// The head did not parse, perhaps for want of room. The host's next connection has more.
    Cramped(LinkError),
    /// Another try may work.
    Transient(LinkError),
    Final(Fault),
}
