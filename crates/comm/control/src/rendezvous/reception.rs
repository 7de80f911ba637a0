//! The first step of the rendezvous, in which ranks arrive at rank 0 in any order.

use std::time::Duration;

use burnring_core::{CommError, CommResult, Rank, RankList};
use burnring_tcp::{
    Address, Call, Channel, Credentials, Listener, Patience, Purpose, Secured, dial,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::Layout;
use super::meeting::{Meeting, Message};
use super::registration::Registration;
use super::venue::Venue;
use crate::errors::startup;
use crate::{Resolved, frame};

/// How long rank 0 stays after a failure, to tell ranks that are still on their way.
const LATECOMERS: Duration = Duration::from_secs(2);

/// How long a caller that has passed the handshake may take to register.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);

/// How much later each further port of a venue is tried. Rank 0 nearly always gets the first.
const PORT_STAGGER: Duration = Duration::from_millis(300);

/// Rank 0's side: waits until every rank has registered, and tells them the layout.
pub(super) async fn receive(
    listener: &Listener,
    venue: &Venue,
    settings: &Resolved,
) -> CommResult<(Meeting, Layout)> {
    let Resolved { world_size, connect_timeout, .. } = *settings;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let admit = move |call, stream| drop(tokio::spawn(introduce(call, stream, arrived.clone())));
    let acceptor = listener
        .serve(credentials(venue, settings), world_size, admit)
        .map_err(|error| startup(format!("rank 0 cannot listen: {error}")))?;

    let mut meeting = Meeting::new(settings);
    let mut present = vec![None; world_size];
    present[0] = Some(Registration::new(settings));
    let deadline = Instant::now() + connect_timeout;
    let absent = |present: &[Option<Registration>]| {
        let missing: Vec<_> = (0..world_size).filter(|&rank| present[rank].is_none()).collect();
        let advice = acceptor.last_refusal().unwrap_or_else(|| advice(venue, settings).to_owned());
        let (list, address) = (RankList(&missing), Address::from(listener.address()));
        let message = format!(
            "{list} of {world_size} did not reach rank 0 at {address} within the connect timeout; \
             {advice}"
        );
        startup(message).about(missing)
    };
    let failure = loop {
        if present.iter().all(Option::is_some) {
            acceptor.stop().await;
            let all: Vec<_> = present.into_iter().flatten().collect();
            let layout = Layout::new(&all, |rank| meeting.local_ip_towards(rank))?;
            meeting.tell_all(&Message::Value(&layout)).await;
            return Ok((meeting, layout));
        }
        tokio::select! {
            biased;
            (rank, heard) = meeting.next::<()>() => match heard {
                Ok(Message::OutOfTime) => break absent(&present),
                // It may be started again before the time is up.
                _ => {
                    meeting.dismiss(rank).await;
                    present[rank] = None;
                }
            },
            Some((rank, registration, mut stream)) = arrivals.recv() => {
                if let Err(error) = Registration::check(&present, rank, &registration) {
                    turn_away(&mut stream, &error).await;
                    if let Some(place) = present.get_mut(rank) {
                        *place = Some(registration);
                    }
                    break error;
                }
                present[rank] = Some(registration);
                meeting.seat(rank, stream);
            }
            () = sleep_until(deadline) => break absent(&present),
        }
    };

    meeting.tell_all(&Message::<()>::Failed(failure.clone())).await;
    let leave = deadline.min(Instant::now() + LATECOMERS);
    while present.iter().any(Option::is_none)
        && let Ok(Some((rank, registration, mut stream))) = timeout_at(leave, arrivals.recv()).await
    {
        turn_away(&mut stream, &failure).await;
        if let Some(place) = present.get_mut(rank) {
            *place = Some(registration);
        }
    }
    Err(failure)
}

/// Any other rank's side: finds rank 0, registers, and waits for the layout.
pub(super) async fn register(venue: &Venue, settings: &Resolved) -> CommResult<(Meeting, Layout)> {
    let deadline = Instant::now() + settings.connect_timeout;
    let mut meeting = Meeting::new(settings);
    meeting.seat(0, find_rank_0(venue, settings).await?);
    let registration = std::future::ready(Ok(Registration::new(settings)));
    let layout: Layout = meeting.submit(registration, deadline).await?;
    if layout.hosts.len() != settings.world_size {
        return Err(startup("rank 0 described a job of another size").about([0]));
    }
    Ok((meeting, layout))
}

async fn find_rank_0(venue: &Venue, settings: &Resolved) -> CommResult<Channel> {
    let patience = Patience { timeout: settings.connect_timeout, peer_is_up: false };
    let mut further = JoinSet::new();
    let call = |port| {
        let (me, address) =
            (credentials(venue, settings), Address { host: venue.host.clone(), port });
        async move { dial(&me, 0, &address, Purpose::Rendezvous, patience).await.map(Channel::from) }
    };
    for (index, &port) in (0..).zip(&venue.ports).skip(1) {
        let call = call(port);
        further.spawn(async move {
            sleep(PORT_STAGGER * index).await;
            call.await
        });
    }
    tokio::select! {
        outcome = call(venue.ports[0]) => outcome,
        Some(Ok(outcome)) = further.join_next() => outcome,
    }
}

async fn introduce(
    call: Call,
    caller: Secured,
    arrived: mpsc::UnboundedSender<(Rank, Registration, Channel)>,
) {
    let mut stream = Channel::from(caller);
    if call.purpose == Purpose::Rendezvous
        && let Ok(Ok(body)) = timeout(REGISTRATION_TIMEOUT, frame::read(&mut stream)).await
        && let Ok(Message::Value(registration)) = frame::decode(&body)
    {
        let _ = arrived.send((call.from, registration, stream));
    }
}

async fn turn_away(stream: &mut Channel, error: &CommError) {
    let frame = frame::encode(&Message::<()>::Failed(error.clone()));
    let _ = frame::write(stream, &frame).await;
}

fn credentials(venue: &Venue, settings: &Resolved) -> Credentials {
    Credentials { key: settings.key.clone(), job: venue.id, rank: settings.rank }
}

fn advice(venue: &Venue, settings: &Resolved) -> &'static str {
    if venue.ip.is_loopback() && settings.one_host != Some(true) {
        "check that all ranks were started; those on other hosts need BURNRING_TOKEN and an \
         address for rank 0 that is not loopback"
    } else {
        "check that all ranks were started, or raise BURNRING_CONNECT_TIMEOUT"
    }
}
