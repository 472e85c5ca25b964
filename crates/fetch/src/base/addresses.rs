//! The addresses that a list may not reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use url::Host;

use super::error::{LinkError, NOT_PUBLIC, Reason};

/// Alibaba Cloud and AWS serve instance metadata at these, which are not link-local.
const METADATA_V4: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

/// The endings of names that only a private network resolves.
const LOCAL_DOMAINS: [&str; 11] = [
    "localhost",
    "localdomain",
    "local",
    "internal",
    "intranet",
    "private",
    "corp",
    "home",
    "lan",
    "svc",
    "arpa",
];

/// Where a host's addresses are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Network {
    #[default]
    Public,
    Private,
    Both,
}

impl Network {
    pub fn of(addresses: &[IpAddr]) -> Self {
        match addresses.iter().filter(|address| is_public(**address)).count() {
            0 => Self::Private,
            public if public < addresses.len() => Self::Both,
            _ => Self::Public,
        }
    }

    /// For a host that a proxy looks up. A name counts as public, unless it is plainly local.
    pub fn by_spelling(host: Host<&str>) -> Result<Self, LinkError> {
        let address = match host {
            Host::Ipv4(address) => address.into(),
            Host::Ipv6(address) => address.into(),
            Host::Domain(name) => {
                let ending = name.trim_end_matches('.').rsplit_once('.');
                let is_local = ending.is_none_or(|(_, it)| LOCAL_DOMAINS.contains(&it));
                return Ok(if is_local { Self::Private } else { Self::Public });
            }
        };
        refuse_link_local(address).map(|()| Self::of(&[address]))
    }
}

/// Which addresses a request may go to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    Anywhere,
    /// Public ones, because the job's list is public.
    PublicList,
    /// Public ones, because a public host named the URL. No setting lifts this.
    FromPublicHost,
}

impl Reach {
    /// The reach of the URLs in a list.
    pub fn of_list(public_only: &AtomicBool) -> Self {
        if public_only.load(SeqCst) { Self::PublicList } else { Self::Anywhere }
    }

    /// Refuses a host that is out of reach. Otherwise gives the reach of the URLs that it names.
    pub fn enter(self, host: &str, network: Network) -> Result<Self, LinkError> {
        match (self, network) {
            (_, Network::Public | Network::Both) => Ok(Self::FromPublicHost),
            (Self::Anywhere, _) => Ok(self),
            (Self::PublicList, _) => Err(LinkError::denied(format!("{host} {NOT_PUBLIC}"))),
            (Self::FromPublicHost, _) => {
                Err(LinkError::denied(format!("a public host points to {host}, which is private")))
            }
        }
    }
}

pub(crate) fn refuse_link_local(address: IpAddr) -> Result<(), LinkError> {
    let is_link_local = match unwrap_v4(address) {
        IpAddr::V4(v4) => v4.is_link_local() || v4 == METADATA_V4,
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6 == METADATA_V6,
    };
    if !is_link_local {
        return Ok(());
    }
    let detail = format!("{address} is a link-local or cloud metadata address");
    Err(LinkError::new(Reason::Refused, detail))
}

pub(crate) fn is_public(address: IpAddr) -> bool {
    match unwrap_v4(address) {
        IpAddr::V4(v4) => !is_private_v4(v4),
        IpAddr::V6(v6) => !is_private_v6(v6),
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to.
pub(crate) fn unwrap_v4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

fn is_private_v4(address: Ipv4Addr) -> bool {
    address.is_loopback()
        || address.is_private()
        || address.is_link_local()
        || address.is_documentation()
        // "This network", carrier-grade NAT, protocol use, benchmarking, multicast and reserved.
        || matches!(
            address.octets(),
            [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..] | [224..=255, ..]
        )
}

fn is_private_v6(address: Ipv6Addr) -> bool {
    // All global unicast addresses are in 2000::/3, and 2001:db8::/32 is for documentation.
    !matches!(address.segments(), [0x2000..=0x3fff, ..])
        || matches!(address.segments(), [0x2001, 0xdb8, ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(address: &str) -> [bool; 2] {
        let address = address.parse().unwrap();
        [refuse_link_local(address).is_ok(), is_public(address)]
    }

    #[test]
    fn behind_a_proxy_a_name_is_public_unless_it_is_plainly_local() {
        let network = |name| Network::by_spelling(Host::Domain(name)).unwrap();
        for name in
            ["localhost", "a.localhost.", "minio", "nas.home.arpa", "s3.ns.svc.cluster.local"]
        {
            assert_eq!(network(name), Network::Private, "{name}");
        }
        for name in ["img.example", "localhost.example", "internal.example."] {
            assert_eq!(network(name), Network::Public, "{name}");
        }
        assert!(Network::by_spelling(Host::Ipv4(Ipv4Addr::new(169, 254, 7, 7))).is_err());
    }

    #[test]
    fn a_name_with_one_public_address_leads_to_no_private_one() {
        let both = Network::of(&["127.0.0.1", "11.0.0.1"].map(|it| it.parse().unwrap()));
        let onward = Reach::Anywhere.enter("a", both).unwrap();
        assert_eq!(onward.enter("b", Network::Private).unwrap_err().reason(), Reason::Refused);
    }

    #[test]
    fn link_local_is_refused_in_every_spelling() {
        let spellings = "169.254.7.7 fe80::1 ::ffff:169.254.0.1 64:ff9b::a9fe:707 2002:a9fe:707:: fd00:ec2::254 \
                         100.100.100.200 ::ffff:100.100.100.200";
        for address in spellings.split(' ') {
            assert_eq!(allowed(address), [false, false], "{address}");
        }
    }

    #[test]
    fn public_only_refuses_the_private_ranges() {
        let private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 ::1 :: fc00::1 \
                       ::ffff:10.0.0.1 255.255.255.255";
        for address in private.split(' ') {
            assert_eq!(allowed(address), [true, false], "{address}");
        }
        for address in ["11.0.0.1", "172.32.0.1", "100.128.0.1", "2600::1", "64:ff9b::b00:1"] {
            assert_eq!(allowed(address), [true, true], "{address}");
        }
    }
}
