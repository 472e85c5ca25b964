//! Caches each host's IP addresses, and drops those that are link-local.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use blobflow_runtime::lock;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::rr::Name;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use url::Host;

use super::lookup_limit::LookupLimit;
use super::resolver::{Resolver, is_routable};
use crate::base::{
    FetcherConfig, LinkError, LocalFault, Network, Reason, Watch, is_out_of_descriptors, jittered,
    refuse_link_local,
};
use crate::http::setback::Setback;
use crate::setting::DNS_SERVER;

/// An answer is kept at least this long, whatever its time to live.
const KEEP: Duration = Duration::from_secs(30);

/// How often a look-up is repeated for an overloaded name server, before it costs the element a try.
const OVERLOAD_REPEATS: u32 = 8;

pub(crate) struct Names {
    servers: Vec<SocketAddr>,
    patience: Duration,
    resolver: OnceCell<Resolver>,
    backoff: Duration,
    in_flight: LookupLimit,
    /// The server failed its latest test, and has answered nothing since.
    is_down: AtomicBool,
    /// When that test ended and whether it failed, which the look-ups that fail together share.
    tested: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

/// The latest answer for one host, which all its fetches share.
#[derive(Default)]
pub(crate) struct Addresses {
    state: Mutex<LatestLookup>,
    looking_up: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct LatestLookup {
    allowed: Vec<IpAddr>,
    network: Network,
    failure: Option<LinkError>,
    valid_until: Option<Instant>,
    lookups: u64,
}

impl LatestLookup {
    fn verdict(&self) -> Result<Network, Setback> {
        match self.failure.clone() {
            None => Ok(self.network),
            Some(error) if error.reason() == Reason::Resolver => Err(Setback::Transient(error)),
            Some(error) => Err(Setback::Final(error.into())),
        }
    }
}

impl Addresses {
    pub fn latest(&self) -> Vec<IpAddr> {
        lock(&self.state).allowed.clone()
    }

