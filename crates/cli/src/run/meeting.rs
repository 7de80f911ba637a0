//! Where the ranks meet, and which of the job's hosts this is.
//!
//! A job on one host ignores any `NODE_RANK`, `MASTER_ADDR`, `MASTER_PORT`, `BURNRING_TOKEN` and
//! `BURNRING_JOIN` that the launcher inherits, so that two jobs never mix. `--master-port 0` picks
//! a free port. With a port range, a free port lies in it, and its first port replaces 29500.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burnring_control::{DEFAULT_PORT, QUIET_PORTS, Resolved};
use burnring_tcp::Address;

use super::Options;
use super::options::variable;

pub(super) struct Meeting {
    pub(super) node: usize,
    pub(super) host: String,
    pub(super) port: u16,
}

impl Meeting {
    pub(super) fn new(options: &Options, settings: &Resolved) -> Result<Self> {
        let node = node(options)?;
        let master = options.torchrun.rdzv_endpoint.clone().or(options.master_addr.clone());
        let ports = settings.port_range.clone();

        // One host's job takes nothing from variables, which may be left from another job.
        let alone = options.nnodes() == 1;
        let master = if alone { master } else { master.or_else(|| variable("MASTER_ADDR")) };
        let (host, port) = master.as_deref().map(split).transpose()?.unzip();
        let port = port.flatten().or(options.master_port);
        let (host, port) = if alone {
            (Ipv4Addr::LOCALHOST.to_string(), port.unwrap_or(0))
        } else {
            // "Every interface" is no address that another host could call.
            let is_any = |host: &String| host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
            let host = match host.filter(|host| !is_any(host)) {
                Some(host) => host,
                None if node == 0 => own_address(settings)?.to_string(),
                None => bail!("node {node} needs --master-addr: node 0 prints it when it starts"),
            };
            let default = ports.as_ref().map_or(DEFAULT_PORT, |ports| *ports.start());
            (host, or_variable(port, "MASTER_PORT")?.unwrap_or(default))
        };
        let port = match (node, port) {
            (0, 0) => free_port(ports.unwrap_or(QUIET_PORTS))?,
            (0, port) => check_free(port)?,
            (_, 0) => bail!("node {node} needs node 0's port as --master-port, not 0"),
            (_, port) => port,
        };
        Ok(Self { node, host, port })
    }
}

fn split(master: &str) -> Result<(String, Option<u16>)> {
    // torchrun's way to ask for a free port.
    let (address, any_port) = master.strip_suffix(":0").map_or((master, None), |it| (it, Some(0)));
    let (host, port) = Address::split(address)
        .map_err(|why| anyhow!("cannot use {master:?} as the master's address: {why}"))?;
    Ok((host, port.or(any_port)))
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
    let hosts = options.nnodes();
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

fn own_address(settings: &Resolved) -> Result<IpAddr> {
    let all = burnring_tcp::interfaces().context("cannot list the network interfaces")?;
    let likeliest = all.iter().map(|interface| interface.address).find(|ip| !ip.is_loopback());
    let address = settings.interface.or(likeliest);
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
