//! Where ranks listen. No socket faces the network unless the job may span hosts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use burnring_core::{CommError, CommResult, Rank};
use burnring_tcp::{Address, JobId, Listener, is_local};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Layout;
use crate::Resolved;
use crate::errors::{invalid, startup};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const EVERY_INTERFACE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// Where ranks meet that have been told no port. It is PyTorch's too.
pub const DEFAULT_PORT: u16 = 29500;

/// Where a meeting port is picked. These lie below the ports that systems give to outgoing
/// connections, one of which could take it just before rank 0 listens.
pub const QUIET_PORTS: std::ops::RangeInclusive<u16> = 20000..=29399;
const DERIVED_PORT_COUNT: usize = 8;

/// Where rank 0 receives the others.
#[derive(Debug)]
pub(crate) struct Venue {
    /// The host that the others call.
    pub(crate) host: String,
    /// Rank 0 takes the first that is free, and the others try them all.
    pub(crate) ports: Vec<u16>,
    /// Stands in for the job's id until there is one.
    pub(super) id: JobId,
    /// The address that rank 0 listens on.
    pub(crate) ip: IpAddr,
}

impl Venue {
    pub(crate) async fn of_master(settings: &Resolved) -> CommResult<Self> {
        let id = digest(settings.launch_id.as_deref().unwrap_or_default());
        let ports = match (settings.master_port, &settings.launch_id) {
            (Some(port), _) => vec![port],
            (None, Some(_)) => derived_ports(&id, settings),
            (None, None) => {
                vec![settings.port_range.as_ref().map_or(DEFAULT_PORT, |it| *it.start())]
            }
        };
        let host = match (&settings.master_host, settings.one_host) {
            (Some(host), _) => host.clone(),
            (None, Some(false)) => {
                return Err(invalid(
                    "the job runs on several hosts, but MASTER_ADDR is not set and the launcher does \
                     not tell where rank 0 is; set it to the name or address of rank 0's host",
                ));
            }
            (None, _) => LOOPBACK.to_string(),
        };
        let master = Address { host, port: ports[0] };
        let (host, ip) = if master.is_loopback() || settings.one_host == Some(true) {
            on_loopback(&master)
        } else if settings.may_span_hosts {
            reachable(&master, settings).await
        } else if settings.one_host.is_none() && is_this_host(&master).await {
            on_loopback(&master)
        } else {
            return Err(needs_token(&format!("rank 0 is at {}", master.host)));
        };
        Ok(Self { host, ports, id, ip })
    }

    /// For a job whose addresses are all given: its venue, this rank's listener, and the addresses
    /// to call, which are loopback if all are this host's.
    pub(super) async fn among(
        given: &[Address],
        settings: &Resolved,
    ) -> CommResult<(Self, Listener, Vec<Address>)> {
        let mut elsewhere = None;
        for (rank, address) in given.iter().enumerate() {
            if elsewhere.is_none() && !is_this_host(address).await {
                elsewhere = Some(format!("rank {rank} is at {address}"));
            }
        }
        let (mut addresses, mut ips) = (Vec::new(), Vec::new());
        for address in given {
            let (host, ip) = match &elsewhere {
                None => on_loopback(address),
                Some(reason) if !settings.may_span_hosts => return Err(needs_token(reason)),
                Some(_) => reachable(address, settings).await,
            };
            addresses.push(Address { host, port: address.port });
            ips.push(ip);
        }
        let rank = settings.rank;
        let listener =
            bind(rank, ips[rank], &[given[rank].port], "give this rank another address")?;
        let Address { host, port } = addresses[0].clone();
        let venue = Self { host, ports: vec![port], id: digest("addresses"), ip: ips[0] };
        Ok((venue, listener, addresses))
    }

    pub(super) fn listen(&self) -> CommResult<Listener> {
        let advice = "another job or a second rank 0 may hold it, so choose another MASTER_PORT";
        bind(0, self.ip, &self.ports, advice)
    }
}

/// Where a rank's peers find it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Listening {
    pub(super) advertised: Address,
    /// For those on its host, since a router that forwards a port may not do so from the inside.
    pub(super) own: Address,
}

impl Listening {
    pub(super) fn new(advertised: Address, listener: &Listener) -> Self {
        let mut own = listener.address();
        if own.ip().is_unspecified() {
            own.set_ip(LOOPBACK);
        }
        Self { advertised, own: own.into() }
    }
}

