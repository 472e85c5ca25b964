//! Decides when a host may be sent a request, and tells a dead link from a host or a network that
//! is down. It sends nothing itself.

mod congestion;
mod health;
mod outage;
mod pace;
mod scheduler;

pub(crate) use congestion::Congestion;
pub(crate) use outage::{Holding, Outage, OutageGuard, Release};
pub(crate) use pace::{Allowance, Limited, SHORT_PAUSE};
pub(crate) use scheduler::{FailuresByHost, Host, HostCache, Hosts, Slot};
#[cfg(test)]
pub(crate) use {health::Health, pace::Pace};
