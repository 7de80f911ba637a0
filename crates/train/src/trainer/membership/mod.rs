//! Which ranks train, as they come and go.
//!
//! Where every rank has the whole state, the model stays and ranks that are behind copy from one that is not.
//! Any other job is [rebuilt](regroup) for its new ranks.

mod commit;
mod decision;
mod rebuilding;
mod regroup;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp, inform, warn};
use burnring_group::{Mesh, ProcessGroup};

use crate::agreement::{Fact, agree};
use crate::groups::MeshGroups;
use crate::outcome::{agreed, ends_group};
use crate::parallelism::Parallelism;
use crate::plan::{Plan, PlanConfig};
use crate::random::seed_devices;
use crate::reducer::StepRequests;
use crate::replica::Replica;
use crate::{TrainerOptions, preemption};
pub(super) use decision::Turn;
pub(super) use rebuilding::Rebuilding;

/// How often ranks that are too few to train look for newcomers.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A failure that comes back this often, with no rank lost and no turn taken, is there to stay.
const MAX_VAIN_RECOVERIES: u32 = 8;

pub(super) struct Membership<M> {
    /// The caller's, or what shrinking and growing have made of it.
    group: ProcessGroup,
    pub(super) mesh: Option<Mesh>,
    pub(super) plan: Option<Plan>,
    pub(super) rebuilding: Option<Rebuilding<M>>,
    pub(super) options: TrainerOptions,
    /// What every rank must have in common, newcomers too.
    pub(super) settings: Vec<Fact>,
    /// Stands for the present ranks. No other trainer of this process has had the number.
    pub(super) generation: u64,
    /// Whether this process joined a running job and has not finished a turn yet.
    pub(super) is_newcomer: bool,
    /// Whether the ranks found in their last step that a process waits to join.
    pub(super) newcomers_wait: bool,
    /// Whether a newcomer can be the cause of a mismatch.
    has_grown: bool,
    short_since: Option<Instant>,
    vain_recoveries: u32,
}

impl<M: Module> Membership<M> {
    pub(super) fn new(group: &ProcessGroup, options: TrainerOptions) -> Self {
        Self {
            group: group.clone(),
            mesh: None,
            plan: None,
            rebuilding: None,
            settings: options.facts(),
            options,
            generation: 0,
            is_newcomer: group.is_newcomer(),
            newcomers_wait: false,
            has_grown: group.is_newcomer(),
            short_since: None,
            vain_recoveries: 0,
        }
    }

    /// `replica` with a new `model`. Each later stage of a pipeline gets a stream of its own for the lazy
    /// parameters, since stages with one seed would otherwise start their layers from the same weights.
    pub(super) fn with_model(&self, replica: &Replica<M>, model: M) -> Replica<M> {
        let stages = self.mesh.as_ref().and_then(|mesh| mesh.group("pipeline").ok());
        if let Some(stage @ 1..) = stages.map(ProcessGroup::rank) {
            // A device that cannot be read fails the start later, when all ranks can be told.
            let _ = seed_devices(&model.devices(), stage as u64);
        }
        replica.with_model(model, &self.options)
    }

    /// Gets the ranks ready for their first turn, and returns once this one has a place.
    pub(super) fn start(&mut self, replica: &mut Replica<M>) -> CommResult<Parallelism<M>> {
        loop {
            // The others of a running job are in a step, and otherwise all are yet to draw the run's seed.
            self.is_newcomer |= self.is_spare();
            let turn = if self.is_newcomer { Turn::Step } else { Turn::BetweenSteps };
            let started = match self.rebuilding {
                Some(_) => self.meet(turn, replica),
                None => self.form_whole(replica).map(Some),
            };
            let started = match started {
                Err(_) if self.is_spare() && self.needs_step() => None,
                started => started.or_else(|error| self.shrink(error, replica))?,
            };
            if let Some(parallelism) = started {
                return Ok(parallelism);
            }
        }
    }

    /// Makes ranks that each hold the whole state, or that never change, ready to train with one state.
    pub(super) fn form_whole(&mut self, replica: &mut Replica<M>) -> CommResult<Parallelism<M>> {
        self.form(replica).map_err(|error| self.blame_named_newcomer(error))
    }

    pub(super) fn can_recover_from(&self, error: &CommError) -> bool {
        self.is_elastic() && ends_group(error) && self.vain_recoveries < MAX_VAIN_RECOVERIES
    }

