//! The state machines on links that hold a few bytes, with one thread playing every rank.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};

use burn_std::DType;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;
use crate::plan::{Algorithm, Collective, Plan, Topology};
use crate::{Link, LinkCost, Rank, ReduceOp, Reduction};

type Pipe = Arc<Mutex<VecDeque<u8>>>;

struct PipeLink {
    outgoing: Pipe,
    incoming: Pipe,
    capacity: usize,
    shown: Vec<u8>,
    cost: LinkCost,
}

impl Link for PipeLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut pipe = self.outgoing.lock().unwrap();
        let count = parts[0].len().min(self.capacity.saturating_sub(pipe.len()));
        pipe.extend(&parts[0][..count]);
        if count == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        self.shown = self.incoming.lock().unwrap().iter().copied().take(4096).collect();
        if self.shown.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(&self.shown) }
    }

    fn consume(&mut self, count: usize) {
        self.incoming.lock().unwrap().drain(..count);
    }

    fn cost(&self) -> LinkCost {
        self.cost
    }
}

/// Returns each rank's links, and the pipes by sender and receiver.
fn network(size: usize, capacity: usize) -> (Vec<Links>, Vec<Vec<Pipe>>) {
    network_of(LinkCost::SOCKET, size, capacity)
}

fn network_of(cost: LinkCost, size: usize, capacity: usize) -> (Vec<Links>, Vec<Vec<Pipe>>) {
    let row = |_| (0..size).map(|_| Pipe::default()).collect::<Vec<_>>();
    let pipes: Vec<_> = (0..size).map(row).collect();
    let links_of = |rank: Rank| {
        let link = |peer: Rank| {
            let (outgoing, incoming) = (pipes[rank][peer].clone(), pipes[peer][rank].clone());
            Box::new(PipeLink { outgoing, incoming, capacity, shown: Vec::new(), cost })
                as Box<dyn Link>
        };
        Links::new(rank, (0..size).filter(|peer| *peer != rank).map(link).collect())
    };
    ((0..size).map(links_of).collect(), pipes)
}

/// One rank's part in a sum of `u64`s, in segments of 128 bytes.
struct Sum {
    rank: Rank,
    plan: Plan,
    execution: Execution,
    values: Vec<u64>,
}

impl Sum {
    fn new(group: u64, rank: Rank, size: usize, len: usize, algorithm: Algorithm) -> Self {
        let topology =
            Topology::new(&Vec::from_iter((0..size).map(|rank| rank % 3)), LinkCost::SOCKET);
        let reduction = Reduction::new(DType::U64, ReduceOp::Sum).ok();
        let start = Start {
            stream: Stream::collective(group, 0),
            fingerprint: 1,
            dissent: false,
            reduction,
        };
        Self {
            rank,
            plan: Plan::new(Collective::AllReduce, algorithm, &topology, rank),
            execution: Execution::new((0..size).collect(), 128, start),
            values: (0..len).map(|index| Self::input(group, rank, index)).collect(),
        }
    }

    fn input(group: u64, rank: Rank, index: usize) -> u64 {
        0x0101_0101_0101 * (group + 1) * (rank as u64 + 2) + index as u64
    }

    fn advance(&mut self, links: &mut Links) -> Result<Option<Outcome>, LinkError> {
        let outputs = &mut [bytemuck::cast_slice_mut(&mut self.values)];
        self.execution.advance(&self.plan, &mut Blocks { inputs: &[], outputs }, links)
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(41),
        failure_persistence: None,
        ..Default::default()
    }
}

fn algorithm() -> impl Strategy<Value = Algorithm> {
    prop::sample::select(&Algorithm::ALL[..])
}

const LINE_TO_1: Line = Line { group: 9, peer: 1, tag: 3 };
const LINE_TO_0: Line = Line { peer: 0, ..LINE_TO_1 };

/// What rank 1 sends to rank 0 for a short message, a long one and a sum.
fn honest_traffic() -> Vec<u8> {
    let (mut links, pipes) = network(2, usize::MAX);
    for payload in [&[5; 9][..], &[6; 70_000]] {
        let mut sending = Sending::new(LINE_TO_0, b"label".to_vec(), &mut links[1]);
        sending.advance(payload, &mut links[1]).unwrap();
        sending.finish(payload, &mut links[1]);
    }
    Sum::new(0, 0, 2, 40, Algorithm::Direct).advance(&mut links[0]).unwrap();
    Sum::new(0, 1, 2, 40, Algorithm::Direct).advance(&mut links[1]).unwrap();
    pipes[1][0].lock().unwrap().drain(..).collect()
}

