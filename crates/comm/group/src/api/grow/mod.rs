//! Lets new processes into a running job.
//!
//! Ranks, links and the store never grow. The members and the newcomers form a new *generation* of
//! the job beside the old one, and the members then decide on the old one whether to move over.
//! Until they have, nothing depends on a newcomer, so one that fails costs only the attempt.

mod attempt;
mod ballot;
mod newcomer;

use std::sync::Arc;

use burnring_control::{Invitation, JoinListener, JoiningRank, MAX_WORLD_SIZE, Place, Reception};
use burnring_core::{Bootstrap, CommError, CommResult, ErrorKind, warn};

use super::{moves, objects};
use crate::ProcessGroup;
use crate::group_ids::Child;
use crate::scope::Scope;
use attempt::Attempt;

/// How many newcomers a member brings and, from rank 0, where all are to meet.
type Offer = (usize, Option<CommResult<Place>>);

impl ProcessGroup {
    /// The fewest ranks that the job should go on with, if it is elastic: see
    /// [`Settings::min_ranks`](crate::Settings::min_ranks). Only an elastic job takes newcomers.
    pub fn min_ranks(&self) -> Option<usize> {
        self.node().join_listener.get().and(self.node().settings.min_ranks)
    }

    /// How many processes wait at this rank to be let in by [`grow`](Self::grow).
    ///
    /// It involves no other rank and never blocks. Each rank has its own count, so add them up in a
    /// collective that you make anyway, and grow when the sum is not 0.
    pub fn newcomers(&self) -> usize {
        self.node().join_listener.get().map_or(0, |it| it.waiting())
    }

    /// Whether this is the group with which this process joined a job that was already running.
    pub fn is_newcomer(&self) -> bool {
        self.is_newcomer
    }

    /// Makes a group of these ranks, which keep their numbers, and of the processes that wait at any
    /// of them. All ranks call it, and each newcomer gets the same group from
    /// [`from_env`](Self::from_env).
    ///
    /// If no newcomer makes it, the result has the same ranks as this group. If a member is lost,
    /// either all the others get an error and can shrink this group, or all get the new group and
    /// meet the loss in its next call.
    ///
    /// The new group has its own connections and an empty store. Drop the old group and all that was
    /// made from it, to free theirs.
    ///
    /// In a loop of your own, add up [`newcomers`](Self::newcomers) in each step. When the sum is
    /// not 0, call `grow` and broadcast the state from rank 0. A process for which
    /// [`is_newcomer`](Self::is_newcomer) is true joins that broadcast before it enters the loop.
    /// Take your rank from the group and not from `RANK`, since shrinking renumbers ranks. `shrink`
    /// ignores [`min_ranks`](Self::min_ranks), so the program decides what to do with fewer.
    ///
    /// A newcomer that dies meanwhile is dropped at once. One that freezes holds the job up for 5 s
    /// plus 50 ms for each rank, or up to the connect timeout on a backend that is not native.
    #[track_caller]
    pub fn grow(&self) -> CommResult<ProcessGroup> {
        // Newcomers are called only when all members are here, so that none waits for a slow one.
        self.call("grow", moves::barrier)?;
        let old = &self.member.scope;
        let id = self.group_ids.next_id(old.id, Child::Ballot);
        let talks = Scope::new(old.node.clone(), id, old.members.clone(), old.rank);

        let join_listener = self.node().join_listener.get();
        let mut joining = join_listener.map_or_else(Vec::new, |it| it.call());
        let reception = join_listener.filter(|_| self.rank() == 0).map(|it| self.reception(it));
        let place = reception.as_ref().map(|it| it.as_ref().map(Reception::place));
        let own = objects::encode(&(joining.len(), place));
        let offers = self.call("grow", |operation| objects::gather::<Offer>(operation, own, None));
        let reception = reception.and_then(Result::ok);
        let formed = offers.and_then(|offers| self.meet(&talks, offers, &mut joining, reception));
        if let Err(error) = &formed {
            talks.fail(error.clone());
        }

        // With no newcomer, no member can be for a new generation, so there is nothing to settle.
        let moves_over = !matches!(formed, Ok(None)) && ballot::decide(&talks, formed.is_ok());
        match (moves_over, formed) {
            (true, Ok(Some(grown))) => {
                joining.into_iter().for_each(JoiningRank::admit);
                grown.node().device.lock().clone_from(&self.node().device.lock());
                if let Some(join_listener) = join_listener {
                    grown.node().keep_open(Arc::clone(join_listener));
                }
                Ok(grown)
            }
            (_, formed) => {
                let setback = formed.err();
                old.check_before(&old.members).map_err(|error| error.context("grow"))?;
                if let Some(setback) = setback.filter(|_| self.rank() == 0) {
                    warn(format_args!("the job goes on without its newcomers: {setback}"));
                }
                // Not a new group, since making one could fail on some members and not on others.
                Ok(Self { is_newcomer: false, ..self.clone() })
            }
        }
    }

    fn reception(&self, join_listener: &JoinListener) -> CommResult<Reception> {
        join_listener.reception(&self.node().settings, self.node().job.local_address())
    }

    /// Forms the next generation, if any member has a newcomer. A failure of `talks` ends the attempt.
    fn meet(
        &self,
        talks: &Scope,
        mut offers: Vec<Offer>,
        joining: &mut Vec<JoiningRank>,
        reception: Option<Reception>,
    ) -> CommResult<Option<ProcessGroup>> {
        let first_after = |offers: &[Offer]| {
            let counts = offers.iter().map(|offer| offer.0);
            counts.fold(self.world_size(), usize::saturating_add).min(MAX_WORLD_SIZE)
        };
        let (first, world_size) = (first_after(&offers[..self.rank()]), first_after(&offers));
        let Some(place) = offers[0].1.take().filter(|_| world_size > self.world_size()) else {
            return Ok(None);
        };
        let own = Invitation {
            place: place?,
            rank: self.rank(),
            world_size,
            min_ranks: self.min_ranks(),
        };
        joining.truncate(world_size - first);
        for (rank, newcomer) in (first..).zip(&*joining) {
            newcomer.invite(Invitation { rank, ..own.clone() });
        }

        let mut settings = self.node().settings.clone();
        settings.local_rank = Some(self.local_rank());
        let attempt = Attempt::begin(settings, own, reception)?;
        attempt
            .finish(|| {
                talks.check_before(&talks.members)?;
                let Some(index) = joining.iter().position(JoiningRank::has_left) else {
                    return Ok(());
                };
                let message = format!("the one that was to be rank {} went away", first + index);
                Err(CommError::new(ErrorKind::Startup, message))
            })
            .map(Some)
    }
}
