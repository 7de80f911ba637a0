//! Collects what the control connections tell of other ranks, for operations to look up.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, RwLock, Weak};
use std::time::Duration;

use burnring_control::{Departure, MAX_NOTICE_BYTES, Observer};
use burnring_core::wire::Links;
use burnring_core::{Backend, CommError, ErrorKind, Rank, warn};
use burnring_ir::TensorError;
use burnring_trace::Recorder;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::sleep::Sleepers;
use super::votes::Votes;
use crate::logic::deadlock::Standing;
use crate::logic::{Failure, Report};
use crate::waits::{Finding, Waits};

#[derive(Default)]
pub(crate) struct Monitor {
    /// In the order in which they were seen.
    departures: Mutex<Vec<(Rank, Departure)>>,
    news: Mutex<u64>,
    more_news: Condvar,
    links: Mutex<Weak<Mutex<Links>>>,
    groups: Mutex<HashMap<u64, Arc<Health>>>,
    /// The groups that were last dropped here. Slower members may still ask about them.
    dropped: Mutex<VecDeque<u64>>,
    troubled: AtomicBool,
    pub(crate) sleepers: Sleepers,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) waits: Waits,
}

/// The state of one group on this rank.
#[derive(Default)]
pub(crate) struct Health {
    /// How many native collectives this rank has begun.
    pub(crate) entered: AtomicU64,
    /// How many of them it has finished.
    pub(crate) finished: AtomicU64,
    pub(crate) failure: Mutex<Option<Failure>>,
    /// The earliest collective that this rank has told the others cannot finish.
    pub(crate) told_from: Mutex<Option<u64>>,
    /// Whether this rank has called `shrink`.
    pub(crate) shrunk: AtomicBool,
    /// What ends that call, which `failure` does not.
    pub(crate) shrink_deadlock: OnceLock<CommError>,
    /// The last report of each rank of the job that has.
    pub(crate) reports: Mutex<HashMap<Rank, Report>>,
    pub(crate) votes: Mutex<Votes>,
    /// Set during a call to a backend that cannot watch the other ranks itself.
    pub(crate) blind_call: Mutex<Option<BlindCall>>,
}

type BlindCall = (Arc<[Rank]>, Arc<RwLock<Box<dyn Backend>>>);

/// What one rank tells others, about the group with this id.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Failed(u64, Failure),
    Shrinking(u64, Report),
    Deadlocked(Finding),
    /// Its `shrink` has ended in a deadlock, which members outside the circle would take for a lost quorum.
    ShrinkDeadlocked(u64, CommError),
}

/// What one rank asks another. The answer is a number unless another type is named.
#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// How many collectives of the group with this id have you begun?
    Entered(u64),
    /// How many bytes has your data link to me taken?
    Sent,
    /// Will you vote no on the turn of the group with this id, in this round? The answer is 1 or 0.
    Revoke(u64, u64),
    /// What is your [`Standing`] in the group with this id?
    Standing(u64),
    /// Are you [`Blocked`](crate::logic::deadlock::Blocked)?
    Blocked,
}

/// How long the control thread waits for an operation to end its turn on the links.
const TURN: Duration = Duration::from_millis(20);

impl Monitor {
    pub(crate) fn health(&self, group: u64) -> Arc<Health> {
        self.groups.lock().entry(group).or_default().clone()
    }

    pub(crate) fn forget(&self, group: u64) {
        const REMEMBERED: usize = 1024;
        let mut dropped = self.dropped.lock();
        dropped.push_back(group);
        if dropped.len() > REMEMBERED
            && let Some(oldest) = dropped.pop_front()
        {
            self.groups.lock().remove(&oldest);
        }
    }

    /// False until any rank has departed or any group has failed.
    #[inline]
    pub(crate) fn troubled(&self) -> bool {
        self.troubled.load(Ordering::SeqCst)
    }

    pub(crate) fn departures_among(&self, ranks: &[Rank]) -> Vec<(Rank, Departure)> {
        let departures = self.departures.lock();
        departures.iter().copied().filter(|(rank, _)| ranks.contains(rank)).collect()
    }

    pub(super) fn meter(&self, links: &Arc<Mutex<Links>>) {
        *self.links.lock() = Arc::downgrade(links);
    }

    pub(crate) fn await_departure(&self, rank: Rank, limit: Duration) {
        let present = |_: &mut u64| self.departures_among(&[rank]).is_empty();
        self.more_news.wait_while_for(&mut self.news.lock(), present, limit);
    }

    /// A number that grows with each departure and each report.
    pub(crate) fn news(&self) -> u64 {
        *self.news.lock()
    }

    pub(crate) fn await_news(&self, seen: u64, limit: Duration) {
        self.more_news.wait_while_for(&mut self.news.lock(), |news| *news == seen, limit);
    }

    fn announce(&self) {
        *self.news.lock() += 1;
        self.more_news.notify_all();
    }

    /// Ends a group. The first cause stands, and is returned.
    pub(crate) fn record(&self, group: u64, failure: Failure) -> CommError {
        let health = self.health(group);
        let cause = {
            let mut known = health.failure.lock();
            let cause = failure.merge_into(&mut known);
            self.recorder.group_failed(group, &cause);
            cause
        };
        self.raise_alarm();
        health.abort_blind_call(|_| Some(cause.clone()));
        cause
    }

    fn sent_to(&self, rank: Rank) -> Option<u64> {
        let links = self.links.lock().upgrade()?;
        links.try_lock_for(TURN)?.sent_to(rank)
    }

