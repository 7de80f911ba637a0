//! Builds the model anew for the ranks that a job has, and gives it the state of training.
//!
//! The ranks that the plan has no place for are *spares*. They wait here, and meet the others before each step.

use std::fmt::Display;
use std::time::Instant;

use burn::module::Module;
use burnring_control::{Note, Notes};
use burnring_core::{CommError, CommResult, ErrorKind, warn};

use super::decision::{Decision, Layout, Place, Report, Source, Turn, decide};
use super::rebuilding::{Claim, InDoubt, Rebuilding, Standing};
use super::{Membership, POLL_INTERVAL};
use crate::agreement::agree;
use crate::outcome::{agreed, agreed_unless_ended, let_all_hear};
use crate::parallelism::Parallelism;
use crate::reducer::StepRequests;
use crate::replica::{Origin, Replica};
use crate::state_dict::rewind::rewind;
use crate::state_dict::transfer::transfer;

const LEFT_OVER: &str = "this rank is a spare, since a lost rank has cost its replica. It has no model until a step \
                         finds it a place";
const INCOMPLETE: &str = "no replica has what the lost ranks held. The next step goes back to the newest checkpoint, \
                          and so does a new run";
const GONE: &str = "the ranks that trained have ended, and this one was a spare, so it has no model. That is no fault \
                    if they have succeeded";

impl<M: Module> Membership<M> {
    /// Whether all ranks must [meet](Self::meet) before a `turn`. Spares are met in each step that `is_due`.
    pub(in crate::trainer) fn must_meet(&self, turn: Turn, is_due: bool) -> bool {
        let ranks = self.group.world_size();
        let has_spares = self.training().world_size() < ranks;
        let may_change =
            (has_spares && is_due) || self.newcomers_wait || Some(ranks) < self.group.min_ranks();
        !self.has_groups() || (turn == Turn::Step && may_change)
    }

    /// Returns once this rank has a place, with what it needs for that if the ranks have changed.
    pub(in crate::trainer) fn meet(
        &mut self,
        turn: Turn,
        replica: &mut Replica<M>,
    ) -> CommResult<Option<Parallelism<M>>> {
        (self.rebuilding().needs_step, self.newcomers_wait) = (false, false);
        loop {
            let (is_formed, is_spare) = (self.rebuilding().is_formed, self.is_spare());
            if is_spare && turn == Turn::BetweenSteps {
                return self.refuse(LEFT_OVER);
            } else if is_formed {
                self.group.roll_call(is_spare)?;
            } else {
                // A newcomer that is not to be rebuilt begins with the same calls, and so is told why it does not fit.
                let compared =
                    self.group.duplicate().and_then(|group| agree(&group, &self.settings));
                compared.map_err(|error| self.blame_named_newcomer(error))?;
            }
            let own = self.report((!is_spare).then_some(turn), replica);
            let reports = self.group.all_gather_object_as("meet", String::new(), &own)?;
            let is_between_steps = reports.iter().any(|it| it.turn == Some(Turn::BetweenSteps));
            // Should only some ranks hear of a stop, they hear again when they regroup.
            replica.progress.is_preempted |= !is_between_steps && reports.iter().any(|it| it.stop);

            let min_ranks = self.group.min_ranks().unwrap_or(1);
            match decide(&reports, &self.rebuilding().config, min_ranks, is_formed) {
                Decision::Stay if !is_spare => return Ok(None),
                Decision::Stay => self.vain_recoveries = 0,
                Decision::Grow => {
                    self.admit_newcomers()?;
                    self.rebuilding().is_formed &= self.group.world_size() == reports.len();
                }
                Decision::Wait(needed) => {
                    self.announce_shortage(needed);
                    std::thread::sleep(POLL_INTERVAL);
                }
                Decision::Rebuild(layout) => {
                    // Whatever fails on a newcomer, or only with one, must not end the job.
                    self.has_grown = layout.ranks.iter().any(|&rank| reports[rank].is_new_process);
                    let is_culprit = layout.ranks.contains(&self.group.rank());
                    let rebuilt = self.rebuild(&layout, replica);
                    let rebuilt = rebuilt.inspect_err(|error| let_all_hear(&self.group, error));
                    let rebuilt =
                        rebuilt.map_err(|error| self.blame_newcomer(error, is_culprit))?;
                    if rebuilt.is_some() {
                        return Ok(rebuilt);
                    }
                }
                Decision::TooFewRanks(_) | Decision::StateIsIncomplete
                    if is_spare && is_between_steps => {}
                Decision::TooFewRanks(needed)
                    if is_between_steps || replica.progress.is_preempted =>
                {
                    let ranks = reports.iter().filter(|it| it.turn.is_some()).count();
                    return self.refuse(format!("the plan needs {needed} ranks and has {ranks}"));
                }
                Decision::TooFewRanks(needed) => return Err(self.too_few_joined(needed)),
                Decision::StateIsIncomplete => return self.refuse(INCOMPLETE),
                Decision::StateIsGone => {
                    Notes::own().inspect(|notes| notes.add(Note::Unneeded));
                    return Err(CommError::new(ErrorKind::TooFewRanks, GONE));
                }
            }
        }
    }