/// Gives `bytes` to every reader of a link, and returns the first error.
fn read_all(bytes: Vec<u8>) -> Result<(), LinkError> {
    let (mut links, pipes) = network(2, usize::MAX);
    *pipes[1][0].lock().unwrap() = bytes.into();
    let links = &mut links[0];
    Sum::new(0, 0, 2, 40, Algorithm::Direct).advance(links)?;
    for len in [9, 70_000] {
        let mut receiving = Receiving::new(LINE_TO_1, links);
        if receiving.label(links)?.is_some() {
            receiving.advance(&mut vec![0; len], links)?;
        }
        receiving.finish(links);
    }
    Ok(())
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn operations_share_tiny_links_in_any_interleaving(
        size in 1..=7_usize,
        capacity in 1..300_usize,
        calls in prop::collection::vec((0..200_usize, algorithm()), 1..4),
        order in prop::collection::vec(any::<Index>(), 1..50),
    ) {
        let (mut links, pipes) = network(size, capacity);
        let mut running = Vec::new();
        for (group, &(len, algorithm)) in (0..).zip(&calls) {
            running.extend((0..size).map(|rank| (group, Sum::new(group, rank, size, len, algorithm))));
        }
        let mut order = order.iter().cycle();
        while !running.is_empty() {
            let (first, mut moved) = (order.next().unwrap().index(running.len()), false);
            running.rotate_left(first);
            running.retain_mut(|(group, sum)| {
                let outcome = sum.advance(&mut links[sum.rank]).unwrap();
                moved |= links[sum.rank].take_moved() || outcome.is_some();
                let total = |index| (0..size).map(|rank| Sum::input(*group, rank, index)).sum::<u64>();
                assert!(outcome.is_none() || (0..).zip(&sum.values).all(|(at, value)| *value == total(at)));
                outcome.is_none()
            });
            prop_assert!(moved, "deadlock");
        }
        prop_assert!(pipes.iter().flatten().all(|pipe| pipe.lock().unwrap().is_empty()));
    }
}

proptest! {
    #![proptest_config(config(5000))]

    #[test]
    fn no_bytes_from_a_peer_cause_a_panic(
        edits in prop::collection::vec((any::<Index>(), prop_oneof![0..8_u8, any::<u8>()]), 0..6),
        cut in any::<Option<Index>>(),
    ) {
        let mut bytes = honest_traffic();
        for (place, byte) in &edits {
            *place.get_mut(&mut bytes) = *byte;
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let result = read_all(bytes);
        prop_assert!(result.is_ok() || !edits.is_empty());
        prop_assert!(result.err().is_none_or(|error| error.error.kind() == io::ErrorKind::InvalidData));
    }
}

#[test]
fn a_huge_length_is_refused_before_anything_is_allocated() {
    let mut bytes = honest_traffic();
    bytes[24..28].copy_from_slice(&u32::MAX.to_le_bytes());
    assert!(read_all(bytes).unwrap_err().error.to_string().contains("over the limit"));
}

#[test]
fn a_sender_stops_at_its_window_while_the_receiver_is_busy_with_another_call() {
    assert_window(LinkCost::SOCKET, 4 << 20);
    assert_window(LinkCost::DISTANT, 32 << 20);
}

fn assert_window(cost: LinkCost, window: usize) {
    let (mut links, pipes) = network_of(cost, 2, usize::MAX);
    let topology = Topology::new(&[0, 1], cost);
    let start =
        Start { stream: Stream::collective(0, 0), fingerprint: 0, dissent: false, reduction: None };
    let mut ends = [0, 1].map(|rank| {
        let plan = Plan::new(Collective::Broadcast(0), Algorithm::Ring, &topology, rank);
        (
            plan,
            Execution::new([0, 1].into(), 1 << 16, start),
            vec![1 - rank as u8; window + (16 << 20)],
        )
    });
    let mut advance = |rank: Rank| {
        let (plan, execution, data) = &mut ends[rank];
        execution
            .advance(plan, &mut Blocks { inputs: &[], outputs: &mut [data] }, &mut links[rank])
            .unwrap()
    };

    advance(1);
    assert!((0..1000).all(|_| advance(0).is_none()));
    assert!((window..window + (1 << 20)).contains(&pipes[0][1].lock().unwrap().len()));

    assert!((0..1000).any(|_| advance(0).is_some() & advance(1).is_some()));
    assert!(ends[1].2 == ends[0].2);
}

#[test]
fn a_ring_of_distant_ranks_sends_many_segments_before_it_waits() {
    for (cost, segments) in [(LinkCost::SOCKET, 2), (LinkCost::DISTANT, 32)] {
        let topology = Topology::new(&[0, 1, 2], cost);
        let plan = Plan::new(Collective::AllReduce, Algorithm::Ring, &topology, 0);
        let mut data = vec![0; 3 * 64 * 128];
        let mut cut = super::blocks::Segments::new(128);
        cut.prepare(&plan.body, &Blocks { inputs: &[], outputs: &mut [&mut data] }, 3);
        assert_eq!((cut.lanes, cut.passes), (segments, 64 / segments));
    }
}
