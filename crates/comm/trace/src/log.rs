//! What the recorder keeps in memory.

use std::panic::Location;
use std::sync::Arc;

use burn_std::DType;
use burnring_core::{CommError, Rank, ReduceOp, dtype_name};

use crate::clock::Tick;
use crate::dump;

/// How many finished calls a dump has, and at most as many unfinished ones.
pub const CAPACITY: usize = 1024;
/// Room for unfinished calls, beyond which the ring grows.
const HEADROOM: usize = 64;
pub(crate) const MAX_DIMENSIONS: usize = 8;
const MAX_CAUSE_BYTES: usize = 1024;

pub(crate) struct Log {
    /// A ring in which an unfinished call keeps its place, however long it takes.
    pub(crate) entries: Vec<Entry>,
    cursor: usize,
    pub(crate) unfinished: usize,
    pub(crate) groups: Vec<Group>,
    pub(crate) departures: Vec<(Tick, dump::Departure)>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// An index into the log's groups.
    pub(crate) group: usize,
    pub(crate) number: u64,
    pub(crate) name: &'static str,
    pub(crate) location: &'static Location<'static>,
    pub(crate) tensor: Option<Layout>,
    pub(crate) op: Option<ReduceOp>,
    pub(crate) root: Option<Rank>,
    pub(crate) message: Option<dump::Message>,
    pub(crate) submitted: Tick,
    pub(crate) began: Option<Tick>,
    pub(crate) ended: Option<Tick>,
    pub(crate) error: Option<CommError>,
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    pub(crate) dimensions: u8,
    pub(crate) shape: [usize; MAX_DIMENSIONS],
    pub(crate) bytes: usize,
}

#[derive(Clone)]
pub(crate) struct Group {
    pub(crate) id: u64,
    pub(crate) members: Arc<[Rank]>,
    pub(crate) collectives: u64,
    pub(crate) messages: u64,
    pub(crate) failure: Option<(Tick, CommError)>,
    /// Whether a call has met the failure, after which further calls add nothing to a dump.
    pub(crate) failure_met: bool,
    pub(crate) dropped: bool,
}

impl Log {
    pub(crate) fn new() -> Self {
        let entries = Vec::with_capacity(CAPACITY + HEADROOM);
        Self { entries, cursor: 0, unfinished: 0, groups: Vec::new(), departures: Vec::new() }
    }

    /// Returns the entry's place, which is its own until it has ended.
    /// The entry is made where it will lie, since moving it costs more than filling it in.
    #[inline(always)]
    pub(crate) fn insert(&mut self, entry: impl FnOnce() -> Entry) -> usize {
        self.unfinished += 1;
        if self.entries.len() < CAPACITY + self.unfinished {
            self.entries.push(entry());
            return self.entries.len() - 1;
        }
        loop {
            let place = self.cursor;
            self.cursor = if place + 1 == self.entries.len() { 0 } else { place + 1 };
            if self.entries[place].ended.is_some() {
                self.entries[place].error = None;
                self.entries[place] = entry();
                return place;
            }
        }
    }

    /// Returns the group's index, which may be that of one that nothing refers to any more.
    pub(crate) fn add_group(&mut self, group: Group) -> usize {
        let free = self.groups_in_use(&self.entries).iter().position(|used| !used);
        let index = free.unwrap_or(self.groups.len());
        self.groups.splice(index..free.map_or(index, |free| free + 1), [group]);
        index
    }

    fn groups_in_use(&self, entries: &[Entry]) -> Vec<bool> {
        let mut used: Vec<_> = self.groups.iter().map(|group| !group.dropped).collect();
        entries.iter().for_each(|entry| used[entry.group] = true);
        used
    }

    /// Copies the latest finished calls and the earliest unfinished ones, which hold up the rest.
    pub(crate) fn excerpt(&self) -> Self {
        let (mut finished, mut unfinished): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|entry| entry.ended.is_some());
        finished.sort_by_key(|entry| entry.ended);
        unfinished.sort_by_key(|entry| entry.submitted);
        let kept = finished.into_iter().rev().take(CAPACITY);
        let entries = kept.chain(unfinished.into_iter().take(CAPACITY)).cloned().collect();
        Self { entries, groups: self.groups.clone(), departures: self.departures.clone(), ..*self }
    }

    /// Fills in `dump`, with times in the nanoseconds of `scale`.
    pub(crate) fn write_into(mut self, dump: &mut dump::Dump, scale: impl Fn(Tick) -> u64) {
        let id = |group: &Group| format!("{:x}", group.id);
        let group = |group: &Group| dump::Group {
            id: id(group),
            members: group.members.to_vec(),
            collectives: group.collectives,
            failed_ns: group.failure.as_ref().map(|(when, _)| scale(*when)),
            cause: group.failure.as_ref().map(|(_, error)| cause(error)),
        };
        let used = self.groups.iter().zip(self.groups_in_use(&self.entries));
        dump.groups = used.filter(|(_, used)| *used).map(|(used, _)| group(used)).collect();

        let call = |entry: &Entry| dump::Call {
            group: id(&self.groups[entry.group]),
            number: entry.number,
            name: entry.name.to_owned(),
            location: format!("{}:{}", entry.location.file(), entry.location.line()),
            tensor: entry.tensor.map(|Layout { dtype, dimensions, shape, bytes }| dump::Tensor {
                dtype: dtype_name(dtype),
                shape: shape[..dimensions.into()].iter().map(|size| *size as u64).collect(),
                bytes: bytes as u64,
            }),
            op: entry.op.map(|op| op.to_string()),
            root: entry.root,
            message: entry.message,
            submitted_ns: scale(entry.submitted),
            began_ns: entry.began.map(&scale),
            ended_ns: entry.ended.map(&scale),
            error: (entry.error.as_ref())
                .map(|it| dump::Error { kind: format!("{:?}", it.kind()), cause: cause(it) }),
        };
        self.entries.sort_by_key(|entry| (entry.submitted, entry.number));
        dump.calls = self.entries.iter().map(call).collect();
        let departure = |(seen, gone)| dump::Departure { seen_ns: scale(seen), ..gone };
        dump.departures = self.departures.into_iter().map(departure).collect();
    }
}

pub(crate) fn cause(error: &CommError) -> String {
    let mut text = error.to_string();
    if text.len() > MAX_CAUSE_BYTES {
        text.replace_range(text.floor_char_boundary(MAX_CAUSE_BYTES).., "...");
    }
    text
}