/// Opens the listener that a rank keeps for the whole job, and says where its peers find it.
///
/// `route` is this rank's end of its connection to rank 0.
pub(super) fn listen_as_rank(
    settings: &Resolved,
    layout: &Layout,
    route: IpAddr,
) -> CommResult<(Address, Listener)> {
    let (ip, host) = if layout.master_ip.is_none() {
        let ip = if route == Ipv6Addr::LOCALHOST { route } else { LOOPBACK };
        (ip, ip.to_string())
    } else if !settings.may_span_hosts {
        return Err(needs_token("the ranks are on several hosts"));
    } else if let Some(host) = &settings.advertised_host {
        (
            settings.interface.or(settings.advertised_own_ip()).unwrap_or(EVERY_INTERFACE),
            host.clone(),
        )
    } else {
        let ip = settings.interface.unwrap_or(layout.outward(route));
        (ip, ip.to_string())
    };
    let advice = "each rank of a host needs a port, so widen BURNRING_PORT_RANGE";
    let listener = bind(settings.rank, ip, &own_ports(settings), advice)?;
    let port = listener.address().port();
    Ok((Address { host, port }, listener))
}

/// The ports that this rank may take, in the order to try them.
pub(super) fn own_ports(settings: &Resolved) -> Vec<u16> {
    let mut ports: Vec<_> = match &settings.port_range {
        // Each rank starts at a different port, so that those of one host seldom collide.
        Some(range) => {
            range.clone().cycle().skip(settings.rank % range.len()).take(range.len()).collect()
        }
        None => vec![0],
    };
    // The same processes may meet there again, for a second job.
    ports.sort_by_key(|port| Some(*port) == settings.master_port);
    ports
}

/// For a process at `address` that only this host need reach: what to call it, and where it listens.
fn on_loopback(address: &Address) -> (String, IpAddr) {
    let ip = address.ip().filter(IpAddr::is_loopback).unwrap_or(LOOPBACK);
    (ip.to_string(), ip)
}

/// The same, for one that other hosts must reach.
async fn reachable(address: &Address, settings: &Resolved) -> (String, IpAddr) {
    let own = address.ip().filter(|ip| is_local(*ip));
    match settings.interface {
        // On its own host the name may stand for 127.0.1.1 or another card, where nobody listens.
        Some(ip) if address.ip().is_none() && is_this_host(address).await => (ip.to_string(), ip),
        interface => (address.host.clone(), interface.or(own).unwrap_or(EVERY_INTERFACE)),
    }
}

/// A name that also has an address beyond loopback is judged by that one.
pub(crate) async fn is_this_host(address: &Address) -> bool {
    if address.is_loopback() {
        return true;
    }
    let Ok(found) = address.resolve().await else { return false };
    let is_inward = |ip: &IpAddr| ip.is_loopback() || ip.is_unspecified();
    let mut outward = found.iter().map(|it| it.ip()).filter(|ip| !is_inward(ip)).peekable();
    outward.peek().is_none() || outward.any(is_local)
}

pub(super) fn bind(rank: Rank, ip: IpAddr, ports: &[u16], advice: &str) -> CommResult<Listener> {
    Listener::bind(ip, ports.iter().copied()).map_err(|error| {
        let place = match (ports.iter().min(), ports.iter().max()) {
            (Some(low), Some(high)) if low < high => format!("ports {low}-{high} of {ip}"),
            _ => format!("port {} of {ip}", ports[0]),
        };
        startup(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!("rank {rank} cannot listen on {place}: already in use; {advice}")
            }
            _ => format!("rank {rank} cannot listen on {place}: {error}"),
        })
    })
}

fn needs_token(reason: &str) -> CommError {
    invalid(format!(
        "{reason}, and a job on several hosts needs a token: give every rank the same \
         BURNRING_TOKEN, or set BURNRING_INSECURE=1 on a network that you trust"
    ))
}

fn digest(text: &str) -> JobId {
    *Sha256::digest(text).first_chunk().expect("a digest is longer than an id")
}

/// Ports that every rank of a launch can work out, and that another launch is unlikely to share.
fn derived_ports(id: &JobId, settings: &Resolved) -> Vec<u16> {
    let range = settings.port_range.clone().unwrap_or(QUIET_PORTS);
    let offset = usize::from(u16::from_le_bytes([id[0], id[1]])) % range.len();
    range.clone().cycle().skip(offset).take(DERIVED_PORT_COUNT.min(range.len())).collect()
}
