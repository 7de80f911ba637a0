//! How the survivors of a group agree on its one successor.
//!
//! This is Paxos with no leader, in which a ballot is a set of ranks:
//!
//! - A rank's *side* is the members that it has not lost, seen exit or barred. A side only shrinks.
//!   Each rank reports its own to all whenever anything changes.
//! - When all ranks of a side report that same side, and it is a *quorum*, each *accepts* a successor:
//!   the one that any of them accepted last, or else the side itself.
//! - When all ranks of a side have accepted on that side, the successor is *decided*.
//!
//! Two quorums share a rank, so the later is within the earlier, and keeps any successor that may have
//! been decided. Ranks that exited do not count towards a quorum, so they might be all that two of them
//! share. That is ruled out too: a rank reports its side before it exits, and whoever reads a report
//! that bars it gives up before passing on any news of exits.
//!
//! With no further failure this takes two exchanges, from the time that the last survivor starts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use burnring_control::Departure;
use burnring_core::{CommError, CommResult, ErrorKind, Rank, RankList};
use serde::{Deserialize, Serialize};

type Ranks = BTreeSet<Rank>;

/// One rank's part in shrinking one group. All ranks are numbered as in that group.
pub struct Agreement {
    rank: Rank,
    hosts: Vec<usize>,
    patience: Duration,
    heartbeat_timeout: Duration,
    own: Report,
    published: Option<Report>,
    /// The links within the side that both ends have reported as lost, and since when.
    cuts: (BTreeSet<(Rank, Rank)>, Duration),
}

/// All that a rank has to say. A later report replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The members that the rank itself has no connection to any more.
    lost: Ranks,
    /// Those that are known to run no more.
    exited: Ranks,
    /// Those that must stay behind, though they may be alive and connected.
    barred: Ranks,
    /// The successor that it accepted last.
    pub accepted: Option<Ballot>,
    decided: Option<Vec<Rank>>,
}

/// A successor that a side has accepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    /// Sides that share a rank lie within each other, so the smaller is the later.
    side_len: usize,
    successor: Vec<Rank>,
}

/// What to do next.
#[derive(Debug)]
pub struct Step {
    /// To be sent to these ranks, in this order, before anything else.
    pub report: Option<(Vec<Rank>, Report)>,
    /// The successor's members. After an error the rank must resign from all members, since they may
    /// yet decide on a successor that it is in.
    pub outcome: Option<CommResult<Vec<Rank>>>,
}

impl Agreement {
    /// `hosts` has the host of each member, and `patience` is how long to wait for one to start.
    pub fn new(
        rank: Rank,
        hosts: Vec<usize>,
        patience: Duration,
        heartbeat_timeout: Duration,
    ) -> Self {
        let (own, cuts) = Default::default();
        Self { rank, hosts, patience, heartbeat_timeout, own, published: None, cuts }
    }

    /// Takes the time since the start, all departures so far, and each member's last report. That
    /// must be no older than the departures. Call it on any news, and every so often.
    pub fn step(
        &mut self,
        elapsed: Duration,
        departures: &[(Rank, Departure)],
        reports: &BTreeMap<Rank, Report>,
    ) -> Step {
        if let Err(reason) = self.advance(elapsed, departures, reports) {
            let behind = (0..self.hosts.len()).filter(|rank| !self.own.keeps(*rank));
            let message = format!("rank {} cannot go on: {reason}", self.rank);
            let error = CommError::new(ErrorKind::NoQuorum, message).about(behind);
            return Step { report: None, outcome: Some(Err(error)) };
        }
        let changed = self.published.as_ref() != Some(&self.own);
        let report = changed.then(|| {
            // Those left behind hear first, in case this rank is killed half-way through the list.
            let mut ranks: Vec<_> = (0..self.hosts.len()).filter(|to| *to != self.rank).collect();
            ranks.sort_by_key(|rank| self.own.keeps(*rank));
            (ranks, self.published.insert(self.own.clone()).clone())
        });
        Step { report, outcome: self.own.decided.clone().map(Ok) }
    }

