//! Prevents requests to untrusted URLs from reaching private addresses.
//!
//! Names are checked inside the client's resolver, so the addresses that were checked are the ones
//! that are connected to, even if a name's DNS records change. Literal addresses never reach a resolver, and
//! are checked in the first URL and in every redirect.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

const fn build_ipv4_range(a: u8, b: u8, c: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), prefix)
}

const fn build_ipv6_range(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

const RESERVED_IPV4_RANGES: [Ipv4Net; 15] = [
    build_ipv4_range(0, 0, 0, 8),
    build_ipv4_range(10, 0, 0, 8),
    build_ipv4_range(100, 64, 0, 10),
    build_ipv4_range(127, 0, 0, 8),
    build_ipv4_range(169, 254, 0, 16),
    build_ipv4_range(172, 16, 0, 12),
    build_ipv4_range(192, 0, 0, 24),
    build_ipv4_range(192, 0, 2, 24),
    build_ipv4_range(192, 88, 99, 24),
    build_ipv4_range(192, 168, 0, 16),
    build_ipv4_range(198, 18, 0, 15),
    build_ipv4_range(198, 51, 100, 24),
    build_ipv4_range(203, 0, 113, 24),
    build_ipv4_range(224, 0, 0, 3),
    // Azure's platform address looks public, but leads to the node's own agent.
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
];
const GLOBAL_IPV6_RANGE: Ipv6Net = build_ipv6_range(0x2000, 0, 3);
/// Protocol assignments (Teredo among them), documentation, and 6to4.
const RESERVED_IPV6_RANGES: [Ipv6Net; 4] = [
    build_ipv6_range(0x2001, 0, 23),
    build_ipv6_range(0x2001, 0xdb8, 32),
    build_ipv6_range(0x3fff, 0, 20),
    build_ipv6_range(0x2002, 0, 16),
];
const NAT64_RANGE: Ipv6Net = build_ipv6_range(0x64, 0xff9b, 96);

/// Whether `url` has a loopback host, so that a credential may be sent to it without TLS.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !RESERVED_IPV4_RANGES.iter().any(|range| range.contains(&address)),
        IpAddr::V6(address) if NAT64_RANGE.contains(&address) => {
            let [.., a, b, c, d] = address.octets();
            is_public([a, b, c, d].into())
        }
        IpAddr::V6(address) => {
            GLOBAL_IPV6_RANGE.contains(&address) && !RESERVED_IPV6_RANGES.iter().any(|range| range.contains(&address))
        }
    }
}

/// A private destination that the operator allows: an address, a CIDR range or a host name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowedDestination {
    /// Every address in the range.
    Range(IpNet),
    /// Whatever this name resolves to.
    Name(String),
}

impl FromStr for AllowedDestination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(range) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Range(range));
        }
        match Host::parse(text) {
            Ok(Host::Domain(name)) if !name.contains('*') => Ok(Self::Name(name.trim_end_matches('.').to_owned())),
            _ => Err(format!("`{text}` is not an address, a CIDR range or a host name (no scheme, port or wildcard)")),
        }
    }
}

/// Why a request was not sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressRejection {
    /// The URL's scheme is neither `http` nor `https`.
    #[error("only http and https URLs are allowed, not {0}")]
    Scheme(String),
    /// The host is, or resolves only to, addresses that are not public.
    #[error("{0} is a private, loopback or link-local address")]
    Private(String),
}

impl AddressRejection {
    /// The rejection among the sources of `error`, if there is one.
    pub fn find_in(error: &reqwest::Error) -> Option<&Self> {
        std::iter::successors(error.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
    }
}

/// Allows public addresses, and the private destinations that the operator named.
#[derive(Clone, Debug, Default)]
pub struct AddressPolicy {
    allowed: Arc<[AllowedDestination]>,
}

impl AddressPolicy {
    /// A policy that also allows the `allowed` destinations.
    pub fn new(allowed: impl IntoIterator<Item = AllowedDestination>) -> Self {
        Self { allowed: allowed.into_iter().collect() }
    }

    /// Checks the scheme of `url`, and its host if that is an IP address. Host names are checked when they resolve.
    pub fn check_url(&self, url: &Url) -> Result<(), AddressRejection> {
        if !matches!(url.scheme(), "http" | "https") {
            return Err(AddressRejection::Scheme(url.scheme().to_owned()));
        }
        let address = match url.host() {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            Some(Host::Domain(_)) | None => return Ok(()),
        };
        if self.allows_address(None, address) { Ok(()) } else { Err(AddressRejection::Private(address.to_string())) }
    }

    fn allows_address(&self, name: Option<&str>, address: IpAddr) -> bool {
        is_public(address)
            || self.allowed.iter().any(|destination| match destination {
                AllowedDestination::Range(range) => range.contains(&address.to_canonical()),
                AllowedDestination::Name(allowed_name) => {
                    name.is_some_and(|name| name.trim_end_matches('.') == allowed_name)
                }
            })
    }
}

impl Resolve for AddressPolicy {
    fn resolve(&self, name: Name) -> Resolving {
        let policy = self.clone();
        Box::pin(async move {
            let name = name.as_str();
            let addresses = tokio::net::lookup_host((name, 0)).await?;
            let allowed_addresses: Vec<SocketAddr> =
                addresses.filter(|address| policy.allows_address(Some(name), address.ip())).collect();
            if allowed_addresses.is_empty() {
                return Err(AddressRejection::Private(name.to_owned()).into());
            }
            Ok(Box::new(allowed_addresses.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_policy(allowed: &[&str]) -> AddressPolicy {
        AddressPolicy::new(allowed.iter().map(|text| text.parse().unwrap()))
    }

    fn is_allowed(policy: &AddressPolicy, host: &str) -> bool {
        policy.check_url(&format!("http://{host}/").parse().unwrap()).is_ok()
    }

    #[test]
    fn only_public_addresses_are_allowed_in_any_notation() {
        let private_hosts = "127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 \
            169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255 [::] [::1] [::ffff:10.0.0.1] [::10.0.0.1] [fe80::1] \
            [fd00::1] [ff02::1] [64:ff9b::a00:1] [64:ff9b:1::1] [2002:a00:1::] [2001::1]";
        for host in private_hosts.split_whitespace() {
            assert!(!is_allowed(&build_policy(&[]), host), "{host}");
        }
        for host in ["11.0.0.1", "172.32.0.1", "100.128.0.1", "[2600::1]", "[::ffff:11.0.0.1]", "[64:ff9b::b00:1]"] {
            assert!(is_allowed(&build_policy(&[]), host), "{host}");
        }
        assert_eq!(
            build_policy(&[]).check_url(&"file:///a".parse().unwrap()),
            Err(AddressRejection::Scheme("file".into()))
        );
    }

    #[test]
    fn an_allowed_destination_matches_only_its_range_or_name() {
        let policy = build_policy(&["10.1.0.0/16", "::1", "Wiki.Internal."]);
        assert!(is_allowed(&policy, "10.1.2.3") && is_allowed(&policy, "[::1]"));
        assert!(!is_allowed(&policy, "10.2.0.1") && !is_allowed(&policy, "127.0.0.1"));
        assert!(policy.allows_address(Some("wiki.internal"), [10, 9, 9, 9].into()));
        assert!(!policy.allows_address(Some("other.wiki.internal"), [10, 9, 9, 9].into()));
        for text in ["http://wiki", "wiki:80", "*.internal", "10.0.0.0/33", ""] {
            assert!(text.parse::<AllowedDestination>().is_err(), "{text}");
        }
    }
}
