//! Decides, before a row is queued, which partition, target and task it belongs to.

pub(super) mod dispatch;
pub(super) mod lifecycle;
pub(super) mod operator;
pub(super) mod partition;
pub(super) mod retention;
pub(super) mod sequence;
