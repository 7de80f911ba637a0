//! The collectives that simulated ranks make, and the results that they must get.

use std::sync::Arc;

use burn_std::DType;
use burnring_core::plan::{Collective, Plan, Topology};
use burnring_core::wire::{Blocks, Execution, LinkError, Links, Outcome, Start, Stream};
use burnring_core::{LinkCost, Rank, ReduceOp, Reduction};
use fastrand::Rng;

/// One rank's part in one collective.
pub(super) struct Call {
    pub(super) collective: Collective,
    plan: Plan,
    execution: Execution,
    inputs: Vec<Vec<u8>>,
    outputs: Vec<Vec<u8>>,
    expected: Vec<Vec<u8>>,
}

impl Call {
    /// All members draw the same call from `seed`. `hosts` are by rank of the job.
    pub(super) fn new(
        seed: u64,
        stream: Stream,
        members: &Arc<[Rank]>,
        hosts: &[usize],
        rank: Rank,
    ) -> Self {
        use Collective::*;
        let (mut rng, size) = (Rng::with_seed(seed), members.len());
        let (root, len, salt) = (rng.usize(..size), rng.usize(0..14), rng.u32(..));
        let rooted = [Broadcast(root), Reduce(root), Gather(root), Scatter(root)];
        let others = [Barrier, AllReduce, AllReduce, AllGather, ReduceScatter, AllToAll];
        let collective = [&rooted[..], &others].concat()[rng.usize(..10)];

        let hosts: Vec<_> = members.iter().map(|member| hosts[*member]).collect();
        let topology = Topology::new(&hosts, LinkCost::SOCKET);
        // A short call runs as if it were longer, so that every algorithm is met.
        let algorithm = topology.choose(collective, [0, 150 << 10, 1 << 30][rng.usize(..3)]);

        let sum = |ranks: &[Rank], block: usize| -> Vec<u8> {
            let value = |rank: &Rank, index: usize| {
                let place = ((members[*rank] * size + block) * len + index) as u32;
                (salt ^ place).wrapping_mul(0x9e37_79b9) >> 4
            };
            let total = |index| ranks.iter().map(|rank| value(rank, index)).sum::<u32>();
            (0..len).flat_map(|index| total(index).to_ne_bytes()).collect()
        };
        let all: Vec<Rank> = (0..size).collect();
        let own = |blocks: usize| (0..blocks).map(|block| sum(&[rank], block)).collect();
        let of_each = |block| all.iter().map(|rank| sum(&[*rank], block)).collect();
        let (inputs, expected): (Vec<_>, Vec<_>) = match collective {
            Barrier => (vec![], vec![]),
            AllReduce => (vec![], vec![sum(&all, 0)]),
            Broadcast(_) => (vec![], vec![sum(&[root], 0)]),
            Reduce(_) if rank == root => (vec![], vec![sum(&all, 0)]),
            Reduce(_) | Gather(_) if rank != root => (own(1), vec![]),
            Reduce(_) | Gather(_) | AllGather => (own(1), of_each(0)),
            ReduceScatter => (own(size), vec![sum(&all, rank)]),
            Scatter(_) => (own(if rank == root { size } else { 0 }), vec![sum(&[root], rank)]),
            AllToAll => (own(size), of_each(rank)),
        };

        let reduction = Reduction::new(DType::U32, ReduceOp::Sum).ok();
        let start = Start { stream, fingerprint: seed, dissent: false, reduction };
        Self {
            collective,
            plan: Plan::new(collective, algorithm, &topology, rank),
            execution: Execution::new(members.clone(), 8 * rng.usize(1..6), start),
            inputs,
            outputs: vec![sum(&[rank], 0); expected.len()],
            expected,
        }
    }

    /// Returns whether the result is right, once there is one.
    pub(super) fn advance(&mut self, links: &mut Links) -> Result<Option<bool>, LinkError> {
        let outcome = self.run(|execution, plan, blocks| execution.advance(plan, blocks, links))?;
        Ok(outcome.map(|outcome| outcome == Outcome::Done && self.outputs == self.expected))
    }

    pub(super) fn abandon(&mut self, links: &mut Links) {
        self.run(|execution, plan, blocks| execution.abandon(plan, blocks, links));
    }

    fn run<T>(&mut self, action: impl FnOnce(&mut Execution, &Plan, &mut Blocks) -> T) -> T {
        let inputs: Vec<_> = self.inputs.iter().map(Vec::as_slice).collect();
        let mut outputs: Vec<_> = self.outputs.iter_mut().map(Vec::as_mut_slice).collect();
        action(
            &mut self.execution,
            &self.plan,
            &mut Blocks { inputs: &inputs, outputs: &mut outputs },
        )
    }
}
