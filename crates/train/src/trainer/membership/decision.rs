//! Works out from what each rank reports who trains next, and where their state comes from. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use burnring_core::Rank;
use serde::{Deserialize, Serialize};

use crate::plan::{PlanConfig, Shape};

/// What a rank has of the state of training.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) replica: usize,
    /// Among the ranks of its replica, of which there are `size`.
    pub(super) position: usize,
    pub(super) size: usize,
    /// Ranks with the same one have one state between them. Under DiLoCo each replica has its own.
    pub(super) state: usize,
    /// Which of the `parts` of that state it has.
    pub(super) part: usize,
    pub(super) parts: usize,
}

/// Where a rank is in its program. A step can wait, go back or begin on a spare. Work between steps cannot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::trainer) enum Turn {
    Step,
    /// A call for a step that will return `None`.
    End,
    BetweenSteps,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) place: Option<Place>,
    /// Its place before that, as long as it still has that state too.
    pub(super) former: Option<Place>,
    /// How many turns it has finished, and how many of those it has taken itself in this layout.
    pub(super) turns: (u64, u64),
    pub(super) is_founder: bool,
    /// Whether its weights are still those that the program made.
    pub(super) is_untrained: bool,
    /// `None` for a spare, which waits to be needed.
    pub(super) turn: Option<Turn>,
    pub(super) is_new_process: bool,
    pub(super) stop: bool,
    pub(super) admit: bool,
    pub(super) has_waited_too_long: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Stay,
    Grow,
    /// For as many ranks as this.
    Wait(usize),
    Rebuild(Box<Layout>),
    /// There are fewer than this many.
    TooFewRanks(usize),
    /// Only a checkpoint can help, and only a step can go back to one.
    StateIsIncomplete,
    StateIsGone,
}

#[derive(Debug, PartialEq)]
pub(super) struct Layout {
    pub(super) config: PlanConfig,
    pub(super) shape: Shape,
    /// The ranks that train, in the order of the plan.
    pub(super) ranks: Vec<Rank>,
    /// The one whose progress counts.
    pub(super) leader: Rank,
    pub(super) source: Source,
}

#[derive(Debug, PartialEq)]
pub(super) enum Source {
    /// The models as the program makes them.
    Start,
    Peers {
        /// By rank, those that it takes its state from.
        sources: Vec<Vec<Rank>>,
        /// Whether that is the one which they had in their former places.
        is_former: bool,
    },
    Checkpoint,
}

/// `reports` are by rank. Unless the ranks `are_formed`, they have no groups to train in.
pub(super) fn decide(
    reports: &[Report],
    config: &PlanConfig,
    min_ranks: usize,
    are_formed: bool,
) -> Decision {
    let any = |holds: fn(&Report) -> bool| reports.iter().any(holds);
    let holders = (0..reports.len()).filter(|&rank| reports[rank].place.is_some());
    let furthest = holders.clone().min_by_key(|&rank| Reverse(reports[rank].turns));
    let Some(leader) = furthest.or(reports.iter().position(|it| it.is_founder)) else {
        return Decision::StateIsGone;
    };
    let is_between_steps = any(|it| it.turn == Some(Turn::BetweenSteps));
    let may_wait = !is_between_steps && !any(|it| it.stop);
    let goes_on = may_wait && !any(|it| it.turn == Some(Turn::End));
    let is_eligible = |&rank: &Rank| reports[rank].turn.is_some() || !is_between_steps;
    let eligible = Vec::from_iter((0..reports.len()).filter(is_eligible));
    let fitted = config.fitted(eligible.len());
    if any(|it| it.admit) && may_wait && (goes_on || fitted.is_none()) {
        return Decision::Grow;
    }
    let Some((config, shape)) = fitted.filter(|_| !goes_on || reports.len() >= min_ranks) else {
        let needed = config.fewest_ranks().max(if goes_on { min_ranks } else { 0 });
        let is_patient = may_wait && !any(|it| it.has_waited_too_long);
        return if is_patient { Decision::Wait(needed) } else { Decision::TooFewRanks(needed) };
    };
    if are_formed && (!goes_on || shape.ranks() == holders.count()) {
        return Decision::Stay;
    }

    let ranks = arrange(reports, &eligible, shape);
    let is_former = complete_states(reports.iter().map(|it| it.place)).is_empty();
    let place = |report: &Report| if is_former { report.former } else { report.place };
    let states = complete_states(reports.iter().map(place));
    let source = match (furthest, states.values().next()) {
        (None, _) => Source::Start,
        (_, Some(first)) => {
            // A replica goes on from its own state if it can.
            let mut of_replica = vec![None; shape.replicas];
            for (index, &rank) in ranks.iter().enumerate() {
                let own = place(&reports[rank]).and_then(|place| states.get(&place.state));
                let chosen = &mut of_replica[shape.locate(index).0];
                *chosen = chosen.or(own);
            }
            let mut sources = vec![Vec::new(); reports.len()];
            for (index, &rank) in ranks.iter().enumerate() {
                sources[rank].clone_from(of_replica[shape.locate(index).0].unwrap_or(first));
            }
            Source::Peers { sources, is_former }
        }
        _ if reports[leader].is_untrained => Source::Start,
        _ if is_between_steps => return Decision::StateIsIncomplete,
        _ => Source::Checkpoint,
    };
    Decision::Rebuild(Box::new(Layout { config, shape, ranks, leader, source }))
}

