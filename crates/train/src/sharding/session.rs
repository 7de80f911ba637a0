//! The traffic of one trainer's sharded blocks, in the order of its [sequence](super::sequence).

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::DType;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use super::sequence::{Half, Need, Plans, Sequence, vote};
use super::shards::Block;
use crate::flat::{Weighted, plus};
use crate::outcome::apart;
use crate::rows::{AllGather, FlatBuffer, ReduceScatter, Segment};
use crate::waits::timed;

/// What the sharded blocks of one trainer have in common.
#[derive(Clone)]
pub(crate) struct Session(Arc<Mutex<State>>);

struct State {
    /// For the votes and the weights of a step.
    gathers: ProcessGroup,
    /// For the gradients, which then travel beside the weights.
    sums: ProcessGroup,
    is_bf16: bool,
    plans: Plans,
    /// The block that came after each two, the last time that they followed each other.
    successors: HashMap<[Option<usize>; 2], usize>,
    run: Option<Run>,
}

/// One step or one evaluation.
struct Run {
    sequence: Sequence,
    blocks: Vec<Block>,
    /// The last two blocks that were gathered.
    recent: [Option<usize>; 2],
    prefetched: Option<(usize, AllGather)>,
    /// What the present backward pass counts for.
    weight: f64,
    /// Whether other ranks count on all of that pass, also where this rank's loss does not.
    is_collective: bool,
    summing: Option<(usize, ReduceScatter)>,
    sums: Sums,
    /// It waits for the end of the run, so that this rank goes on serving.
    failure: Option<CommError>,
}

#[derive(Default)]
pub(crate) struct Sums {
    /// By block, the `ParamId`s of its trained parts, and this rank's rows of the weighted sum of all ranks'
    /// gradients.
    pub(crate) rows: BTreeMap<usize, (Vec<u64>, Segment)>,
    /// By `ParamId`, the sum of all values of this rank's own gradients.
    pub(crate) own: HashMap<u64, Tensor<1>>,
}

thread_local! {
    /// Burn runs backward on its caller's thread.
    static CURRENT: RefCell<Option<Session>> = const { RefCell::new(None) };
}

impl Session {
    /// Refuses blocks that are spoiled, or sharded over other ranks than those of `group`.
    pub(crate) fn check(model: &impl Module, group: &ProcessGroup) -> CommResult<()> {
        let blocks = Block::all_in(model);
        blocks.iter().try_for_each(|block| block.layout.check())?;
        let mut groups = blocks.into_iter().map(|block| block.layout.group);
        let Some(other) = groups.find(|it| it.job_ranks() != group.job_ranks()) else {
            return Ok(());
        };
        let message = format!(
            "a block is sharded over the job's ranks {:?}, but the trainer shards over {:?}. Give \
             `Sharded::new` the \"shard\" axis of the mesh that `Trainer::on_mesh` gets, or with no such \
             axis the ranks that average gradients",
            other.job_ranks(),
            group.job_ranks()
        );
        Err(CommError::new(ErrorKind::InvalidCall, message))
    }

    /// Every rank of `group` must call it. There is none for a model with no sharded block.
    pub(crate) fn open(
        model: &impl Module,
        group: &ProcessGroup,
        is_bf16: bool,
    ) -> CommResult<Option<Self>> {
        if Block::all_in(model).is_empty() {
            return Ok(None);
        }
        let (gathers, sums) = (group.duplicate()?, group.duplicate()?);
        let (plans, successors) = Default::default();
        let state = State { gathers, sums, is_bf16, plans, successors, run: None };
        Ok(Some(Self(Arc::new(Mutex::new(state)))))
    }

    /// Runs `work`, which may use the blocks of `model`, and then serves the other ranks until they
    /// have finished theirs. After an `Err` that is no errored tensor it does not wait for them.
    pub(crate) fn step(
        &self,
        model: &impl Module,
        work: impl FnOnce() -> CommResult<()>,
    ) -> CommResult<Sums> {
        let group = self.0.lock().gathers.clone();
        let scope = self.enter(Block::all_in(model), Sequence::new(group, self.plans()))?;
        let outcome = apart(work())?;
        let Run { sequence, sums, failure, .. } = scope.finish()?;
        self.0.lock().plans = sequence.plans;
        failure.or(outcome.err().map(CommError::from)).map_or(Ok(sums), Err)
    }

