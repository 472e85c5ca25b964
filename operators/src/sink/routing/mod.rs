//! Decides, before a row is queued, which partition, target and task it belongs to. A *target* is
//! one of a task's two write queues: the live one, or the historical one for retired partitions.

pub(super) mod dispatch;
pub(super) mod operator;
pub(super) mod sequence;
