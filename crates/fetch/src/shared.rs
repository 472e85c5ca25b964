//! What all the fetches of a process share.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::budget::Budget;
use super::hosts::Hosts;
use super::http::Web;
use super::limits::Limits;
use super::outage::OutageGuard;
use super::settings::Settings;
use super::transform_pool::TransformPool;

pub(super) struct Shared {
    pub settings: Settings,
    pub limits: Limits,
    pub hosts: Hosts,
    pub web: Web,
    pub budget: Arc<Budget>,
    pub spill_writes: Arc<Semaphore>,
    pub transforms: TransformPool,
    pub outage: Arc<OutageGuard>,
}
