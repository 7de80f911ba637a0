//! How ranks that know only where rank 0 is come to be connected to each other.
//!
//! 1. Each registers with rank 0, which checks that they agree and tells them the [`Layout`].
//! 2. Each listens, on loopback if the layout has one host, and they exchange addresses.
//! 3. Each opens a control connection to every other, and they exchange the outcome. Within a host,
//!    those connections then move to Unix sockets.
//!
//! A failure at any step reaches all ranks, so either all of them have a job or none has.

#[cfg(unix)]
mod local;
mod meeting;
mod place;
mod reception;
mod registration;
mod venue;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use burnring_core::{CommResult, Rank};
use burnring_tcp::{Address, Credentials, Endpoint, Heartbeat, Network, Purpose};

pub use meeting::fuzz_rendezvous_stream;
pub use place::{Place, Reception};
pub(crate) use registration::Layout;
use venue::Listening;
pub use venue::{DEFAULT_PORT, QUIET_PORTS};
pub(crate) use venue::{Venue, is_this_host};

use crate::Resolved;
use crate::errors::startup;
use crate::mesh::{Connection, Liveness};

/// A rank that is connected to all the others.
pub(crate) struct Connected {
    pub(crate) layout: Layout,
    pub(crate) endpoint: Arc<Endpoint>,
    /// Where other hosts find each rank.
    pub(crate) addresses: Arc<[Address]>,
    /// Where this rank does.
    pub(crate) routes: Arc<[Address]>,
    pub(crate) local_address: IpAddr,
    pub(crate) connections: HashMap<Rank, Connection>,
}

/// Where the ranks meet.
pub(crate) enum InitMethod {
    /// At the master address.
    Master,
    /// At the first of these, which are the addresses of all ranks.
    Fixed(Vec<Address>),
    /// At a place where rank 0, which brings the reception, listens already. Each step has this long.
    Agreed(Place, Option<Reception>, Duration),
}

pub(crate) async fn connect(settings: &Resolved, method: InitMethod) -> CommResult<Connected> {
    let settings = &match method {
        InitMethod::Agreed(.., connect_timeout) => Resolved { connect_timeout, ..settings.clone() },
        _ => settings.clone(),
    };
    let Resolved { rank, connect_timeout, heartbeat_timeout, encryption, .. } = *settings;
    let (venue, fixed, opened) = match method {
        InitMethod::Fixed(given) => {
            let (venue, listener, addresses) = Venue::among(&given, settings).await?;
            (venue, Some((listener, addresses)), None)
        }
        InitMethod::Master => (Venue::of_master(settings).await?, None, None),
        InitMethod::Agreed(place, reception, _) => (place.into(), None, reception),
    };
    let (mut meeting, layout) = match (rank, &fixed) {
        (0, Some((listener, _))) => reception::receive(listener, &venue, settings).await?,
        (0, None) => {
            let listener = opened.map_or_else(|| venue.listen(), |it| Ok(it.listener))?;
            reception::receive(&listener, &venue, settings).await?
        }
        _ => reception::register(&venue, settings).await?,
    };

    let route = meeting.local_ip();
    let (listener, given) = fixed.unzip();
    let listening = match listener {
        Some(listener) => Ok((listener.address().into(), listener)),
        None => venue::listen_as_rank(settings, &layout, route),
    };
    let opened = listening.and_then(|(address, listener)| {
        let credentials = Credentials { key: layout.key.clone(), job: layout.job, rank };
        let interval = Liveness::beat_interval(layout.heartbeat_timeout);
        let heartbeat = Heartbeat { interval, timeout: heartbeat_timeout };
        let network = Network { hosts: layout.hosts.clone(), encryption, heartbeat };
        let endpoint = Endpoint::open(&listener, credentials, network)
            .map_err(|error| startup(format!("rank {rank} cannot listen: {error}")))?;
        Ok((Listening::new(address, &listener), endpoint, listener.address().ip()))
    });
    #[cfg(unix)]
    let mut local = local::LocalSockets::listen(&layout, rank);
    // Given addresses need no exchange, but this also tells each rank that all others are serving.
    let address = opened.clone().map(|(address, ..)| address);
    let all = meeting.exchange(async { address }).await?;
    let (addresses, routes): (Arc<[Address]>, Arc<[Address]>) = match given {
        Some(given) => (given.clone().into(), given.into()),
        None => {
            let route = |(it, host): (&Listening, &usize)| match *host == layout.hosts[rank] {
                true => it.own.clone(),
                false => it.advertised.clone(),
            };
            let advertised = all.iter().map(|it| it.advertised.clone());
            (advertised.collect(), all.iter().zip(&layout.hosts).map(route).collect())
        }
    };
    let (_, endpoint, bound) = opened?;

    let mut streams = HashMap::new();
    let peers = routes.iter().cloned().enumerate().filter(|(peer, _)| *peer != rank);
    let meshing = endpoint.connect(peers, Purpose::Control, connect_timeout, &mut streams);
    meeting.exchange(meshing).await?;
    let control = |(peer, stream)| {
        (peer, Connection::Tcp(Box::new(endpoint.control(peer, &routes[peer], stream))))
    };
    let connections = streams.into_iter().map(control).collect();
    #[cfg(unix)]
    let connections = {
        let ready = meeting.exchange(async { Ok(local.call().await) }).await?;
        local.replace(&ready, connections).map_err(|error| {
            startup(format!("rank {rank} cannot accept the other ranks of its host: {error}"))
        })?
    };
    // Ranks on other systems take that step too.
    #[cfg(not(unix))]
    meeting.exchange(async { Ok(false) }).await?;

    let local_address = if bound.is_unspecified() { layout.outward(route) } else { bound };
    Ok(Connected { layout, endpoint, addresses, routes, local_address, connections })
}