    /// Brings this rank's report up to date, or says why it must give up.
    fn advance(
        &mut self,
        elapsed: Duration,
        departures: &[(Rank, Departure)],
        reports: &BTreeMap<Rank, Report>,
    ) -> Result<(), String> {
        self.learn(departures, reports)?;
        if let Some(successor) = reports.values().find_map(|report| report.decided.as_ref()) {
            return self.decide(successor.clone());
        }
        let unheard = |rank: &Rank| *rank != self.rank && !reports.contains_key(rank);
        let mut late: Vec<Rank> = self.side().into_iter().filter(unheard).collect();
        if elapsed >= self.patience {
            self.own.barred.extend(late.drain(..));
        }
        self.bar_cut_links(elapsed, reports);

        let side = self.side();
        let mut exited = self.own.exited.clone();
        if !is_quorum(&side, self.hosts.len(), &exited) {
            // A rank that is still to report may have seen these exit on its own host.
            exited.extend(departures.iter().filter(|it| it.1 == Departure::Died).map(|it| it.0));
            if late.is_empty() || !is_quorum(&side, self.hosts.len(), &exited) {
                return Err(self.shortfall(&side, departures, reports));
            }
        } else if late.is_empty() {
            self.vote(&side, reports)?;
        }
        let limit = self.patience.saturating_add(self.heartbeat_timeout.saturating_mul(4));
        if self.own.decided.is_none() && elapsed >= limit.saturating_mul(2) {
            return Err(format!("{} did not agree in {elapsed:.0?}", list(&side)));
        }
        Ok(())
    }

    fn learn(
        &mut self,
        departures: &[(Rank, Departure)],
        reports: &BTreeMap<Rank, Report>,
    ) -> Result<(), String> {
        for &(peer, how) in departures {
            self.own.lost.insert(peer);
            // Between hosts, a firewall may close a connection too.
            let is_local = self.hosts[peer] == self.hosts[self.rank];
            if how == Departure::Left || how == Departure::Died && is_local {
                self.own.exited.insert(peer);
            }
        }
        for report in reports.values() {
            self.own.exited.extend(&report.exited);
            self.own.barred.extend(&report.barred);
        }
        match departures.iter().find(|(_, how)| how.is_own_fault()) {
            Some((peer, how)) => Err(how.describe(format_args!("rank {peer}"), "it")),
            None => Ok(()),
        }
    }

    /// Bars one end of each link that is cut between two living ranks: the one with more such links,
    /// or else the higher. Every rank that hears both ends picks alike.
    fn bar_cut_links(&mut self, elapsed: Duration, reports: &BTreeMap<Rank, Report>) {
        let side = self.side();
        let lost_by = |rank| reports.get(&rank).into_iter().flat_map(|report| &report.lost);
        let mut cuts: BTreeSet<(Rank, Rank)> = (side.iter())
            .flat_map(|&one| lost_by(one).map(move |&other| (one, other)))
            .filter(|&(one, other)| side.contains(&other) && lost_by(other).any(|it| *it == one))
            .collect();
        if cuts != self.cuts.0 {
            self.cuts = (cuts.clone(), elapsed);
        }
        // Links that were cut together are noticed up to two heartbeats apart.
        if elapsed - self.cuts.1 < self.heartbeat_timeout / 4 {
            return;
        }
        loop {
            let degree = |rank: Rank| cuts.range((rank, 0)..(rank + 1, 0)).count();
            let Some(worst) = cuts.iter().map(|cut| cut.0).max_by_key(|rank| degree(*rank)) else {
                return;
            };
            cuts.retain(|&(one, other)| one != worst && other != worst);
            self.own.barred.insert(worst);
        }
    }