    /// Goes on with the survivors, or returns `cause` if that is not the cure. Those of a job that is rebuilt have
    /// no groups until they next [meet](Self::meet), when all are in the same turn.
    pub(super) fn shrink(
        &mut self,
        mut cause: CommError,
        replica: &mut Replica<M>,
    ) -> CommResult<Option<Parallelism<M>>> {
        while self.can_recover_from(&cause) {
            let survivors = self.group.shrink().map_err(|error| error.context(&cause))?;
            let ranks = survivors.world_size();
            self.vain_recoveries += u32::from(ranks == self.group.world_size());
            self.group = survivors;
            if self.group.rank() == 0 && !self.is_spare() {
                warn(format_args!("training goes on with a group of {ranks}: {cause}"));
            }
            let recovered = match &mut self.rebuilding {
                Some(rebuilding) => {
                    rebuilding.is_formed = false;
                    self.settle(replica).map(|()| None)
                }
                None => self.form_whole(replica).map(Some),
            };
            match recovered {
                Ok(parallelism) => return Ok(parallelism),
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    pub(super) fn admit_newcomers(&mut self) -> CommResult<()> {
        self.has_grown = true;
        let before = self.group.world_size();
        self.group = self.group.grow()?;
        let ranks = self.group.world_size();
        if self.group.rank() == 0 && ranks > before {
            inform(format_args!(
                "the group has grown to {ranks} ranks, {} of them new",
                ranks - before
            ));
        }
        Ok(())
    }

    pub(super) fn finish_turn(&mut self) {
        (self.is_newcomer, self.has_grown) = (false, false);
        (self.short_since, self.vain_recoveries) = (None, 0);
    }

    pub(super) fn requests(&self) -> StepRequests {
        let stop = self.options.grace.is_some() && preemption::is_requested();
        StepRequests { stop, admit: self.group.newcomers() > 0 }
    }

    /// Waits in the trainer's own group, `whole`, until any rank has a newcomer or a signal.
    pub(super) fn await_requests(
        &mut self,
        whole: &ProcessGroup,
        min_ranks: usize,
    ) -> CommResult<StepRequests> {
        let (since, limit) = (self.announce_shortage(min_ranks), self.group.connect_timeout());
        loop {
            let StepRequests { stop, admit } = self.requests();
            let mut any = [stop, admit, since.elapsed() >= limit].map(u8::from);
            whole.all_reduce_in_place(&mut any, ReduceOp::Max)?;
            match any.map(|flag| flag > 0) {
                [false, _, true] => return Err(self.too_few_joined(min_ranks)),
                [false, false, _] => std::thread::sleep(POLL_INTERVAL),
                [stop, admit, _] => return Ok(StepRequests { stop, admit: admit && !stop }),
            }
        }
    }

    /// A newcomer with another program, model or dataset must not end the job. If it `is_culprit` it keeps its error
    /// and leaves, and to the others that is the loss of a rank.
    fn blame_newcomer(&self, error: CommError, is_culprit: bool) -> CommError {
        let is_cured_by_exit = !ends_group(&error)
            && !matches!(error.kind(), ErrorKind::NoQuorum | ErrorKind::TooFewRanks);
        if is_cured_by_exit && self.has_grown && !(self.is_newcomer && is_culprit) {
            CommError::new(ErrorKind::Aborted, format!("a newcomer does not fit: {error}"))
        } else {
            error
        }
    }

    /// That for a mismatch, whose ranks are numbered as in the job's group.
    fn blame_named_newcomer(&self, error: CommError) -> CommError {
        let is_named = error.ranks().contains(&self.group.rank());
        if error.kind() == ErrorKind::Mismatch {
            self.blame_newcomer(error, is_named)
        } else {
            error
        }
    }

    /// That for a difference between the ranks' batches. A plan may have made the newcomer the rank that the others
    /// are compared with.
    pub(super) fn blame_for_data(&self, error: CommError) -> CommError {
        match self.rebuilding.is_some() && error.kind() == ErrorKind::Mismatch {
            true => self.blame_newcomer(error, true),
            false => self.blame_named_newcomer(error),
        }
    }

    /// Makes the groups of the ranks that train, and checks that their models can be trained together.
    fn form(&mut self, replica: &mut Replica<M>) -> CommResult<Parallelism<M>> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        (self.generation, self.newcomers_wait) =
            (GENERATIONS.fetch_add(1, Ordering::Relaxed), false);
        replica.sums_of_rates.fill(0.0);
        replica.sum_of_base_rates = 0.0;
        let flat = || self.training().duplicate().map(MeshGroups::flat);
        let groups = self.mesh.as_ref().map_or_else(flat, MeshGroups::of)?;
        let zero = self.options.zero.or(self.plan.as_ref().and_then(Plan::zero));
        let (whole, options) =
            (groups.whole.clone(), TrainerOptions { zero, ..self.options.clone() });
        let formed = agree(&whole, &self.settings)
            .and_then(|()| agreed(&whole, agree(&groups.averaging, &replica.parameters.facts)))
            .and_then(|()| options.check())
            .and_then(|()| Parallelism::new(groups, self.mesh.as_ref(), replica, &options));
        formed.inspect_err(|error| {
            if self.can_recover_from(error) {
                whole.abort(error);
            }
        })
    }

    /// Returns since when the ranks have been fewer than `needed`.
    fn announce_shortage(&mut self, needed: usize) -> Instant {
        let (ranks, limit) = (self.group.world_size(), self.group.connect_timeout());
        if self.short_since.is_none() && self.group.rank() == 0 {
            warn(format_args!(
                "training needs {needed} ranks and has {ranks}, so it waits up to {limit:?} for more to join"
            ));
        }
        *self.short_since.get_or_insert_with(Instant::now)
    }

    fn too_few_joined(&self, needed: usize) -> CommError {
        let (ranks, limit) = (self.group.world_size(), self.group.connect_timeout());
        let message = format!(
            "training needs {needed} ranks and has {ranks}, and too few joined within {limit:?}. Lower --min-ranks, or \
             give them longer with BURNRING_CONNECT_TIMEOUT"
        );
        CommError::new(ErrorKind::TooFewRanks, message)
    }
}

impl<M> Membership<M> {
    /// The ranks that train, which leaves out any spares.
    pub(super) fn training(&self) -> &ProcessGroup {
        self.rebuilding.as_ref().and_then(|it| it.training.as_ref()).unwrap_or(&self.group)
    }

    /// The plan as the program gave it.
    pub(super) fn config(&self) -> Option<&PlanConfig> {
        self.rebuilding.as_ref().map(|it| &it.config).or(self.plan.as_ref().map(Plan::config))
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.group.min_ranks().is_some()
    }
}