    pub fn are_routable(&self) -> bool {
        self.latest().iter().any(|address| address.is_ipv4() || is_routable(address))
    }
}

impl Names {
    pub fn new(settings: &FetcherConfig, lookups: usize) -> Self {
        Self {
            servers: settings.dns_servers.clone(),
            patience: 2 * settings.connect_timeout,
            resolver: OnceCell::new(),
            backoff: settings.backoff,
            in_flight: LookupLimit::new(lookups, 2 * settings.connect_timeout),
            is_down: AtomicBool::new(false),
            tested: Default::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(SeqCst)
    }

    /// Tells a name server that is down from a name that is broken, by asking about others.
    pub(crate) async fn proves_down(&self) -> bool {
        let Some(resolver) = self.resolver.get() else { return false };
        let mut tested = self.tested.lock().await;
        if tested.is_none_or(|(at, _)| at.elapsed() >= 4 * self.backoff) {
            let is_up = tokio::time::timeout(self.patience, resolver.is_up()).await;
            *tested = Some((Instant::now(), is_up != Ok(true)));
        }
        let is_down = tested.is_some_and(|(_, is_down)| is_down);
        self.is_down.store(is_down, SeqCst);
        is_down
    }

    /// Looks the host up again if `addresses` has expired. The user's proxy may have any address.
    pub(crate) async fn resolve(
        &self,
        host: Host<&str>,
        addresses: &Addresses,
        is_proxy: bool,
        now: Instant,
        watch: &mut Watch,
    ) -> Result<Network, Setback> {
        let seen = {
            let state = lock(&addresses.state);
            if state.valid_until.is_some_and(|until| until > now) {
                return state.verdict();
            }
            state.lookups
        };
        let refresh = async {
            let _alone = watch.excuse(addresses.looking_up.lock()).await;
            if lock(&addresses.state).lookups == seen {
                let found = match host {
                    Host::Domain(name) => self.look_up(name, watch).await?,
                    Host::Ipv4(ip) => Ok((vec![ip.into()], KEEP)),
                    Host::Ipv6(ip) => Ok((vec![ip.into()], KEEP)),
                };
                store(&mut lock(&addresses.state), found, is_proxy);
            }
            lock(&addresses.state).verdict()
        };
        Box::pin(refresh).await
    }

    /// The inner error means that the name did not resolve. The outer one is a local fault.
    async fn look_up(&self, name: &str, watch: &mut Watch) -> Result<Found, Setback> {
        // The name is already ASCII. The Unicode parser would refuse underscores, which real host
        // names contain.
        let Ok(query) = Name::from_ascii(name) else {
            return Ok(Err(LinkError::new(Reason::InvalidUri, "the host is not a valid name")));
        };
        let _turn = watch.excuse(self.in_flight.turn()).await;
        let (began, mut repeats) = (Instant::now(), 0);
        loop {
            let sent = Instant::now();
            let found = self.ask(name, query.clone(), watch).await?;
            if !found.as_ref().is_err_and(|error| error.reason() == Reason::Resolver) {
                self.in_flight.answered(Instant::now());
                self.is_down.store(false, SeqCst);
                return Ok(found);
            }
            if !self.in_flight.failed(sent, Instant::now(), repeats == 0) {
                return Ok(found);
            }
            if repeats == OVERLOAD_REPEATS || began.elapsed() >= self.patience {
                self.in_flight.name_is_broken();
                return Ok(found);
            }
            repeats += 1;
            // Keeping the turn meanwhile also slows a server that limits queries by the second.
            watch.excuse(tokio::time::sleep(jittered(self.backoff))).await;
        }
    }

    async fn ask(&self, name: &str, query: Name, watch: &mut Watch) -> Result<Found, Setback> {
        let resolver = self.resolver.get_or_try_init(|| async { self.new_resolver() }).await?;
        let trouble = |cause: &dyn std::fmt::Display| {
            // Running out of file descriptors shows up as several different resolver errors, so
            // test for it directly.
            shortage()?;
            Ok(Err(LinkError::new(Reason::Resolver, format!("cannot look up {name}: {cause}"))))
        };
        match watch.limit(self.patience, resolver.look_up(query)).await {
            Ok(Ok(found)) => {
                let left = found.valid_until().saturating_duration_since(Instant::now().into_std());
                Ok(Ok((found.iter().collect(), left.max(KEEP))))
            }
            Ok(Err(NetError::Dns(DnsError::NoRecordsFound(_)))) => {
                Ok(Err(LinkError::new(Reason::Dns, format!("no such name: {name}"))))
            }
            Ok(Err(NetError::Io(error))) if is_out_of_descriptors(&error) => {
                Err(Setback::Shortage(error.into()))
            }
            Ok(Err(error)) => trouble(&error),
            Err(_) => trouble(&"the name server did not answer"),
        }
    }

    fn new_resolver(&self) -> Result<Resolver, Setback> {
        // With no descriptor free, the hosts file would be cached as empty for the whole run.
        shortage()?;
        Resolver::of_system(&self.servers).map_err(|error| {
            Setback::Final(LocalFault::new("set up DNS", error, format!("Set {DNS_SERVER}")).into())
        })
    }
}

/// A name's addresses, and how long they may be cached.
type Found = Result<(Vec<IpAddr>, Duration), LinkError>;

fn shortage() -> Result<(), Setback> {
    match std::fs::File::open("/dev/null") {
        Err(error) if is_out_of_descriptors(&error) => Err(Setback::Shortage(error.into())),
        _ => Ok(()),
    }
}

fn store(state: &mut LatestLookup, found: Found, is_proxy: bool) {
    let keep = match &found {
        Ok((_, keep)) => *keep,
        Err(error) if error.reason() == Reason::Resolver => Duration::ZERO,
        Err(_) => KEEP,
    };
    state.lookups += 1;
    state.valid_until = Some(Instant::now() + keep);
    let allowed = found.and_then(|(addresses, _)| usable(addresses, is_proxy));
    state.failure = allowed.map(|allowed| state.allowed = allowed).err();
    state.network = Network::of(&state.allowed);
}

fn usable(mut addresses: Vec<IpAddr>, is_proxy: bool) -> Result<Vec<IpAddr>, LinkError> {
    let mut refusal = LinkError::new(Reason::Dns, "the name has no address");
    addresses.retain(|&ip| is_proxy || refuse_link_local(ip).map_err(|why| refusal = why).is_ok());
    if addresses.is_empty() { Err(refusal) } else { Ok(addresses) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_addresses_are_dropped_from_an_answer() {
        let [link_local, loopback] = ["169.254.7.7", "127.0.0.1"].map(|ip| ip.parse().unwrap());
        assert_eq!(usable(vec![link_local, loopback], false), Ok(vec![loopback]));
        assert_eq!(usable(vec![link_local], false).unwrap_err().reason(), Reason::Refused);
    }
}
