//! The networks that teams run on.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::OsStr;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
use serde::Serialize;

use super::case::Link;
use crate::Hosts;

/// What the sockets of a team start with. burnring chooses the last for its own loopback links; a
/// peer has no option for it, so it gets a namespace in which that is the default.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum TcpDefaults {
    System,
    Reno,
    RenoWithShortQueue,
}

/// The networks of one stage.
pub(super) struct Networks {
    link: Link,
    made: BTreeMap<TcpDefaults, Network>,
    /// Why there are no namespaces, if there are none.
    refusal: Option<anyhow::Error>,
}

pub(super) enum Network {
    /// The loopback of this machine.
    Own,
    /// The loopback of one namespace.
    Private(Hosts),
    /// A namespace for each rank.
    Switched(Hosts),
}

impl Networks {
    pub(super) fn new(link: Link, ranks: usize) -> Result<Self> {
        let (network, refusal) = match link {
            Link::Shm => (Network::Own, None),
            Link::Tcp => match Hosts::new(1) {
                Ok(host) => (Network::Private(host), None),
                Err(refusal) => (Network::Own, Some(refusal)),
            },
            Link::Gigabit => {
                let hosts = Hosts::new(ranks)?;
                hosts.limit_rate(Link::GIGABIT_BITS_PER_SECOND)?;
                (Network::Switched(hosts), None)
            }
        };
        Ok(Self { link, made: BTreeMap::from([(TcpDefaults::System, network)]), refusal })
    }

    pub(super) fn shortfall(&self) -> Option<String> {
        let (link, refusal) = (self.link, self.refusal.as_ref()?);
        Some(format!("the peers' setups with Reno on {link}, which may be their best: {refusal:#}"))
    }

    /// On a link with a limit, all contenders keep the system's choices.
    pub(super) fn can_set_defaults(&self) -> bool {
        self.link == Link::Tcp && self.refusal.is_none()
    }

    pub(super) fn with(&mut self, defaults: TcpDefaults) -> Result<&Network> {
        let vacancy = match self.made.entry(defaults) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let host = Hosts::new(1)?;
        host.set_ipv4_option("tcp_congestion_control", "reno")?;
        if defaults == TcpDefaults::RenoWithShortQueue {
            host.set_ipv4_option("tcp_notsent_lowat", "131072")?;
        }
        Ok(vacancy.insert(Network::Private(host)))
    }
}

impl Network {
    /// A command that runs where `rank` does.
    pub(super) fn command(&self, rank: usize, program: impl AsRef<OsStr>) -> Command {
        match self {
            Self::Own => Command::new(program),
            Self::Private(host) => host.command(0, program),
            Self::Switched(hosts) => hosts.command(rank, program),
        }
    }

    pub(super) fn interface(&self) -> &'static str {
        if matches!(self, Self::Switched(_)) { "eth0" } else { "lo" }
    }

    /// Rank 0's address, and a port for the ranks to meet at.
    pub(super) fn meeting_place(&self) -> Result<(Ipv4Addr, u16)> {
        // Below the ports that the system hands out, and used by no earlier team.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
        Ok(match self {
            Self::Own => {
                let listener = TcpListener::bind("127.0.0.1:0").context("no port is free")?;
                (Ipv4Addr::LOCALHOST, listener.local_addr()?.port())
            }
            Self::Private(_) => (Ipv4Addr::LOCALHOST, NEXT_PORT.fetch_add(1, Ordering::Relaxed)),
            Self::Switched(_) => (Hosts::address(0), NEXT_PORT.fetch_add(1, Ordering::Relaxed)),
        })
    }
}
