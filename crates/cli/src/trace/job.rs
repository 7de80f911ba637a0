//! The dumps of one job, merged: each collective with all ranks' records of it, on one time axis.

use std::collections::{BTreeMap, BTreeSet};

use burnring_core::Rank;
use burnring_trace::dump::{Call, Dump, Group, Message};

pub(super) struct Job {
    pub(super) id: String,
    pub(super) world_size: usize,
    pub(super) dumps: BTreeMap<Rank, Dump>,
    /// For each rank, the moment when it joined, in seconds on the common axis.
    origins: BTreeMap<Rank, f64>,
}

/// One rank's record of a call.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub(super) dump: &'a Dump,
    pub(super) call: &'a Call,
}

impl Job {
    /// `dumps` are of one job, and each of another rank.
    pub(super) fn new(dumps: Vec<Dump>) -> Option<Self> {
        let first = dumps.first()?;
        let (id, world_size, epoch) = (first.job.clone(), first.world_size, first.taken_unix_us);
        let origin = |dump: &Dump| {
            (dump.rank, (dump.taken_unix_us as f64 - epoch as f64) / 1e6 - seconds(dump.taken_ns))
        };
        let origins = dumps.iter().map(origin).collect();
        let dumps = dumps.into_iter().map(|dump| (dump.rank, dump)).collect();
        let mut job = Self { id, world_size, dumps, origins };
        let shifts = job.shifts_of_hosts();
        for (rank, origin) in &mut job.origins {
            *origin += shifts.get(&job.dumps[rank].host).unwrap_or(&0.0);
        }
        Some(job)
    }

    /// A time in the dump of `rank`, in seconds on the common axis.
    pub(super) fn time(&self, rank: Rank, ns: u64) -> f64 {
        self.origins[&rank] + seconds(ns)
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.dumps
            .values()
            .flat_map(|dump| dump.calls.iter().map(move |call| Record { dump, call }))
    }

    /// By group and number, and each in order of rank.
    pub(super) fn collectives(&self) -> BTreeMap<(&str, u64), Vec<Record<'_>>> {
        let mut collectives = BTreeMap::<_, Vec<_>>::new();
        for record in self.records().filter(|record| record.call.message.is_none()) {
            collectives.entry((&*record.call.group, record.call.number)).or_default().push(record);
        }
        collectives
    }

    /// What to add to each host's clock. A collective ends at about the same time on all its ranks, so
    /// the median difference between two hosts' ends is that of their clocks.
    fn shifts_of_hosts(&self) -> BTreeMap<usize, f64> {
        let mut differences = BTreeMap::<(usize, usize), Vec<f64>>::new();
        for records in self.collectives().values() {
            let end = |it: &Record| Some((it.dump.host, self.time(it.dump.rank, it.span()?.1)));
            let ends: BTreeMap<_, _> = records.iter().filter_map(end).collect();
            let Some((&first, &base)) = ends.first_key_value() else { continue };
            for (&host, &end) in ends.iter().skip(1) {
                differences.entry((first, host)).or_default().push(base - end);
                differences.entry((host, first)).or_default().push(end - base);
            }
        }
        let mut shifts = BTreeMap::new();
        for start in self.dumps.values().map(|dump| dump.host).collect::<BTreeSet<_>>() {
            let mut reached = vec![(start, 0.0)];
            while let Some((host, shift)) = reached.pop() {
                if shifts.contains_key(&host) {
                    continue;
                }
                shifts.insert(host, shift);
                let neighbours = differences.range_mut((host, 0)..=(host, usize::MAX));
                reached.extend(neighbours.map(|((_, other), all)| (*other, shift + median(all))));
            }
        }
        shifts
    }
}

impl<'a> Record<'a> {
    pub(super) fn group(&self) -> &'a Group {
        group_in(self.dump, &self.call.group).expect("a dump is checked when it is read")
    }

    /// When it began and ended, if it succeeded.
    pub(super) fn span(&self) -> Option<(u64, u64)> {
        self.call.began_ns.zip(self.call.ended_ns).filter(|_| self.call.error.is_none())
    }

    /// The job's ranks at the other end of a message, or that may be.
    pub(super) fn peers(&self) -> Vec<Rank> {
        if let Some(Message { to: None, from: None, .. }) = self.call.message {
            let members: BTreeSet<_> = self.group().members.iter().copied().collect();
            return members.into_iter().filter(|rank| *rank != self.dump.rank).collect();
        }
        let ends = self.call.message.into_iter().flat_map(|it| it.to.into_iter().chain(it.from));
        let peers: BTreeSet<_> = ends.filter_map(|end| self.group().members.get(end)).collect();
        peers.into_iter().copied().collect()
    }
}

pub(super) fn group_in<'a>(dump: &'a Dump, id: &str) -> Option<&'a Group> {
    dump.groups.iter().find(|group| group.id == id)
}

pub(super) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

pub(super) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}