    /// Like [`step`](Self::step), with no gradients. The votes are in the caller's own group, so a
    /// collective of the caller's that meets one is a mismatch, and not a wait for the timeout.
    pub(crate) fn evaluate<T>(
        &self,
        model: &impl Module,
        work: impl FnOnce() -> T,
    ) -> CommResult<T> {
        let blocks = Block::all_in(model);
        let sequence = Sequence::new(blocks[0].layout.group.clone(), Plans::default());
        let scope = self.enter(blocks, sequence)?;
        let value = work();
        scope.finish()?.failure.map_or(Ok(()), Err)?;
        self.0.lock().gathers.synchronize().map(|()| value)
    }

    pub(crate) fn plans(&self) -> Plans {
        self.0.lock().plans.clone()
    }

    /// Takes an earlier run's `plans`, if all ranks have them and they fit `model`. All must call it.
    pub(crate) fn resume(&self, plans: Plans, model: &impl Module) -> CommResult<()> {
        let mut state = self.0.lock();
        let are_common = state.gathers.all_gather_object(&plans)?.iter().all(|it| *it == plans);
        if are_common && plans.fit(Block::all_in(model).len()) {
            state.plans = plans;
        }
        Ok(())
    }

    pub(crate) fn groups(&self) -> Vec<ProcessGroup> {
        let state = self.0.lock();
        vec![state.gathers.clone(), state.sums.clone()]
    }

    fn enter(&self, blocks: Vec<Block>, sequence: Sequence) -> CommResult<Scope<'_>> {
        let mut state = self.0.lock();
        if state.run.is_some() {
            let message = "this trainer's model is being evaluated already";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        state.run = Some(Run {
            sequence,
            blocks,
            recent: [None; 2],
            prefetched: None,
            weight: 1.0,
            is_collective: false,
            summing: None,
            sums: Sums::default(),
            failure: None,
        });
        Ok(Scope { session: self, outer: CURRENT.replace(Some(self.clone())) })
    }
}

/// Keeps a session current, and lets go of its blocks at the end.
struct Scope<'a> {
    session: &'a Session,
    outer: Option<Session>,
}

impl Scope<'_> {
    fn finish(self) -> CommResult<Run> {
        let mut state = self.session.0.lock();
        while let Err(error) = state.await_turn(Need::Nothing) {
            // The rank whose call did not fit has this error too, and is on its way here.
            if error.kind() != ErrorKind::Mismatch {
                return Err(error);
            }
            state.run().failure = Some(error);
        }
        state.run().collect_sums()?;
        Ok(state.run.take().expect(NO_RUN))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.session.0.lock().run = None;
        CURRENT.set(self.outer.take());
    }
}

/// Says what the gradients of the next backward pass count for, and whether it communicates.
pub(crate) fn begin_backward(weight: f64, is_collective: bool) {
    with_current(|state| (state.run().weight, state.run().is_collective) = (weight, is_collective));
}

/// Serves the other ranks until all are ready for the pass with this `place` in a pipeline's schedule.
pub(crate) fn begin_pass(place: usize) -> CommResult<()> {
    with_current(|state| state.await_turn(Need::Pass(place))).unwrap_or(Ok(()))
}

pub(super) fn is_backward_collective() -> bool {
    with_current(|state| state.run().is_collective).unwrap_or(false)
}

/// The number of `block` in the current session, if it is one of that session's.
pub(super) fn number_of(block: &Block) -> Option<usize> {
    let is_same = |known: &Block| known.layout.stamp == block.layout.stamp;
    with_current(|state| state.run().blocks.iter().position(is_same)).flatten()
}

/// The flat weights of `block`. For a block that is not the session's, the ranks check that all or
/// none of them will need those again in backward.
#[track_caller]
pub(super) fn gather(block: &Block, has_backward: bool) -> CommResult<Vec<Tensor<1>>> {
    if let Some(number) = number_of(block) {
        return in_current(|state| state.gather(Need::Forward(number), number));
    }
    let (group, need) = (&block.layout.group, Need::External(block.fingerprint(has_backward)));
    let in_session = |state: &mut State| {
        (state.gathers.job_ranks() == group.job_ranks()).then(|| state.await_turn(need))
    };
    match with_current(in_session).flatten() {
        Some(turn) => turn?,
        None => _ = vote(group, need, Vec::new())?,
    }
    block.gather(group).wait()
}

/// The flat weights of a block of the session, for backward.
pub(super) fn gather_again(number: usize) -> CommResult<Vec<Tensor<1>>> {
    in_current(|state| state.gather(Need::Backward(Reverse(number), Half::Gather), number))
}

/// Starts to sum this rank's flat gradients of a block's trained parts with those of the others.
pub(super) fn sum(number: usize, gradients: Vec<Option<Tensor<1>>>) -> CommResult<()> {
    in_current(|state| {
        state.await_turn(Need::Backward(Reverse(number), Half::Sum))?;
        state.start_sum(number, gradients)
    })
}