    fn vote(&mut self, side: &Ranks, reports: &BTreeMap<Rank, Report>) -> Result<(), String> {
        let others = || side.iter().filter_map(|rank| reports.get(rank));
        let same_side = |report: &Report| {
            (0..self.hosts.len()).all(|rank| report.keeps(rank) == side.contains(&rank))
        };
        if !others().all(same_side) {
            return Ok(());
        }
        let ballots = others().flat_map(|report| &report.accepted).chain(&self.own.accepted);
        let successor = match ballots.min_by_key(|ballot| ballot.side_len) {
            Some(last) => last.successor.clone(),
            None => side.iter().copied().collect(),
        };
        self.own.accepted = Some(Ballot { side_len: side.len(), successor: successor.clone() });
        match others().all(|report| report.accepted == self.own.accepted) {
            true => self.decide(successor),
            false => Ok(()),
        }
    }

    fn decide(&mut self, successor: Vec<Rank>) -> Result<(), String> {
        if !successor.contains(&self.rank) {
            return Err(format!("{} went on without it", RankList(&successor)));
        }
        if !successor.is_sorted_by(|a, b| a < b) || successor.last() >= Some(&self.hosts.len()) {
            return Err(format!("a peer broke the protocol by proposing ranks {successor:?}"));
        }
        self.own.decided = Some(successor);
        Ok(())
    }

    /// It is empty for a rank that is barred itself.
    fn side(&self) -> Ranks {
        let kept = |rank: &Rank| self.own.keeps(self.rank) && self.own.keeps(*rank);
        (0..self.hosts.len()).filter(kept).collect()
    }

    fn shortfall(
        &self,
        side: &Ranks,
        departures: &[(Rank, Departure)],
        reports: &BTreeMap<Rank, Report>,
    ) -> String {
        let Report { lost, exited, barred, .. } = &self.own;
        if side.is_empty() {
            let is_heard = |rank: &Rank| reports.values().any(|it| !it.lost.contains(rank));
            return match (lost - exited).into_iter().filter(is_heard).collect::<Ranks>() {
                cut if cut.is_empty() => {
                    "it called shrink too late; BURNRING_TIMEOUT is how long the others wait".into()
                }
                cut => format!("it is cut off from {}, and the others chose that end", list(&cut)),
            };
        }
        let fate = |rank: Rank| match departures.iter().find(|(peer, _)| *peer == rank) {
            Some((_, Departure::Died)) => "hung up, on a host where no survivor saw an exit",
            Some((_, Departure::Resigned)) => "found no quorum either",
            Some(_) => "cannot be reached",
            None if reports.contains_key(&rank) => "cannot reach all the others",
            None => "did not call shrink within BURNRING_TIMEOUT",
        };
        let mut fates = BTreeMap::<_, Ranks>::new();
        for &rank in (lost | barred).difference(exited) {
            fates.entry(fate(rank)).or_default().insert(rank);
        }
        let fates: Vec<_> =
            fates.iter().map(|(fate, who)| format!("{} {fate}", list(who))).collect();
        let voters = (0..self.hosts.len()).filter(|rank| !exited.contains(rank)).count();
        let share = match 2 * side.len() == voters {
            true => "half, but without the lowest,",
            false => "less than half",
        };
        format!(
            "its side ({}) is {share} of the {voters} ranks that may still be running: {}; exit, and \
             join again or restart from a checkpoint",
            list(side),
            fates.join(", and ")
        )
    }
}

impl Report {
    fn keeps(&self, rank: Rank) -> bool {
        ![&self.lost, &self.exited, &self.barred].iter().any(|ranks| ranks.contains(&rank))
    }
}

/// More than half of the ranks that may still be running, or exactly half with the lowest of them.
pub(crate) fn is_quorum(side: &Ranks, size: usize, exited: &Ranks) -> bool {
    let voters = || (0..size).filter(|rank| !exited.contains(rank));
    let has_lowest = voters().next().is_some_and(|lowest| side.contains(&lowest));
    2 * side.len() + usize::from(has_lowest) > voters().count()
}

fn list(ranks: &Ranks) -> String {
    RankList(&Vec::from_iter(ranks.iter().copied())).to_string()
}
