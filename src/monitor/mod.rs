//! What a running job is doing: as a [`Graph`] to print, or for [`Prometheus`].

mod graph;
mod prometheus;

pub use graph::Graph;
pub use prometheus::Prometheus;
