//! The state shared by all HTTP fetches: routes, DNS, TLS, connections and the bandwidth cap.

use std::sync::Mutex;

use tokio::time::Instant;
use url::Url;

use super::proxy_health::proxy_fault;
use super::setback::Setback;
use super::{dns, pool, route, tls, witness};
use crate::error::Fault;
use crate::guard::Network;
use crate::hosts::Host;
use crate::limits::Limits;
use crate::pace::Allowance;
use crate::settings::{SettingError, Settings};
use crate::watch::Watch;

pub struct Web {
    pub(super) routes: route::Routes,
    pub names: dns::Names,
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

    /// Finds the way to a host, and the addresses to connect to: its own, or its proxy's.
    pub(super) async fn locate<'h>(
        &self,
        host: &'h Host,
        url: &Url,
        now: Instant,
        watch: &mut Watch,
    ) -> Result<(&'h route::Route, Network), Setback> {
        let route = match host.site.route.get() {
            Some(route) => route,
            None => {
                let route = self.routes.to(url, &host.key).map_err(Setback::Final)?;
                host.site.route.get_or_init(|| Box::new(route))
            }
        };
        let addresses = &host.site.addresses;
        let Some(proxy) = &route.proxy else {
            return match self.names.resolve(host_of(url), addresses, false, now, watch).await {
                Err(Setback::Transient(error)) => Err(Setback::Unreachable(error)),
                resolved => Ok((route, resolved?)),
            };
        };
        let network = Network::by_spelling(host_of(url)).map_err(|it| Setback::Final(it.into()))?;
        match self.names.resolve(host_of(&proxy.url), addresses, true, now, watch).await {
            Err(Setback::Transient(error) | Setback::Final(Fault::Link(error))) => {
                Err(Setback::Final(proxy_fault(error).into()))
            }
            resolved => resolved.map(|_| (&**route, network)),
        }
    }
}

fn host_of(url: &Url) -> url::Host<&str> {
    url.host().unwrap_or(url::Host::Domain(""))
}