    /// Whether this rank has a place, in groups that are not known to have ended.
    pub(in crate::trainer) fn has_groups(&self) -> bool {
        self.rebuilding.as_ref().is_none_or(|it| it.is_formed && it.standing.place.is_some())
    }

    pub(in crate::trainer) fn rebuilds_model(&self) -> bool {
        self.rebuilding.as_ref().is_some_and(|it| it.build.is_some())
    }

    pub(in crate::trainer) fn needs_step(&self) -> bool {
        self.rebuilding.as_ref().is_some_and(|it| it.needs_step)
    }

    /// Whether this rank waits for a place in a job that has begun.
    pub(in crate::trainer) fn is_spare(&self) -> bool {
        let has_begun = |standing: Standing| standing.version.0 > 0 || self.is_newcomer;
        self.rebuilding
            .as_ref()
            .is_some_and(|it| it.standing.place.is_none() && has_begun(it.standing))
    }

    fn report(&mut self, turn: Option<Turn>, replica: &Replica<M>) -> Report {
        let Rebuilding { standing: Standing { place, version }, ref former, .. } =
            *self.rebuilding();
        let (former, progress) = (former.as_ref().map(|(_, place)| *place), &replica.progress);
        let StepRequests { stop, admit } = self.requests();
        let waited = self.short_since.as_ref().map(Instant::elapsed);
        Report {
            place,
            former,
            turns: (progress.turns, version.1),
            is_untrained: progress.updates() == 0 && progress.lineage.ancestors.is_empty(),
            is_founder: replica.origin == Origin::Founder,
            turn,
            is_new_process: self.is_newcomer,
            stop,
            admit,
            has_waited_too_long: waited
                .is_some_and(|waited| waited >= self.group.connect_timeout()),
        }
    }

