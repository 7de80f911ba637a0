use std::io;
use std::net::IpAddr;

use burnring_core::{CommError, CommResult, ErrorKind};
use ipnet::IpNet;

/// One address of one of this machine's network interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
}

/// Lists this machine's addresses, the likeliest to reach other hosts first: those of interfaces that
/// are up, of these the default route's, and IPv4 before IPv6. Loopback comes last.
///
/// IPv6 link-local addresses are left out, since they mean nothing to another host without a scope.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let mut found = if_addrs::get_if_addrs()?;
    found.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default = default_route(&routes);
    found.sort_by_key(|it| {
        (it.is_loopback(), !it.is_oper_up(), Some(&*it.name) != default, it.ip().is_ipv6())
    });
    Ok(found.into_iter().map(|it| Interface { address: it.ip(), name: it.name }).collect())
}

/// The interface of the cheapest default route in Linux's table.
fn default_route(table: &str) -> Option<&str> {
    let routes =
        table.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "00000000", _, _, _, _, metric, "00000000", ..] => {
                Some((metric.parse::<u32>().ok()?, name))
            }
            _ => None,
        });
    routes.min().map(|(_, name)| name)
}

/// Whether `address` belongs to this machine.
pub fn is_local(address: IpAddr) -> bool {
    address.is_loopback()
        || interfaces().is_ok_and(|all| all.iter().any(|interface| interface.address == address))
}

/// Finds this machine's address on `wanted`: an interface's name, a subnet or an address, or
/// several of them with commas between, of which the first that exists is taken.
pub fn interface_address(wanted: &str) -> CommResult<IpAddr> {
    let invalid = |message| CommError::new(ErrorKind::InvalidSetting, message);
    let all = interfaces()
        .map_err(|error| invalid(format!("cannot list the network interfaces: {error}")))?;
    choose(&all, wanted).ok_or_else(|| {
        let all: Vec<_> = all.iter().map(|it| format!("{} ({})", it.name, it.address)).collect();
        invalid(format!(
            "no network interface matches {wanted:?} (BURNRING_IFNAME); this host has {}",
            all.join(", ")
        ))
    })
}

fn choose(all: &[Interface], wanted: &str) -> Option<IpAddr> {
    wanted.split(',').map(str::trim).find_map(|wanted| {
        let subnet = wanted.parse::<IpNet>().or_else(|_| wanted.parse::<IpAddr>().map(IpNet::from));
        let found = all.iter().find(|interface| match &subnet {
            Ok(subnet) => subnet.contains(&interface.address),
            Err(_) => interface.name == wanted,
        });
        found.map(|interface| interface.address)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_is_the_cheapest_to_everywhere() {
        let table = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\n\
            docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\n\
            eth0\t00000000\t0100000A\t0003\t0\t0\t1000\t00000000\t0\n\
            wlan0\t00000000\t0101A8C0\t0003\t0\t0\t600\t00000000\t0\n";
        assert_eq!((default_route(table), default_route("")), (Some("wlan0"), None));
    }

    #[test]
    fn an_interface_is_chosen_by_name_subnet_or_address() {
        let all = [("eth0", "10.0.0.5"), ("ib0", "192.168.7.2"), ("ib0", "fd00::2")]
            .map(|(name, ip)| Interface { name: name.to_owned(), address: ip.parse().unwrap() });
        let chosen = |wanted| choose(&all, wanted).map(|address| address.to_string());
        assert_eq!(chosen("ib0").unwrap(), "192.168.7.2");
        assert_eq!(chosen("192.168.0.0/16").unwrap(), "192.168.7.2");
        assert_eq!(chosen("fd00::/64").unwrap(), "fd00::2");
        assert_eq!(chosen("wlan0, 10.0.0.5").unwrap(), "10.0.0.5");
        assert_eq!(chosen("eth"), None);
    }
}
