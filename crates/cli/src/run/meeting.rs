//! Where the ranks meet, and which of the job's hosts this is.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::Options;

/// torchrun's default, for hosts that must agree on a port without being told one.
const DEFAULT_PORT: u16 = 29_500;

/// Below the ports that systems give to outgoing connections, one of which could take a port
/// between the launcher finding it free and rank 0 listening on it.
const QUIET_PORTS: RangeInclusive<u16> = 20_000..=29_399;

pub(super) struct Meeting {
    pub(super) node: usize,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) ifname: Option<String>,
    pub(super) ports: Option<RangeInclusive<u16>>,
}

impl Meeting {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let ifname = options.ifname.clone().or_else(|| variable("BURNRING_IFNAME"));
        let ports = options.port_range.clone().or_else(|| variable("BURNRING_PORT_RANGE"));
        let ports = ports.map(|text| port_range(&text)).transpose()?;
        let (host, port) = match &options.torchrun.rdzv_endpoint {
            Some(endpoint) => split_endpoint(endpoint).map(|(host, port)| (Some(host), port))?,
            None => (options.master_addr.clone(), None),
        };
        let port = port.or(options.master_port);
        let node = node(options)?;

        // One host's job takes nothing from variables, which may be left from another job.
        if options.nnodes == 1 {
            let host = Ipv4Addr::LOCALHOST.to_string();
            let port = match port.filter(|&port| port != 0) {
                Some(port) => check_free(port)?,
                None => free_port(ports.clone().unwrap_or(QUIET_PORTS))?,
            };
            return Ok(Self { node, host, port, ifname, ports });
        }

        let host = match host.or_else(|| variable("MASTER_ADDR")) {
            Some(host) => host,
            None if node == 0 => own_address(ifname.as_deref())?.to_string(),
            None => bail!("node {node} needs --master-addr: node 0 prints it when it starts"),
        };
        let port = match (or_variable(port, "MASTER_PORT")?, &ports) {
            (Some(port), _) => port,
            (None, Some(ports)) => *ports.start(),
            (None, None) => DEFAULT_PORT,
        };
        let port = match (node, port) {
            (0, 0) => free_port(ports.clone().unwrap_or(QUIET_PORTS))?,
            (0, port) => check_free(port)?,
            (_, 0) => bail!("node {node} needs node 0's port as --master-port, not 0"),
            (_, port) => port,
        };
        Ok(Self { node, host, port, ifname, ports })
    }
}

/// An environment variable without the space around it. An empty one counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn or_variable<T: FromStr>(flag: Option<T>, name: &str) -> Result<Option<T>> {
    match (flag, variable(name)) {
        (None, Some(text)) => {
            text.parse().map(Some).map_err(|_| anyhow!("{name}={text:?} is not a valid number"))
        }
        (flag, _) => Ok(flag),
    }
}

fn node(options: &Options) -> Result<usize> {
    let hosts = options.nnodes;
    let node = match hosts {
        1 => options.node_rank,
        _ => or_variable(options.node_rank, "NODE_RANK")?,
    };
    ensure!(
        hosts == 1 || node.is_some() || options.torchrun.rdzv_backend.as_deref() != Some("c10d"),
        "hosts are not numbered at the rendezvous: give each its own --node-rank"
    );
    let node = node.unwrap_or(0);
    ensure!(node < hosts, "node {node} is outside a job with --nnodes {hosts}: nodes count from 0");
    Ok(node)
}

/// Splits `host`, `host:port`, `::1` or `[::1]:port`.
fn split_endpoint(endpoint: &str) -> Result<(String, Option<u16>)> {
    let unbracketed = |host: &str| host.trim_matches(['[', ']']).to_owned();
    match endpoint.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
            let port = port.parse().ok();
            let port = port.with_context(|| format!("{endpoint:?} does not end in a port"))?;
            Ok((unbracketed(host), Some(port)))
        }
        _ => Ok((unbracketed(endpoint), None)),
    }
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>> {
    let (from, to) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (from.trim().parse(), to.trim().parse()) {
        (Ok(from), Ok(to)) if 0 < from && from <= to => Ok(from..=to),
        _ => bail!("{text:?} is not a range of ports such as 50000-50100"),
    }
}

fn own_address(ifname: Option<&str>) -> Result<IpAddr> {
    let subnet = ifname.and_then(|name| name.parse::<ipnet::IpNet>().ok());
    let interfaces = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
    let fitting = interfaces.iter().filter(|interface| match (ifname, subnet) {
        (_, Some(subnet)) => subnet.contains(&interface.ip()),
        (Some(name), _) => interface.name == name,
        (None, _) => !interface.is_loopback() && interface.is_oper_up(),
    });
    let address = fitting.map(|interface| interface.ip()).min_by_key(IpAddr::is_ipv6);
    address.context("found no address that other hosts can reach: give --master-addr")
}

/// Starts at a random place, so that jobs that start together pick different ports.
fn free_port(ports: RangeInclusive<u16>) -> Result<u16> {
    let skipped = getrandom::u32()? as usize % ports.len();
    let mut candidates = ports.clone().cycle().skip(skipped).take(ports.len());
    let port = candidates.find(|&port| check_free(port).is_ok());
    port.with_context(|| format!("no port from {} to {} is free", ports.start(), ports.end()))
}

fn check_free(port: u16) -> Result<u16> {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
        Ok(_) => Ok(port),
        Err(error) => bail!("cannot use port {port}: {error}; choose another with --master-port"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_split_as_torchrun_splits_them() {
        let split = |endpoint| split_endpoint(endpoint).unwrap();
        assert_eq!(split("node1"), ("node1".into(), None));
        assert_eq!(split("node1:80"), ("node1".into(), Some(80)));
        assert_eq!(split("::1"), ("::1".into(), None));
        assert_eq!(split("[::1]"), ("::1".into(), None));
        assert_eq!(split("[::1]:80"), ("::1".into(), Some(80)));
        assert!(split_endpoint("node1:http").is_err());
    }
}