    /// Moves all ranks to `layout`, or none. Returns `None` on a spare.
    fn rebuild(
        &mut self,
        layout: &Layout,
        old: &mut Replica<M>,
    ) -> CommResult<Option<Parallelism<M>>> {
        let (group, &Layout { ref ranks, leader, ref source, .. }) = (self.group.clone(), layout);
        if *source == Source::Checkpoint {
            old.saves.wait();
        }
        let built = ranks.contains(&group.rank()).then(|| self.build(layout, old)).transpose();
        let mut built = agreed_unless_ended(&self.group, built)?;
        let of_leader = (group.rank() == leader).then(|| {
            (
                old.progress.clone(),
                old.user_state.for_newcomer(),
                self.rebuilding().standing.version.0,
            )
        });
        let (progress, user_state, layouts) = group.broadcast_object(of_leader.as_ref(), leader)?;
        if let Some((new, ..)) = &mut built {
            new.progress = progress;
            if self.is_spare() {
                new.user_state.restore(user_state);
            }
        }

        let new = built.as_mut().map(|(new, parallelism, _)| (&parallelism.all.whole, new));
        let mut former = None;
        match source {
            Source::Start => {}
            Source::Peers { sources, is_former } => {
                let rebuilding = self.rebuilding();
                former = match rebuilding.former.as_ref().filter(|_| *is_former) {
                    Some(former) => Some(former.clone()),
                    None => {
                        rebuilding.standing.place.filter(|_| !is_former).map(|it| (old.clone(), it))
                    }
                };
                transfer(&group, (sources, leader), former.as_ref().map_or(old, |it| &it.0), new)?;
                if let Some((new, Parallelism { outer: Some(outer), .. }, _)) = &mut built {
                    outer.get_mut().reconcile(new)?;
                }
            }
            Source::Checkpoint => {
                let rewound = new.map_or(Ok(()), |(training, new)| rewind(training, new));
                agreed_unless_ended(&self.group, rewound)?;
            }
        }

        let (new, parallelism, place) = match built {
            Some((new, parallelism, place)) => (new, Some(parallelism), Some(place)),
            None => (old.without_state(), None, None),
        };
        let claim =
            Claim { standing: Standing { place, version: (layouts + 1, 0) }, is_of_all: true };
        let in_doubt = InDoubt { replica: new, former: former.filter(|_| place.is_some()), claim };
        let (committed, rebuilding) = (group.barrier(), self.rebuilding());
        if let Err(error) = committed {
            rebuilding.in_doubt = Some(in_doubt);
            return Err(error);
        }
        rebuilding.adopt(in_doubt, old);
        (rebuilding.is_formed, rebuilding.lead) = (true, None);
        self.short_since = None;
        if *source != Source::Start && group.rank() == ranks[0] {
            let spares = group.world_size() - ranks.len();
            warn(format_args!(
                "training goes on under the plan \"{}\". Spare ranks: {spares}",
                layout.config
            ));
        }
        Ok(parallelism)
    }

    /// Makes this rank's part of the model and its groups, with the values that the program gives it.
    fn build(
        &mut self,
        layout: &Layout,
        old: &Replica<M>,
    ) -> CommResult<(Replica<M>, Parallelism<M>, Place)> {
        let (training, is_start) =
            (self.group.dependent_subgroup(&layout.ranks)?, layout.source == Source::Start);
        let rebuilding = self.rebuilding();
        rebuilding.training = Some(training.clone());
        let plan = layout.config.divide(&training, &rebuilding.device, !is_start)?;
        let model = rebuilding
            .build
            .as_ref()
            .map_or_else(|| Ok(old.model().clone()), |build| build(&plan, &rebuilding.device));
        let model = agreed(&training, model)?;
        plan.begin_training(&model)?;
        (self.mesh, self.plan) = (plan.mesh().cloned(), Some(plan.clone()));

        let mut new = self.with_model(old, model);
        new.owners.clear();
        if !is_start {
            new.forget_optimizer_state();
        }
        new.origin = if is_start { Origin::Founder } else { Origin::Rebuilt };
        let parallelism = self.form(&mut new)?;
        new.origin = Origin::Job;
        agreed(&training, new.check_copyable())?;

        let groups = &parallelism.groups;
        let has_rows = plan.is_sharded() || self.options.zero.or(plan.zero()).is_some();
        let dividing = [
            groups.pipeline.as_ref(),
            groups.tensor.as_ref(),
            has_rows.then_some(&groups.sharding),
        ];
        let (part, parts) = dividing.into_iter().flatten().fold((0, 1), |(part, parts), group| {
            (part * group.world_size() + group.rank(), parts * group.world_size())
        });
        let (replica, position) = layout.shape.locate(training.rank());
        let place = Place {
            replica,
            position,
            size: layout.shape.size,
            state: new.outer.replica,
            part,
            parts,
        };
        Ok((new, parallelism, place))
    }

    fn refuse<T>(&mut self, message: impl Display) -> CommResult<T> {
        self.rebuilding().needs_step = true;
        Err(CommError::new(ErrorKind::TooFewRanks, message))
    }

    fn rebuilding(&mut self) -> &mut Rebuilding<M> {
        self.rebuilding.as_mut().expect("only such a job regroups")
    }
}
