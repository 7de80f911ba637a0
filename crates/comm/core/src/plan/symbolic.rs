//! Runs every rank's plan on symbols, with no bytes and no network.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::LinkCost;

/// Stands for a value by two hashes of the inputs in it. `inputs` is the same for the same multiset,
/// and `order` also tells apart how they were bracketed.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Symbol {
    inputs: u64,
    order: u64,
}

fn scramble(value: u64) -> u64 {
    let value = (value ^ (value >> 31)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ (value >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

impl Symbol {
    fn input(rank: Rank, block: usize) -> Self {
        let hash = scramble(scramble(rank as u64) ^ block as u64);
        Self { inputs: hash, order: hash }
    }

    /// Commutative and not associative, like the kernels.
    fn reduce(self, other: Self) -> Self {
        let order = scramble(self.order.wrapping_add(other.order));
        Self { inputs: self.inputs.wrapping_add(other.inputs), order }
    }

    fn sum(size: usize, block: usize) -> u64 {
        (0..size).fold(0, |sum, rank| Self::input(rank, block).inputs.wrapping_add(sum))
    }
}

/// One rank's memory. An input, or an output that is used in place, starts as its own symbol.
struct Memory {
    rank: Rank,
    values: HashMap<Place, Symbol>,
}

impl Memory {
    fn read(&self, place: Place) -> Option<Symbol> {
        let unwritten = || match place {
            Place::Nothing => None,
            Place::Block(Block::Input(index) | Block::Part(index)) => {
                Some(Symbol::input(self.rank, index))
            }
            Place::Block(Block::Output(index)) => Some(Symbol::input(self.rank, index)),
            Place::Scratch(..) | Place::Relayed(_) => {
                panic!("rank {} reads scratch that it never wrote", self.rank)
            }
        };
        self.values.get(&place.memory()).copied().or_else(unwritten)
    }

    fn write(&mut self, write: &Write, value: Option<Symbol>) {
        assert!(!matches!(write.into, Place::Block(Block::Input(_))), "an input is overwritten");
        assert_eq!(write.into == Place::Nothing, value.is_none(), "the two ends differ in length");
        let Some(value) = value else { return };
        let value = match write.mode {
            Mode::Copy => value,
            Mode::Reduce => self.read(write.into).unwrap().reduce(value),
        };
        self.values.insert(write.into.memory(), value);
    }
}

/// A value, the ranks that its sender had heard from, and whether its message goes on.
type Frame = (Option<Symbol>, Vec<u64>, bool);

/// Runs one phase of all ranks. With `buffered`, as in the handshake, a send is copied and never
/// waits. Without, it is done only when its receiver takes it: the smallest buffers there can be.
///
/// Returns for each rank the set of those that it heard from, directly or not.
fn run(phases: &[&Phase], memories: &mut [Memory], buffered: bool) -> Vec<Vec<u64>> {
    let size = phases.len();
    let (mut sent, mut written) = (vec![0; size], vec![0; size]);
    let mut heard = vec![vec![0_u64; size.div_ceil(64)]; size];
    (0..size).for_each(|rank| heard[rank][rank / 64] = 1 << (rank % 64));
    let mut in_flight: HashMap<_, VecDeque<Frame>> = HashMap::new();
    let mut runnable: Vec<Rank> = (0..size).collect();

    while let Some(rank) = runnable.pop() {
        let ready_send = |rank: Rank, sent: &[usize], written: &[usize]| {
            phases[rank].sends.get(sent[rank]).filter(|send| send.after <= written[rank]).copied()
        };
        loop {
            if let Some(send) = ready_send(rank, &sent, &written).filter(|_| buffered) {
                let message =
                    (memories[rank].read(send.from), heard[rank].clone(), send.is_continued);
                in_flight.entry((rank, send.to)).or_default().push_back(message);
                sent[rank] += 1;
                runnable.push(send.to);
                continue;
            }
            let next = phases[rank].writes.get(written[rank]);
            let Some(write) = next.filter(|write| write.after <= sent[rank]) else { break };
            let value = match write.from {
                Source::Local(place) => memories[rank].read(place),
                Source::Peer(peer) if buffered => {
                    let queue = in_flight.entry((peer, rank)).or_default();
                    let Some((value, news, is_continued)) = queue.pop_front() else { break };
                    assert_eq!(is_continued, write.is_continued, "the two ends differ in frames");
                    heard[rank].iter_mut().zip(news).for_each(|(known, new)| *known |= new);
                    value
                }
                Source::Peer(peer) => {
                    let offer = ready_send(peer, &sent, &written).filter(|send| send.to == rank);
                    let Some(send) = offer else { break };
                    sent[peer] += 1;
                    runnable.push(peer);
                    memories[peer].read(send.from)
                }
            };
            memories[rank].write(write, value);
            written[rank] += 1;
        }
        if let Some(send) = ready_send(rank, &sent, &written) {
            let next = phases[send.to].writes.get(written[send.to]);
            if next.is_some_and(|w| w.from == Source::Peer(rank) && w.after <= sent[send.to]) {
                runnable.push(send.to);
            }
        }
    }
    for (rank, phase) in phases.iter().enumerate() {
        let done = (sent[rank], written[rank]);
        assert_eq!(done, (phase.sends.len(), phase.writes.len()), "rank {rank} is deadlocked");
    }
    assert!(in_flight.values().all(VecDeque::is_empty), "a message is never received");
    heard
}

/// A send that is not marked as overwritten may be lent, and so must stay as it is to the end.
fn check_lending(body: &Phase) {
    for send in &body.sends {
        let later = &body.writes[send.after..];
        let is_overwritten = later.iter().any(|write| write.into.memory() == send.from.memory());
        assert_eq!(send.is_overwritten, is_overwritten, "{send:?}");
    }
}

/// The messages of a handshake, which must not depend on the call.
fn pattern(handshake: &Phase) -> (Vec<Rank>, Vec<Rank>) {
    let mut to: Vec<_> =
        handshake.sends.iter().filter(|it| !it.is_continued).map(|send| send.to).collect();
    let peers = handshake.writes.iter().filter_map(|write| match write.from {
        Source::Peer(peer) if !write.is_continued => Some(peer),
        _ => None,
    });
    let mut from: Vec<_> = peers.collect();
    to.sort_unstable();
    from.sort_unstable();
    (to, from)
}

fn check(collective: Collective, algorithm: Algorithm, topology: &Topology, plans: &[Plan]) {
    let size = topology.size();
    let mut memories: Vec<_> =
        (0..size).map(|rank| Memory { rank, values: HashMap::new() }).collect();

    let handshakes: Vec<_> = plans.iter().map(|plan| &plan.handshake).collect();
    for (rank, heard) in run(&handshakes, &mut memories, true).iter().enumerate() {
        assert_eq!(heard.iter().map(|bits| bits.count_ones() as usize).sum::<usize>(), size);
        assert_eq!(pattern(handshakes[rank]), pattern(&handshake::barrier(topology, rank)));
    }
    // A body for the blocks that are not eager is the direct one, which is checked by itself.
    if algorithm != Algorithm::Eager {
        let bodies: Vec<_> = plans.iter().map(|plan| &plan.body).collect();
        run(&bodies, &mut memories, false);
        if size <= 32 {
            bodies.into_iter().for_each(check_lending);
        }
    }

    let at = |rank: Rank, block: Block| memories[rank].read(block.into()).unwrap();
    let sums: Vec<u64> = (0..size).map(|block| Symbol::sum(size, block)).collect();
    let pairs = || (0..size).flat_map(|rank| (0..size).map(move |other| (rank, other)));
    use Block::{Output, Part};
    let right = match collective {
        Collective::Barrier => true,
        Collective::AllReduce if algorithm == Algorithm::Eager => (0..size).all(|rank| {
            at(rank, Output(0)).inputs == sums[0] && at(rank, Output(0)) == at(0, Output(0))
        }),
        Collective::AllReduce => pairs().all(|(rank, part)| {
            at(rank, Part(part)).inputs == sums[part] && at(rank, Part(part)) == at(0, Part(part))
        }),
        Collective::Broadcast(root) => {
            (0..size).all(|rank| at(rank, Output(0)) == Symbol::input(root, 0))
        }
        Collective::Reduce(root) => at(root, Output(0)).inputs == sums[0],
        Collective::ReduceScatter => (0..size).all(|rank| at(rank, Output(0)).inputs == sums[rank]),
        Collective::AllGather => {
            pairs().all(|(rank, from)| at(rank, Output(from)) == Symbol::input(from, 0))
        }
        Collective::Gather(root) => {
            (0..size).all(|from| at(root, Output(from)) == Symbol::input(from, 0))
        }
        Collective::Scatter(root) => {
            (0..size).all(|rank| at(rank, Output(0)) == Symbol::input(root, rank))
        }
        Collective::AllToAll => {
            pairs().all(|(rank, from)| at(rank, Output(from)) == Symbol::input(from, rank))
        }
    };
    assert!(right, "{collective:?} by {algorithm:?} is wrong on {size} ranks");
}

fn plans(collective: Collective, algorithm: Algorithm, topology: &Topology) -> Vec<Plan> {
    (0..topology.size()).map(|rank| Plan::new(collective, algorithm, topology, rank)).collect()
}

fn check_every_plan(size: usize) {
    // Hosts that take turns make a rank's place in the ring differ from its number.
    let scattered: Vec<usize> = (0..size).map(|rank| rank % 3).collect();
    let mut topologies = vec![
        Topology::new(&vec![0; size], LinkCost::MEMORY),
        Topology::new(&scattered, LinkCost::SOCKET),
    ];
    topologies
        .extend(Some(Topology::new(&vec![0; size], LinkCost::SOCKET)).filter(Topology::has_hub));
    let mut collectives = vec![
        Collective::Barrier,
        Collective::AllReduce,
        Collective::AllGather,
        Collective::ReduceScatter,
        Collective::AllToAll,
    ];
    let roots = if size <= 9 { (0..size).collect() } else { vec![0, size / 2, size - 1] };
    for root in roots {
        use Collective::{Broadcast, Gather, Reduce, Scatter};
        collectives.extend([Broadcast(root), Reduce(root), Gather(root), Scatter(root)]);
    }
    for topology in &topologies {
        for &collective in &collectives {
            for algorithm in
                Algorithm::ALL.into_iter().filter(|it| topology.can_run(collective, *it, 0))
            {
                check(collective, algorithm, topology, &plans(collective, algorithm, topology));
            }
        }
    }
}

#[test]
fn every_plan_is_right_on_1_to_64_ranks() {
    (1..=64).for_each(check_every_plan);
}

#[test]
fn every_plan_is_right_on_255_256_and_1024_ranks() {
    [255, 256, 1024].into_iter().for_each(check_every_plan);
}

fn check_spoiled_ring(spoil: impl Fn(&mut Phase)) {
    let topology = Topology::new(&[0, 1, 2], LinkCost::SOCKET);
    let mut plans = plans(Collective::AllReduce, Algorithm::Ring, &topology);
    plans.iter_mut().for_each(|plan| spoil(&mut plan.body));
    check(Collective::AllReduce, Algorithm::Ring, &topology, &plans);
}

#[test]
#[should_panic(expected = "is wrong")]
fn an_input_counted_twice_is_caught() {
    check_spoiled_ring(|body| body.writes[2].mode = Mode::Reduce);
}

#[test]
#[should_panic(expected = "deadlocked")]
fn a_plan_that_needs_buffers_is_caught() {
    check_spoiled_ring(|body| body.writes[0].after = 1);
}

#[test]
fn an_all_reduce_lends_only_its_sums() {
    let sends = direct::all_reduce(0, 3).sends;
    let lent = sends.iter().filter(|send| !send.is_overwritten).map(|send| send.from);
    assert_eq!(Vec::from_iter(lent), [Place::Block(Block::Part(0)); 2]);
}
