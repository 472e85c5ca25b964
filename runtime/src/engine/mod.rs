//! Runs a graph.
//!
//! The supervisor runs the graph once, and again after each restart. Each such run is an "attempt".
//! An attempt turns the graph into tasks, each of which drives one chain of steps, and runs a
//! coordinator that takes checkpoints and commits them.

pub(crate) mod chain;
mod committer;
pub(crate) mod coordinator;
pub(crate) mod exchange;
pub(crate) mod graph;
mod messages;
pub(crate) mod scope;
mod sink_node;
pub(crate) mod source_input;
pub(crate) mod supervisor;
pub(crate) mod task;
