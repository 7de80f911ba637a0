//! Sums across ranks, through the group's own all-reduce.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use burn_backend::TensorData;
use burnring_core::{Rank, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};
use parking_lot::Mutex;

use super::mesh::Mesh;
use crate::collective::Across;
use crate::sync::{Parcel, Promise};

/// A *lane* is a subgroup and a thread for one set of ranks, made when they first reduce together.
/// It makes its calls in the order that the driver announced them, whichever input is ready first.
pub(super) struct Lanes(Mutex<Option<Open>>);

struct Open {
    parent: ProcessGroup,
    lanes: HashMap<Vec<Rank>, mpsc::Sender<Call>>,
}

/// Brings this rank's part and the promise of the total, once the part is ready.
type Call = mpsc::Receiver<(Parcel, Promise)>;

impl Lanes {
    pub(super) fn new(parent: ProcessGroup) -> Self {
        Self(Mutex::new(Some(Open { parent, lanes: HashMap::new() })))
    }

    /// Lets each thread end after the calls that it has.
    pub(super) fn close(&self) {
        let open = self.0.lock().take();
        drop(open);
    }
}

impl Mesh {
    pub(super) fn across(self: &Arc<Self>, ranks: &[Rank]) -> Across {
        let (sender, call) = mpsc::channel();
        match self.lane(ranks.to_vec()).map(|lane| _ = lane.send(call)) {
            Ok(()) => Box::new(move |part, total| _ = sender.send((part, total))),
            Err(error) => Box::new(|_, total| total.keep(Err(error))),
        }
    }

    fn lane(self: &Arc<Self>, ranks: Vec<Rank>) -> Result<mpsc::Sender<Call>, TensorError> {
        let mut open = self.lanes.0.lock();
        let open = open.as_mut().ok_or_else(|| TensorError::new("the router was closed"))?;
        if let Some(lane) = open.lanes.get(&ranks) {
            return Ok(lane.clone());
        }
        let ((lane, calls), parent) = (mpsc::channel(), open.parent.clone());
        let members = ranks.clone();
        self.spawn("lane", move |mesh| mesh.run_lane(&parent, &members, calls))?;
        Ok(open.lanes.entry(ranks).or_insert(lane).clone())
    }

    fn run_lane(&self, parent: &ProcessGroup, ranks: &[Rank], calls: mpsc::Receiver<Call>) {
        let mut group = parent.subgroup(ranks).map_err(|error| self.explain(ranks, &error));
        for (part, total) in calls.into_iter().flatten() {
            let part = part.map_or_else(Handle::Errored, Handle::<TensorData>::Existing);
            let sum = group.clone().and_then(|group| {
                group.all_reduce(part, ReduceOp::Sum).map_err(|error| self.explain(ranks, &error))
            });
            if let Err(error) = &sum {
                group = Err(error.clone());
            }
            total.keep(sum.and_then(Handle::into_result));
        }
    }
}