/// The holders of each state of which no part is lost.
fn complete_states(places: impl Iterator<Item = Option<Place>>) -> BTreeMap<usize, Vec<Rank>> {
    let mut states: BTreeMap<usize, (Vec<Rank>, BTreeSet<usize>, usize)> = BTreeMap::new();
    for (rank, place) in places.enumerate() {
        let Some(Place { state, part, parts, .. }) = place else { continue };
        let (holders, held, _) =
            states.entry(state).or_insert((Vec::new(), BTreeSet::new(), parts));
        holders.push(rank);
        held.insert(part);
    }
    let complete = states.into_iter().filter(|(_, (_, held, parts))| held.len() == *parts);
    complete.map(|(state, (holders, ..))| (state, holders)).collect()
}

/// Picks the ranks for `shape`. The fullest replicas stay as they are, which moves the least state and keeps
/// neighbours together. The other ranks fill the gaps, if possible in the position that they had.
fn arrange(reports: &[Report], eligible: &[Rank], shape: Shape) -> Vec<Rank> {
    let place = |rank: Rank| reports[rank].place.filter(|place| place.size == shape.size);
    let mut members: BTreeMap<usize, usize> = BTreeMap::new();
    eligible
        .iter()
        .filter_map(|&rank| place(rank))
        .for_each(|it| *members.entry(it.replica).or_default() += 1);
    let mut kept = Vec::from_iter(members.keys().copied());
    kept.sort_by_key(|replica| Reverse(members[replica]));
    kept.truncate(shape.replicas);
    kept.sort_unstable();

    let (mut free, mut ranks) = (eligible.to_vec(), vec![None; shape.ranks()]);
    for (same_replica, same_position) in [(true, true), (false, true), (false, false)] {
        for (index, chosen) in ranks.iter_mut().enumerate().filter(|(_, chosen)| chosen.is_none()) {
            let (replica, position) = shape.locate(index);
            let suits = |&rank: &Rank| {
                (!same_replica
                    || place(rank).is_some_and(|it| Some(&it.replica) == kept.get(replica)))
                    && (!same_position || place(rank).is_some_and(|it| it.position == position))
            };
            *chosen = free.iter().position(suits).map(|at| free.remove(at));
        }
    }
    ranks.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a rank: its replica and its position among two, or `-` for a spare.
    fn reports(ranks: &str, turn: Turn) -> Vec<Report> {
        let report = |word: &str| {
            let place = word.split_once('.').map(|(replica, position)| {
                let [replica, position] = [replica, position].map(|it| it.parse().unwrap());
                Place { replica, position, size: 2, state: 0, part: position, parts: 2 }
            });
            let (
                former,
                turns,
                is_untrained,
                is_founder,
                is_new_process,
                stop,
                admit,
                has_waited_too_long,
            ) = Default::default();
            let turn = place.map(|_| turn);
            Report {
                place,
                former,
                turns,
                is_untrained,
                is_founder,
                turn,
                is_new_process,
                stop,
                admit,
                has_waited_too_long,
            }
        };
        ranks.split(' ').map(report).collect()
    }

    fn after_loss(plan: &str, reports: &[Report]) -> Decision {
        decide(reports, &plan.parse().unwrap(), 1, false)
    }

    fn layout(plan: &str, reports: &[Report]) -> Layout {
        match after_loss(plan, reports) {
            Decision::Rebuild(layout) => *layout,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn whole_replicas_keep_their_places_and_the_rest_fill_gaps() {
        let ranks = |plan, ranks| layout(plan, &reports(ranks, Turn::Step)).ranks;
        assert_eq!(ranks("fsdp=2", "0.1 1.0 1.1"), [1, 2]);
        assert_eq!(ranks("fsdp=2", "0.1 1.0 1.1 -"), [3, 0, 1, 2]);
        assert_eq!(ranks("fsdp=2", "0.1 1.0 1.1 2.0"), [3, 0, 1, 2]);
        assert_eq!(ranks("pipeline=2", "0.0 1.0 1.1 -"), [0, 1, 3, 2]);
    }

    #[test]
    fn a_part_that_no_rank_has_sends_a_step_to_the_checkpoint_and_fails_other_work() {
        assert_eq!(layout("fsdp=2", &reports("0.1 1.1", Turn::Step)).source, Source::Checkpoint);
        assert_eq!(
            after_loss("fsdp=2", &reports("0.1 1.1", Turn::BetweenSteps)),
            Decision::StateIsIncomplete
        );
        assert_eq!(after_loss("fsdp=2", &reports("- -", Turn::Step)), Decision::StateIsGone);
    }

    #[test]
    fn a_spare_cannot_do_work_between_steps() {
        assert_eq!(layout("fsdp=2", &reports("0.1 1.0 1.1 -", Turn::BetweenSteps)).ranks, [1, 2]);
        assert_eq!(
            after_loss("fsdp=2", &reports("0.1 -", Turn::BetweenSteps)),
            Decision::TooFewRanks(2)
        );
        assert_eq!(after_loss("fsdp=2", &reports("0.1", Turn::Step)), Decision::Wait(2));
    }

    #[test]
    fn replicas_with_states_of_their_own_keep_them_and_a_broken_one_copies_the_first() {
        let mut reports = reports("0.0 1.0 1.1 2.0 2.1 -", Turn::Step);
        reports.iter_mut().filter_map(|it| it.place.as_mut()).for_each(|it| it.state = it.replica);
        let sources = [[1, 2], [1, 2], [1, 2], [3, 4], [3, 4], [1, 2]].map(Vec::from);
        assert_eq!(
            layout("fsdp=2", &reports).source,
            Source::Peers { sources: sources.into(), is_former: false }
        );
    }
}
