//! Which ranks train, as they come and go.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp, warn};
use burnring_group::{Mesh, ProcessGroup};

use crate::agreement::{Fact, agree};
use crate::groups::MeshGroups;
use crate::outcome::{agreed, ends_group};
use crate::parallelism::Parallelism;
use crate::reducer::StepRequests;
use crate::replica::Replica;
use crate::{TrainerOptions, preemption};

/// How often ranks that are too few to train look for newcomers.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A failure that comes back this often, with no rank lost and no turn taken, is there to stay.
const MAX_VAIN_RECOVERIES: u32 = 8;

pub(super) struct Membership {
    /// The caller's, or what shrinking and growing have made of it.
    pub(super) group: ProcessGroup,
    mesh: Option<Mesh>,
    pub(super) options: TrainerOptions,
    /// What every rank must have in common, newcomers too.
    settings: Vec<Fact>,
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

impl Membership {
    pub(super) fn new(
        group: &ProcessGroup,
        mesh: Option<&Mesh>,
        options: TrainerOptions,
        mut settings: Vec<Fact>,
    ) -> Self {
        settings.extend(options.facts());
        Self {
            group: group.clone(),
            mesh: mesh.cloned(),
            options,
            settings,
            generation: 0,
            is_newcomer: group.is_newcomer(),
            newcomers_wait: false,
            has_grown: group.is_newcomer(),
            short_since: None,
            vain_recoveries: 0,
        }
    }

    /// Makes the ranks of a group that is new to the trainer ready to train, with one state.
    pub(super) fn form<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
    ) -> CommResult<Parallelism<M>> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        (self.generation, self.newcomers_wait) =
            (GENERATIONS.fetch_add(1, Ordering::Relaxed), false);
        replica.sums_of_rates.fill(0.0);
        replica.sum_of_base_rates = 0.0;
        let groups = self
            .mesh
            .as_ref()
            .map_or_else(|| self.group.duplicate().map(MeshGroups::flat), MeshGroups::of);
        let groups = groups.map_err(|error| self.blame_newcomer(error))?;
        let whole = groups.whole.clone();
        let formed = agree(&whole, &self.settings)
            .and_then(|()| agreed(&whole, agree(&groups.averaging, &replica.parameters.facts)))
            .and_then(|()| self.options.check())
            .and_then(|()| Parallelism::new(groups, replica, &self.options));
        formed.map_err(|error| self.blame_newcomer(error)).inspect_err(|error| {
            if self.can_recover_from(error) {
                whole.abort(error);
            }
        })
    }

    pub(super) fn can_recover_from(&self, error: &CommError) -> bool {
        let is_elastic = self.group.min_ranks().is_some();
        is_elastic && ends_group(error) && self.vain_recoveries < MAX_VAIN_RECOVERIES
    }

    /// Goes on with the survivors, or returns `cause` if that is not the cure.
    pub(super) fn shrink<M: Module>(
        &mut self,
        mut cause: CommError,
        replica: &mut Replica<M>,
    ) -> CommResult<Parallelism<M>> {
        while self.can_recover_from(&cause) {
            let survivors = self.group.shrink().map_err(|error| error.context(&cause))?;
            let ranks = survivors.world_size();
            self.vain_recoveries += u32::from(ranks == self.group.world_size());
            self.group = survivors;
            if self.group.rank() == 0 {
                warn(format_args!("training goes on with a group of {ranks}: {cause}"));
            }
            match self.form(replica) {
                Ok(parallelism) => return Ok(parallelism),
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    pub(super) fn grow<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
    ) -> CommResult<Parallelism<M>> {
        self.has_grown = true;
        self.group = self.group.grow()?;
        let (parallelism, ranks) = (self.form(replica)?, self.group.world_size());
        tracing::info!(target: "burnring", ranks, "let newcomers into training");
        Ok(parallelism)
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
        let (ranks, limit) = (self.group.world_size(), self.group.connect_timeout());
        let shortage = format!("training needs {min_ranks} ranks and has {ranks}");
        if self.short_since.is_none() && self.group.rank() == 0 {
            warn(format_args!("{shortage}, so it waits up to {limit:?} for more to join"));
        }
        let since = *self.short_since.get_or_insert_with(Instant::now);
        loop {
            let StepRequests { stop, admit } = self.requests();
            let mut any = [stop, admit, since.elapsed() >= limit].map(u8::from);
            whole.all_reduce_in_place(&mut any, ReduceOp::Max)?;
            match any.map(|flag| flag > 0) {
                [false, _, true] => {
                    let message = format!(
                        "{shortage}, and too few joined within {limit:?}. Lower --min-ranks, or \
                         give them longer with BURNRING_CONNECT_TIMEOUT"
                    );
                    return Err(CommError::new(ErrorKind::TooFewRanks, message));
                }
                [false, false, _] => std::thread::sleep(POLL_INTERVAL),
                [stop, admit, _] => return Ok(StepRequests { stop, admit: admit && !stop }),
            }
        }
    }

    /// A newcomer with another program, model or dataset must not end the job. It keeps its error
    /// and leaves, and to the others that is the loss of a rank.
    pub(super) fn blame_newcomer(&self, error: CommError) -> CommError {
        let is_culprit = self.is_newcomer && error.ranks().contains(&self.group.rank());
        if error.kind() == ErrorKind::Mismatch && self.has_grown && !is_culprit {
            CommError::new(ErrorKind::Aborted, format!("a newcomer does not fit: {error}"))
        } else {
            error
        }
    }
}
