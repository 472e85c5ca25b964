//! Looks one name up: in the hosts file, then in DNS along the search list.
//!
//! We walk the search list ourselves. hickory checks the hosts file only for the first candidate
//! name, and reports "no such name" for a later candidate even if an earlier query failed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Mutex;

use blobflow_runtime::lock;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::system_conf::read_system_conf;
use hickory_resolver::{Hosts, TokioResolver};

use crate::base::is_out_of_descriptors;

pub(crate) struct Resolver {
    dns: TokioResolver,
    hosts: Hosts,
    search: Vec<Name>,
    /// The latest name for which the server gave an address.
    known: Mutex<Option<Name>>,
}

impl Resolver {
    /// Uses the system's DNS settings, or only `servers` if any are given.
    pub fn of_system(servers: &[SocketAddr]) -> Result<Self, NetError> {
        // With no resolv.conf, ask localhost, as the C library does.
        let this_machine = |_| only(&[(Ipv4Addr::LOCALHOST, 53).into()]);
        let settings = match servers {
            [] => read_system_conf().unwrap_or_else(this_machine),
            servers => only(servers),
        };
        Self::new(settings, Hosts::from_system().unwrap_or_default())
    }

    fn new(
        (config, mut options): (ResolverConfig, ResolverOpts),
        hosts: Hosts,
    ) -> Result<Self, NetError> {
        let search = config.search().to_vec();
        options.use_hosts_file = ResolveHosts::Never;
        // Ask one server at a time, so that a look-up holds only one socket.
        options.num_concurrent_reqs = 1;
        options.max_active_requests = 1024;
        options.cache_size = 16_384;
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        Ok(Self {
            dns: builder.with_options(options).build()?,
            hosts,
            search,
            known: Mutex::default(),
        })
    }

    pub async fn look_up(&self, name: Name) -> Result<LookupIp, NetError> {
        let listed = |kind| self.hosts.lookup_static_host(&Query::query(name.clone(), kind));
        if let Some(found) = listed(RecordType::A).or_else(|| listed(RecordType::AAAA)) {
            return Ok(found.into());
        }
        let (mut found, mut trouble) = (Err(NetError::Message("no name to look up")), None);
        for candidate in self.candidates(name) {
            match self.ipv4_or_else_ipv6(candidate.clone()).await {
                Ok(found) if !candidate.is_localhost() => {
                    *lock(&self.known) = Some(candidate);
                    return Ok(found);
                }
                Err(none) if none.is_no_records_found() => found = Err(none),
                // The C library also goes on after SERVFAIL, and stops when the server is silent.
                Err(error @ NetError::Dns(_)) => trouble = trouble.or(Some(error)),
                decided => return decided,
            }
        }
        trouble.map_or(found, Err)
    }

    /// Whether the server answers at all: about the root, or about a name that it has known.
    pub async fn is_up(&self) -> bool {
        let known = lock(&self.known).clone().map(|name| (name, RecordType::A));
        let ask = |(name, kind): (Name, RecordType)| async move {
            self.dns.clear_lookup_cache(name.clone(), kind);
            self.dns.lookup(name, kind).await.map_or_else(|it| it.is_no_records_found(), |_| true)
        };
        let questions = known.into_iter().chain([(Name::root(), RecordType::NS)]);
        FuturesUnordered::from_iter(questions.map(ask)).any(std::future::ready).await
    }

    fn candidates(&self, mut name: Name) -> Vec<Name> {
        let search = if name.is_fqdn() { &[][..] } else { &self.search };
        let mut names: Vec<_> =
            search.iter().filter_map(|domain| name.clone().append_domain(domain).ok()).collect();
        let as_it_is_first =
            usize::from(name.num_labels()) > self.dns.options().ndots || name.is_localhost();
        name.set_fqdn(true);
        names.insert(if as_it_is_first { 0 } else { names.len() }, name);
        names
    }

    /// Asks for IPv6 addresses only if there is no usable IPv4 one. That halves the name server's
    /// load, and some servers never answer IPv6 queries.
    async fn ipv4_or_else_ipv6(&self, name: Name) -> Result<LookupIp, NetError> {
        let ask = async |kind| self.dns.lookup(name.clone(), kind).await.map(LookupIp::from);
        match ask(RecordType::A).await {
            Ok(v4) if v4.iter().any(|address| is_routable(&address)) => Ok(v4),
            Ok(v4) => Ok(ask(RecordType::AAAA).await.unwrap_or(v4)),
            Err(none) if none.is_no_records_found() && !none.is_nx_domain() => {
                ask(RecordType::AAAA).await
            }
            Err(error) => Err(error),
        }
    }
}

fn only(servers: &[SocketAddr]) -> (ResolverConfig, ResolverOpts) {
    let servers = servers.iter().map(|address| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|to| to.port = address.port());
        server
    });
    (ResolverConfig::from_name_servers(servers.collect()), ResolverOpts::default())
}

/// Whether this machine has a route to `address`. Connecting a UDP socket tests that without
/// sending a packet.
pub(crate) fn is_routable(address: &IpAddr) -> bool {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0)).map_or_else(
        |error| is_out_of_descriptors(&error),
        |socket| socket.connect((*address, 9)).is_ok(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::names::NameServer;

    #[tokio::test]
    async fn a_search_list_hides_neither_the_hosts_file_nor_trouble() {
        let server = NameServer::start().await;
        let (mut settings, mut hosts) = (only(&[server.address]), Hosts::default());
        settings.0.add_search("failing.test".parse().unwrap());
        settings.0.add_search("corp.test".parse().unwrap());
        hosts.read_hosts_conf(&b"127.0.0.9 listed"[..]).unwrap();
        let resolver = Resolver::new(settings, hosts).unwrap();
        let first = async |name| {
            let found = resolver.look_up(Name::from_ascii(name).unwrap()).await;
            found.map(|found| found.iter().next().unwrap().to_string())
        };
        assert_eq!(first("listed").await.unwrap(), "127.0.0.9");
        assert_eq!(first("inner").await.unwrap(), "127.0.0.1");
        assert!(first("inner.").await.unwrap_err().is_no_records_found());
        assert!(first("gone.test").await.unwrap_err().is_no_records_found());
        assert!(!first("broken.test").await.unwrap_err().is_no_records_found());
    }
}
