//! Tests whether the network works, by connecting to a host that has served us.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use blobflow_runtime::lock;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::site::Site;
use crate::base::FetcherConfig;
use crate::hosts::Host;

/// More than one, since a witness may itself go down.
const WITNESSES: usize = 4;

/// The hosts that most recently served us for the first time, each with the port that we dialled.
#[derive(Default)]
pub(crate) struct Witnesses {
    hosts: Mutex<VecDeque<(Arc<Host<Site>>, u16)>>,
    /// The latest test's time and result, which the failures that end together share.
    tested: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

impl Witnesses {
    pub(crate) fn add(&self, host: &Arc<Host<Site>>, port: u16) {
        let mut hosts = lock(&self.hosts);
        hosts.truncate(WITNESSES - 1);
        hosts.push_front((host.clone(), port));
    }

    /// It only connects, and sends no request.
    pub(crate) async fn any_is_reachable(&self, settings: &FetcherConfig) -> bool {
        let mut tested = self.tested.lock().await;
        if let Some((_, result)) = tested.filter(|(at, _)| at.elapsed() < 4 * settings.backoff) {
            return result;
        }
        let connects: FuturesUnordered<_> =
            self.addresses().into_iter().map(TcpStream::connect).collect();
        let any = connects.any(|connected| std::future::ready(connected.is_ok()));
        let result = timeout(settings.connect_timeout, any).await.unwrap_or(false);
        *tested = Some((Instant::now(), result));
        result
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        let hosts = lock(&self.hosts);
        let up = hosts.iter().filter(|(host, _)| !host.health().stayed_down());
        up.flat_map(|(host, port)| {
            host.site.addresses.latest().into_iter().take(2).map(|ip| SocketAddr::new(ip, *port))
        })
        .collect()
    }
}
