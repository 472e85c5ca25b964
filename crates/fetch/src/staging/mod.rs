//! Receives a body from any source, checks its size and hash, and holds it in memory or in a spill
//! file until it is whole.

mod budget;
mod destination;
mod digest;
mod frame;
mod spill;
mod stage;

pub(crate) use budget::{Budget, Charge};
pub(crate) use destination::{Destination, Output, check_size};
pub(crate) use digest::{Digests, parse_digest};
pub(crate) use frame::Frame;
pub(crate) use spill::open_patiently;
pub use spill::{OWN_FILE_SIZE, SPILL_HEADER};
pub use stage::{Content, Staged, Values};
pub(crate) use stage::{Stage, StagingArea, Traits};
