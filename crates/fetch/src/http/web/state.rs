//! The state shared by all HTTP fetches: hosts, routes, DNS, TLS, connections and the bandwidth cap.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;
use url::Url;

use super::site::Site;
use super::witness::Witnesses;
use crate::base::{Fault, FetcherConfig, Limits, Network, SettingError, Watch};
use crate::hosts::{Allowance, Congestion, FailuresByHost, Host, Hosts};
use crate::http::dns::Names;
use crate::http::route::{Route, Routes, proxy_fault};
use crate::http::setback::Setback;
use crate::http::tls::Tls;
use crate::http::transport::Pool;

pub(crate) struct Web {
    pub settings: Arc<FetcherConfig>,
    pub hosts: Hosts<Site>,
    pub routes: Routes,
    pub names: Names,
    pub tls: Tls,
    pub pool: Pool,
    pub witnesses: Witnesses,
    pub congestion: Congestion,
    pub bandwidth: Option<Mutex<Allowance>>,
}

impl Web {
    pub fn new(
        settings: &Arc<FetcherConfig>,
        limits: Limits,
        failures: FailuresByHost,
    ) -> Result<Self, SettingError> {
        let bandwidth = settings.bandwidth.map(|rate| Allowance::new(rate as f64, Instant::now()));
        Ok(Self {
            settings: settings.clone(),
            hosts: Hosts::new(settings, limits, failures),
            routes: Routes::new(settings)?,
            names: Names::new(settings, limits.lookups),
            tls: Tls::new(settings)?,
            pool: Pool::new(limits.connections),
            witnesses: Default::default(),
            congestion: Default::default(),
            bandwidth: bandwidth.map(Mutex::new),
        })
    }

    /// Finds the way to a host, and the addresses to connect to: its own, or its proxy's.
    pub async fn locate<'h>(
        &self,
        host: &'h Host<Site>,
        url: &Url,
        now: Instant,
        watch: &mut Watch,
    ) -> Result<(&'h Route, Network), Setback> {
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
