//! The handshake of ranks that share a host but no memory: all send to one *hub*, which answers each.
//!
//! On loopback a message takes no time but that of the cores, so what counts is how many there are in
//! all. This has 2(n-1), the fewest after which every rank has heard from every other. The hub adds up
//! or passes on the blocks of an eager call, and all that go one way are frames of one message.

use std::collections::HashMap;
use std::ops::Range;

use super::Block::{Input, Output};
use super::{Block, Collective, Mode, Phase, PhaseBuilder, Place};
use crate::{Rank, WorldSize};

const HUB: Rank = 0;

/// One rank's steps. The messages are listed by the rank at their other end.
struct Steps {
    copies: Vec<(Block, Place)>,
    sent: Vec<Vec<Place>>,
    received: Vec<Vec<(Place, Mode)>>,
}

pub(super) fn handshake(collective: Collective, rank: Rank, size: WorldSize) -> Phase {
    let (sent, received) = (vec![Vec::new(); size], vec![Vec::new(); size]);
    let mut steps = Steps { copies: Vec::new(), sent, received };
    match collective {
        Collective::Barrier => {}
        Collective::AllReduce => steps.sum(rank, |_| Output(0), 0..size),
        Collective::Reduce(root) => {
            steps.sum(rank, |from| if from == root { Output(0) } else { Input(0) }, root..root + 1);
        }
        Collective::ReduceScatter => {
            (0..size).for_each(|to| steps.sum(rank, |_| Input(to), to..to + 1))
        }
        Collective::Broadcast(root) => {
            steps.moves(rank, |from, to| (from == root && to != root).then_some([Output(0); 2]));
        }
        Collective::AllGather => steps.moves(rank, |from, _| Some([Input(0), Output(from)])),
        Collective::AllToAll => steps.moves(rank, |from, to| Some([Input(to), Output(from)])),
        Collective::Gather(root) => {
            steps.moves(rank, |from, to| (to == root).then_some([Input(0), Output(from)]));
        }
        Collective::Scatter(root) => {
            steps.moves(rank, |from, to| (from == root).then_some([Input(to), Output(0)]));
        }
    }
    steps.into_phase(rank)
}

impl Steps {
    /// Adds up each rank's `term`, into output 0 of the `receivers`.
    fn sum(&mut self, rank: Rank, term: impl Fn(Rank) -> Block, receivers: Range<Rank>) {
        if rank != HUB {
            self.sent[HUB].push(term(rank).into());
            self.received[HUB]
                .extend(receivers.contains(&rank).then_some((Output(0).into(), Mode::Copy)));
            return;
        }
        let sum = match receivers.start {
            HUB => Output(0).into(),
            receiver => Place::Scratch(receiver, term(HUB)),
        };
        self.copies.extend((sum != term(HUB).into()).then_some((term(HUB), sum)));
        self.received.iter_mut().for_each(|message| message.push((sum, Mode::Reduce)));
        receivers.for_each(|to| self.sent[to].push(sum));
    }

    /// Copies between the two blocks that `route` names for a sender and a receiver. A block with several
    /// receivers goes to the hub once.
    fn moves(&mut self, rank: Rank, route: impl Fn(Rank, Rank) -> Option<[Block; 2]>) {
        self.copies.extend(route(rank, rank).map(|[source, target]| (source, target.into())));
        let (size, mut on_hub) = (self.sent.len(), HashMap::new());
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        for (from, to) in pairs.filter(|(from, to)| from != to) {
            let Some([source, target]) = route(from, to) else { continue };
            let slot = on_hub.len();
            let place = *on_hub.entry((from, source)).or_insert_with(|| {
                let place = match (from, to) {
                    (HUB, _) => return source.into(),
                    (_, HUB) => target.into(),
                    _ => Place::Relayed(slot),
                };
                self.add(rank, [from, HUB], [source.into(), place]);
                place
            });
            if to != HUB {
                self.add(rank, [HUB, to], [place, target.into()]);
            }
        }
    }

    /// Notes a frame, if `rank` is at either end.
    fn add(&mut self, rank: Rank, [from, to]: [Rank; 2], [source, target]: [Place; 2]) {
        self.sent[to].extend((rank == from).then_some(source));
        self.received[from].extend((rank == to).then_some((target, Mode::Copy)));
    }

    fn into_phase(self, rank: Rank) -> Phase {
        let mut phase = PhaseBuilder::default();
        self.copies.into_iter().for_each(|(from, into)| phase.local(from, into, Mode::Copy));
        if rank != HUB {
            phase.send_together(HUB, &self.sent[HUB]);
            phase.receive_together(HUB, &self.received[HUB]);
            return phase.finish();
        }
        (1..self.sent.len()).for_each(|from| phase.receive_together(from, &self.received[from]));
        (1..self.sent.len()).for_each(|to| phase.send_together(to, &self.sent[to]));
        // An answer says that all have been heard, whatever it carries.
        let mut phase = phase.finish();
        phase.sends.iter_mut().for_each(|send| send.after = phase.writes.len());
        phase
    }
}
