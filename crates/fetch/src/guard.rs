//! The addresses that a list may not reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::error::{LinkError, Reason};

/// Alibaba Cloud and AWS serve instance metadata at these, which are not link-local.
const METADATA_V4: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

pub(super) fn check(address: IpAddr, public_only: bool) -> Result<(), LinkError> {
    let (link_local, private) = match unwrap_v4(address) {
        IpAddr::V4(v4) => (v4.is_link_local() || v4 == METADATA_V4, is_private_v4(v4)),
        IpAddr::V6(v6) => (v6.is_unicast_link_local() || v6 == METADATA_V6, is_private_v6(v6)),
    };
    let why = match (link_local, private && public_only) {
        (true, _) => "is a link-local or cloud metadata address",
        (_, true) => "is not a public address",
        _ => return Ok(()),
    };
    Err(LinkError::new(Reason::Refused, format!("{address} {why}")))
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to.
pub(super) fn unwrap_v4(address: IpAddr) -> IpAddr {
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
        [false, true].map(|public_only| check(address.parse().unwrap(), public_only).is_ok())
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
