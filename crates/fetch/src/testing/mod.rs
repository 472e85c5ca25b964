//! Faults for tests of pipelines: a misbehaving loopback [`Origin`], and [`FailPoints`].
//!
//! The fetcher's fail points are `stage.create`, `stage.write`, `stage.read`, `stage.close`,
//! `stage.delete` and `source.close`.

mod behaviour;
mod body;
mod exchange;
mod origin;
mod record;

pub use behaviour::{Behaviour, Expected};
pub use blobflow_runtime::FailPoints;
pub use origin::Origin;

#[cfg(test)]
pub(crate) use exchange::{Exchange, hang_up};