fn with_current<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    CURRENT.with_borrow(Clone::clone).map(|session| work(&mut session.0.lock()))
}

fn in_current<T>(work: impl FnOnce(&mut State) -> CommResult<T>) -> CommResult<T> {
    with_current(work).unwrap_or_else(|| {
        let message = "backward through a sharded block must run in the step that ran its forward";
        Err(CommError::new(ErrorKind::InvalidCall, message))
    })
}

const NO_RUN: &str = "a session is current only during a run";

impl State {
    fn run(&mut self) -> &mut Run {
        self.run.as_mut().expect(NO_RUN)
    }

    fn gather(&mut self, need: Need, number: usize) -> CommResult<Vec<Tensor<1>>> {
        self.await_turn(need)?;
        let gather = self.start_gather(number);
        let run = self.run();
        if run
            .sequence
            .planned
            .as_ref()
            .is_some_and(|it| it.iter().all(|need| need.gathered().is_none()))
        {
            // All other gradients are there by the last block, so this is where memory peaks.
            run.collect_sums()?;
        }
        let weights = timed(|| gather.wait());
        // Only now, so that one block's rows are in transit at a time.
        self.prefetch(number);
        weights
    }

    /// Serves other ranks until all have chosen `own`.
    fn await_turn(&mut self, own: Need) -> CommResult<()> {
        loop {
            let chosen = timed(|| self.run().sequence.next(own))?;
            if chosen == own {
                return Ok(());
            } else if let Some(number) = chosen.gathered() {
                // The call goes on, and its outcome is for the ranks that asked.
                drop(self.start_gather(number));
                self.prefetch(number);
            } else if let Need::Backward(Reverse(number), Half::Sum) = chosen {
                self.start_sum(number, Vec::new())?;
            }
        }
    }

    fn start_gather(&mut self, number: usize) -> AllGather {
        let run = self.run.as_mut().expect(NO_RUN);
        match run.prefetched.take() {
            Some((prefetched, gather)) if prefetched == number => gather,
            _ => run.blocks[number].gather(&self.gathers),
        }
    }

    /// Starts on the block that follows `number` in the plan, or with none is likely to.
    fn prefetch(&mut self, number: usize) {
        let run = self.run.as_mut().expect(NO_RUN);
        self.successors.insert(run.recent, number);
        run.recent = [run.recent[1], Some(number)];
        let next = match &run.sequence.planned {
            Some(planned) => planned.iter().find_map(|need| need.gathered()),
            None => self.successors.get(&run.recent).copied(),
        };
        run.prefetched = next.map(|next| (next, run.blocks[next].gather(&self.gathers)));
    }

    /// Only one sum is under way at a time, which bounds the memory.
    fn start_sum(&mut self, number: usize, gradients: Vec<Option<Tensor<1>>>) -> CommResult<()> {
        let run = self.run.as_mut().expect(NO_RUN);
        run.collect_sums()?;
        let (mut gradients, mut wholes, mut tensors) =
            (gradients.into_iter(), Vec::new(), Vec::new());
        for (id, rows) in run.blocks[number].trained() {
            let gradient = gradients.next().flatten().map(|gradient| gradient.cast(rows.dtype));
            let own = plus(run.sums.own.remove(&id), gradient.clone().map(Tensor::sum));
            run.sums.own.extend(own.map(|sum| (id, sum)));
            wholes.push(gradient.map(|tensor| Weighted { tensor, weight: run.weight }.value()));
            tensors.push(rows);
        }
        let sent = match tensors.iter().any(|rows| rows.dtype == DType::F64) {
            true => DType::F64,
            false if self.is_bf16 => DType::BF16,
            false => DType::F32,
        };
        // A plan from a checkpoint may name a block that has been frozen since.
        let buffer = (!tensors.is_empty()).then(|| FlatBuffer::new(&self.sums, tensors));
        run.summing = buffer.map(|buffer| (number, buffer.reduce_scatter(wholes, sent)));
        Ok(())
    }
}

impl Run {
    fn collect_sums(&mut self) -> CommResult<()> {
        let Some((number, sum)) = self.summing.take() else { return Ok(()) };
        match apart(timed(|| sum.segment()))? {
            Ok(sum) => {
                let all = match self.sums.rows.remove(&number) {
                    Some((ids, earlier)) => (ids, earlier.plus(sum)),
                    None => (self.blocks[number].trained().map(|(id, _)| id).collect(), sum),
                };
                self.sums.rows.insert(number, all);
            }
            Err(cause) => _ = self.failure.get_or_insert(cause.into()),
        }
        Ok(())
    }
}
