//! Compacts, edits, erases and expires, beside running jobs. The first three build on [`rewrite`].

pub mod compact;
mod consumer;
pub mod edit;
pub mod erase;
pub mod expire;
pub mod reader_holds;
pub mod rewrite;
pub mod tidy;

/// Takes the amount of work done so far, and its total.
type OnProgress<'a> = &'a (dyn Fn(u64, u64) + Send + Sync);
