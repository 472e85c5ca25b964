//! Tests for your own nodes.
//!
//! A [`Harness`] runs one operator with no job around it. [`Conformance`] runs a source or a sink
//! through a fault at every step of a checkpoint, and checks that each record arrives exactly once.
//!
//! This is a part of `blobflow`, which exports it as `blobflow::testing`.

mod conformance;
mod harness;

pub use conformance::{Conformance, Trial, Violation};
pub use harness::{Checkpoint, Harness};
