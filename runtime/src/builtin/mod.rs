//! The operators behind [`Stream`](crate::Stream)'s methods.

pub(crate) mod asynchronous;
pub(crate) mod keyed;
pub(crate) mod stateless;