    fn standing(&self, group: u64, asker: Rank) -> Option<Standing> {
        // First, so that the counts are final if it is true.
        let has_dropped = self.dropped.lock().contains(&group);
        let health = self.groups.lock().get(&group).cloned().unwrap_or_default();
        let entered = health.entered.load(Ordering::SeqCst);
        let has_shrunk = health.shrunk.load(Ordering::SeqCst);
        Some(Standing { entered, has_shrunk, has_dropped, sent: self.sent_to(asker)? })
    }

    fn raise_alarm(&self) {
        self.troubled.store(true, Ordering::SeqCst);
        self.sleepers.wake_all();
    }
}

impl Health {
    fn abort_blind_call(&self, cause: impl FnOnce(&[Rank]) -> Option<CommError>) {
        if let Some((members, backend)) = &*self.blind_call.lock()
            && let (Some(cause), Ok(backend)) = (cause(members), backend.try_read())
        {
            backend.abort(&cause);
        }
    }
}

impl Observer for Monitor {
    fn departed(&self, rank: Rank, how: Departure) {
        self.recorder.departed(rank, how != Departure::Left && !how.is_own_fault(), how);
        // First, or a thread could find the departure in one look and miss it in the next.
        self.troubled.store(true, Ordering::SeqCst);
        self.departures.lock().push((rank, how));
        self.announce();
        self.raise_alarm();
        // A native round follows each blind call, so no member can have finished with this one.
        for health in self.groups.lock().values() {
            health.abort_blind_call(|members| {
                let member = members.iter().position(|member| *member == rank)?;
                Some(CommError::new(ErrorKind::RankLost, format!("rank {member} {how}")))
            });
        }
    }

    fn notified(&self, from: Rank, notice: &[u8]) {
        match postcard::from_bytes(notice) {
            Ok(Notice::Failed(group, failure)) => drop(self.record(group, failure)),
            Ok(Notice::Shrinking(group, report)) => {
                self.health(group).reports.lock().insert(from, report);
                self.announce();
            }
            Ok(Notice::Deadlocked(finding)) => finding.enforce(self),
            Ok(Notice::ShrinkDeadlocked(group, cause)) => {
                self.health(group).shrink_deadlock.get_or_init(|| cause);
                self.announce();
            }
            Err(error) => {
                warn(format_args!("rank {from} sent a notice that is not valid: {error}"))
            }
        }
    }

    fn answer(&self, from: Rank, question: &[u8]) -> Vec<u8> {
        if let Some(answer) = super::recording::answer(&self.recorder, question) {
            return answer;
        }
        let answer = match postcard::from_bytes(question) {
            Ok(Question::Entered(group)) => {
                let health = self.groups.lock().get(&group).cloned();
                Some(health.map_or(0, |health| health.entered.load(Ordering::SeqCst)))
            }
            Ok(Question::Sent) => self.sent_to(from),
            Ok(Question::Revoke(group, round)) => {
                Some(self.health(group).votes.lock().revoke(round).into())
            }
            Ok(Question::Standing(group)) => return encode(self.standing(group, from)),
            Ok(Question::Blocked) => return encode(self.waits.blocked()),
            Err(_) => None,
        };
        answer.map_or_else(Vec::new, |number| number.to_le_bytes().into())
    }
}

/// No bytes stand for no answer.
fn encode(answer: Option<impl Serialize>) -> Vec<u8> {
    let bytes = answer.and_then(|answer| postcard::to_stdvec(&answer).ok());
    bytes.filter(|bytes| bytes.len() <= MAX_NOTICE_BYTES).unwrap_or_default()
}

/// Cuts text that is to be sent to other ranks down to a length that always fits.
pub(crate) fn brief(text: impl fmt::Display) -> String {
    TensorError::new(text).root_cause().to_owned()
}

/// A stalled call finds the failure in its next turn, and tells the other members.
pub(crate) fn fail_stalled(monitor: &Monitor, group: u64, cause: CommError) {
    let from = monitor.health(group).finished.load(Ordering::SeqCst);
    monitor.record(group, Failure { from, cause });
}

impl Finding {
    pub(crate) fn enforce(self, monitor: &Monitor) {
        let mut list = monitor.waits.list.lock();
        let rosters = std::mem::take(&mut list.rosters);
        if rosters.is_empty() {
            return;
        }
        list.untold = Some(self.clone());
        drop(list);
        for (group, (members, rank)) in rosters {
            if self.groups.get(&members[rank]).is_some_and(|groups| groups.contains(&group)) {
                let about = (0..members.len()).filter(|it| self.groups.contains_key(&members[*it]));
                let cause = CommError::new(ErrorKind::Deadlock, &self.message).about(about);
                if self.ends_shrinks {
                    monitor.health(group).shrink_deadlock.get_or_init(|| cause.clone());
                }
                fail_stalled(monitor, group, cause);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_has_finished_with_a_group_is_no_latecomer() {
        let monitor = Monitor::default();
        monitor.health(7).entered.store(30, Ordering::SeqCst);
        monitor.forget(7);
        let question = postcard::to_stdvec(&Question::Entered(7)).unwrap();
        assert_eq!(monitor.answer(0, &question), 30_u64.to_le_bytes());
    }

    #[test]
    fn no_notice_or_question_causes_a_panic() {
        let cause = CommError::new(ErrorKind::RankLost, "rank 2 died").about([2]);
        let notice = postcard::to_stdvec(&Notice::Failed(7, Failure { from: 3, cause })).unwrap();
        crate::fuzz::mutations_of(&notice, |bytes| {
            let monitor = Monitor::default();
            monitor.notified(1, bytes);
            monitor.answer(1, bytes);
            monitor.troubled().then_some(()).ok_or("unreadable")
        });
    }
}
