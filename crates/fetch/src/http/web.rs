//! The state shared by all HTTP fetches: routes, DNS, TLS, connections and the bandwidth cap.

use std::sync::Mutex;

use tokio::time::Instant;

use super::{dns, pool, route, tls, witness};
use crate::limits::Limits;
use crate::pace::Allowance;
use crate::settings::{SettingError, Settings};

pub struct Web {
    pub(super) routes: route::Routes,
    pub(super) names: dns::Names,
    pub(super) tls: tls::Tls,
    pub(super) pool: pool::Pool,
    pub witnesses: witness::Witnesses,
    pub(super) congestion: super::first_contact::Congestion,
    pub(super) bandwidth: Option<Mutex<Allowance>>,
}

impl Web {
    pub fn new(settings: &Settings, limits: Limits) -> Result<Self, SettingError> {
        let bandwidth = settings.bandwidth.map(|rate| Allowance::new(rate as f64, Instant::now()));
        Ok(Self {
            routes: route::Routes::new(settings)?,
            names: dns::Names::new(settings, limits.lookups),
            tls: tls::Tls::new(settings)?,
            pool: pool::Pool::new(limits.connections),
            witnesses: Default::default(),
            congestion: Default::default(),
            bandwidth: bandwidth.map(Mutex::new),
        })
    }
}
