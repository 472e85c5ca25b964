//! What the command shows: logs and results, progress while a job runs, and its summary at the end.

pub(super) mod arrow_stream;
pub(super) mod batches;
pub(super) mod grid;
pub(super) mod json_rows;
pub(super) mod limit;
pub(super) mod meter;
pub(super) mod progress;
mod ring;
pub(super) mod stdout;
pub(super) mod summary;
pub(super) mod terminal;
