use std::sync::Arc;
use std::sync::atomic::Ordering;

use burnring_core::plan::{Collective, Plans, Topology};
use burnring_core::wire::{Blocks, Execution, Outcome, Start, Stream};
use burnring_core::{
    Backend, Bootstrap, Call, CommError, CommResult, Counters, ErrorKind, LinkCost, Rank,
    Reduction, WorldSize,
};
use parking_lot::Mutex;

use crate::node::View;
use crate::scope::{Scope, Watch};

/// The backend that runs plans on the node's links. It uses no thread but its caller's.
#[derive(Clone)]
pub(crate) struct Native {
    scope: Arc<Scope>,
    runner: Arc<Mutex<Runner>>,
    /// Whether a reduction that the ranks disagree on leaves its data as it was.
    may_repeat: bool,
}

struct Runner {
    plans: Plans,
    execution: Execution,
}

impl Native {
    /// `cost` is that of the dearest link between any two members.
    pub(crate) fn new(scope: Arc<Scope>, cost: LinkCost) -> Self {
        let hosts = scope.members.iter().map(|rank| scope.node.job.host_of(*rank)).collect();
        Self::on(scope, hosts, cost)
    }

    /// For a group with cards, which repeats a call on the host if only some ranks made it there.
    pub(crate) fn repeating(scope: Arc<Scope>, cost: LinkCost) -> Self {
        Self { may_repeat: true, ..Self::new(scope, cost) }
    }

    /// For members that know nothing of each other's links, and may have listed each other in different
    /// orders. With each as a host of its own, a handshake goes by their ranks in the job.
    pub(crate) fn provisional(scope: Arc<Scope>) -> Self {
        let hosts = scope.members.to_vec();
        Self::on(scope, hosts, LinkCost::SOCKET)
    }

    fn on(scope: Arc<Scope>, hosts: Vec<usize>, cost: LinkCost) -> Self {
        let topology = Topology::new(&hosts, cost).preferring(scope.node.settings.algorithm);
        let stream = Stream::collective(scope.id, 0);
        let start = Start { stream, fingerprint: 0, dissent: false, reduction: None };
        let execution = Execution::new(scope.members.clone(), topology.segment_len(), start);
        let runner = Runner { plans: Plans::new(topology, scope.rank), execution };
        Self { scope, runner: Arc::new(Mutex::new(runner)), may_repeat: false }
    }

    /// Lets the library that is opened on `view` use this backend, and see its group fail.
    pub(crate) fn serving(self, view: View) -> Arc<View> {
        let scope = self.scope.clone();
        let check = move || scope.cause().or_else(|| scope.loss());
        Arc::new(View { group: Some((Arc::new(self), Box::new(check))), ..view })
    }

    /// Meets the other ranks' next collective, whatever it is, and makes it fail as a mismatch.
    pub(crate) fn dissent(&self, call: &Call) -> CommResult<()> {
        self.execute(call, Collective::Barrier, Blocks::default(), None, true).map(drop)
    }

    fn run(
        &self,
        call: &Call,
        collective: Collective,
        blocks: Blocks,
        reduction: Option<Reduction>,
    ) -> CommResult<()> {
        match self.execute(call, collective, blocks, reduction, false)? {
            Outcome::Done => Ok(()),
            Outcome::Dissent => Err(CommError::new(ErrorKind::Mismatch, "the ranks' calls differ")),
        }
    }

    #[inline(always)]
    fn execute(
        &self,
        call: &Call,
        collective: Collective,
        mut blocks: Blocks,
        reduction: Option<Reduction>,
        dissent: bool,
    ) -> CommResult<Outcome> {
        let scope = &*self.scope;
        let Runner { plans, execution } = &mut *self.runner.lock();
        scope.check_before(&scope.members)?;

        let plan = plans.get(collective, blocks.longest());
        // Only the holder of the runner counts, which spares a locked instruction.
        let sequence = scope.health.entered.load(Ordering::Relaxed);
        scope.health.entered.store(sequence + 1, Ordering::Release);
        Counters::count_round();
        let stream = Stream::collective(scope.id, sequence);
        execution.restart(Start { stream, fingerprint: call.fingerprint, dissent, reduction });

        // Short data is reduced in the handshake, before this rank has heard from all.
        let is_at_risk = self.may_repeat && reduction.is_some() && !plan.has_body();
        let kept = blocks.outputs.first().filter(|_| is_at_risk).map(|data| data.to_vec());

        let watch = Watch::new(Some(sequence), call.timeout);
        let result = scope.drive(watch, |links| execution.advance(plan, &mut blocks, links));
        match result {
            Ok(_) => scope.health.finished.store(sequence + 1, Ordering::Release),
            Err(_) => execution.abandon(plan, &blocks, &mut scope.node.links.lock()),
        }
        if let (Ok(Outcome::Dissent), Some(kept)) = (&result, kept) {
            blocks.outputs[0].copy_from_slice(&kept);
        }
        result
    }
}

impl Backend for Native {
    fn rank(&self) -> Rank {
        self.scope.rank
    }

    fn world_size(&self) -> WorldSize {
        self.scope.members.len()
    }

    fn abort(&self, cause: &CommError) {
        self.scope.fail(cause.clone());
    }

    fn checks_calls(&self) -> bool {
        true
    }

    fn barrier(&self, call: &Call) -> CommResult<()> {
        self.run(call, Collective::Barrier, Blocks::default(), None)
    }

    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()> {
        self.run(call, Collective::AllReduce, blocks(&[], &mut [data]), Some(reduction))
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        self.run(call, Collective::Broadcast(root), blocks(&[], &mut [data]), None)
    }

    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> CommResult<()> {
        if self.rank() == root {
            self.run(call, Collective::Reduce(root), blocks(&[], &mut [data]), Some(reduction))
        } else {
            self.run(call, Collective::Reduce(root), blocks(&[data], &mut []), Some(reduction))
        }
    }

    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        self.run(call, Collective::ReduceScatter, blocks(inputs, &mut [output]), Some(reduction))
    }

    fn all_gather(&self, call: &Call, input: &[u8], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        self.run(call, Collective::AllGather, blocks(&[input], outputs), None)
    }

    fn gather(
        &self,
        call: &Call,
        input: &[u8],
        outputs: &mut [&mut [u8]],
        root: Rank,
    ) -> CommResult<()> {
        self.run(call, Collective::Gather(root), blocks(&[input], outputs), None)
    }

    fn scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        root: Rank,
    ) -> CommResult<()> {
        self.run(call, Collective::Scatter(root), blocks(inputs, &mut [output]), None)
    }

    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()> {
        self.run(call, Collective::AllToAll, blocks(inputs, outputs), None)
    }
}

fn blocks<'a, 'b>(inputs: &'a [&'a [u8]], outputs: &'a mut [&'b mut [u8]]) -> Blocks<'a, 'b> {
    Blocks { inputs, outputs }
}
