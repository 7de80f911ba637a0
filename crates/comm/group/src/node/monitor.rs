//! Collects what the control connections tell of other ranks, for operations to look up.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use burnring_control::{Departure, Observer};
use burnring_core::{Backend, CommError, ErrorKind, Rank};
use burnring_trace::Recorder;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::sleep::Sleepers;

#[derive(Default)]
pub(crate) struct Monitor {
    /// In the order in which they were seen.
    departures: Mutex<Vec<(Rank, Departure)>>,
    departed: Condvar,
    groups: Mutex<HashMap<u64, Arc<Health>>>,
    /// The groups that were last dropped here. Slower members may still ask about them.
    dropped: Mutex<VecDeque<u64>>,
    troubled: AtomicBool,
    pub(crate) sleepers: Sleepers,
    pub(crate) recorder: Arc<Recorder>,
}

/// The state of one group on this rank.
#[derive(Default)]
pub(crate) struct Health {
    /// How many native collectives this rank has begun.
    pub(crate) entered: AtomicU64,
    pub(crate) failure: Mutex<Option<Failure>>,
    /// Set during a call to a backend that cannot watch the other ranks itself.
    pub(crate) blind_call: Mutex<Option<BlindCall>>,
}

type BlindCall = (Arc<[Rank]>, Arc<RwLock<Box<dyn Backend>>>);

/// The end of a group, which a rank that meets it tells all others.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) group: u64,
    /// The first collective that cannot finish. A slower rank may still finish earlier ones.
    pub(crate) from: u64,
    pub(crate) cause: CommError,
}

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
    pub(crate) fn troubled(&self) -> bool {
        self.troubled.load(Ordering::SeqCst)
    }

    pub(crate) fn departures_among(&self, ranks: &[Rank]) -> Vec<(Rank, Departure)> {
        let departures = self.departures.lock();
        departures.iter().copied().filter(|(rank, _)| ranks.contains(rank)).collect()
    }

    pub(crate) fn await_departure(&self, rank: Rank, limit: Duration) {
        let mut departures = self.departures.lock();
        let present =
            |departures: &mut Vec<(Rank, _)>| departures.iter().all(|gone| gone.0 != rank);
        self.departed.wait_while_for(&mut departures, present, limit);
    }

    /// Ends a group. The first cause stands, and is returned.
    pub(crate) fn record(&self, failure: Failure) -> CommError {
        let health = self.health(failure.group);
        let cause = {
            let (from, mut known) = (failure.from, health.failure.lock());
            let known = known.get_or_insert(failure);
            self.recorder.group_failed(known.group, &known.cause);
            known.from = known.from.min(from);
            known.cause.clone()
        };
        self.raise_alarm();
        health.abort_blind_call(|_| Some(cause.clone()));
        cause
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
        self.recorder.departed(rank, how != Departure::Left, how);
        self.departures.lock().push((rank, how));
        self.departed.notify_all();
        self.raise_alarm();
        // A native round follows each blind call, so no member can have finished with this one.
        for health in self.groups.lock().values() {
            health.abort_blind_call(|members| {
                let member = members.iter().position(|member| *member == rank)?;
                Some(CommError::new(ErrorKind::RankLost, format!("rank {member} {how}")))
            });
        }
    }

    fn notified(&self, _from: Rank, notice: &[u8]) {
        if let Ok(failure) = postcard::from_bytes(notice) {
            self.record(failure);
        }
    }

    /// The question is a group's id, and the answer how many of its collectives this rank has begun.
    fn answer(&self, _from: Rank, question: &[u8]) -> Vec<u8> {
        if let Some(answer) = super::recording::answer(&self.recorder, question) {
            return answer;
        }
        let group = question.try_into().map(u64::from_le_bytes).ok();
        let health = group.and_then(|group| self.groups.lock().get(&group).cloned());
        health.map_or(0, |health| health.entered.load(Ordering::SeqCst)).to_le_bytes().into()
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
        assert_eq!(monitor.answer(0, &7_u64.to_le_bytes()), 30_u64.to_le_bytes());
    }

    #[test]
    fn no_notice_or_question_causes_a_panic() {
        let cause = CommError::new(ErrorKind::RankLost, "rank 2 died").about([2]);
        let notice = postcard::to_stdvec(&Failure { group: 7, from: 3, cause }).unwrap();
        crate::fuzz::mutations_of(&notice, |bytes| {
            let monitor = Monitor::default();
            monitor.notified(1, bytes);
            monitor.answer(1, bytes);
            monitor.troubled().then_some(()).ok_or("unreadable")
        });
    }
}
