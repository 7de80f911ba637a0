//! Sums across ranks, through the group's own all-reduce.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use burn_backend::TensorData;
use burnring_core::{CommResult, Rank, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::commands::Team;
use burnring_ir::{Handle, TensorError};
use parking_lot::Mutex;

use super::mesh::Mesh;
use crate::collective::Across;
use crate::sync::{Parcel, Promise};

/// A *lane* is a subgroup and a thread for one team, made when it first reduces. It makes its calls
/// in the order that the driver announced them, whichever input is ready first. Teams on the same
/// ranks cannot share one, since the input of one may be the output of another that is announced later.
pub(super) struct Lanes(Mutex<Option<Open>>);

struct Open {
    parent: ProcessGroup,
    lanes: HashMap<Team, mpsc::Sender<Call>>,
    /// For each set of ranks, what hangs up once its newest lane has its subgroup.
    forming: HashMap<Vec<Rank>, mpsc::Receiver<()>>,
}

/// Brings this rank's part and the promise of the total, once the part is ready.
type Call = mpsc::Receiver<(Parcel, Promise)>;

impl Lanes {
    pub(super) fn new(parent: ProcessGroup) -> Self {
        Self(Mutex::new(Some(Open { parent, lanes: HashMap::new(), forming: HashMap::new() })))
    }

    /// Lets each thread end after the calls that it has.
    pub(super) fn close(&self) {
        let open = self.0.lock().take();
        drop(open);
    }
}

impl Mesh {
    pub(super) fn across(self: &Arc<Self>, team: &Team) -> Across {
        let (sender, call) = mpsc::channel();
        match self.lane(team).map(|lane| _ = lane.send(call)) {
            Ok(()) => Box::new(move |part, total| _ = sender.send((part, total))),
            Err(error) => Box::new(|_, total| total.keep(Err(error))),
        }
    }

    fn lane(self: &Arc<Self>, team: &Team) -> Result<mpsc::Sender<Call>, TensorError> {
        let mut open = self.lanes.0.lock();
        let open = open.as_mut().ok_or_else(|| TensorError::new("the router was closed"))?;
        if let Some(lane) = open.lanes.get(team) {
            return Ok(lane.clone());
        }
        let ((lane, calls), parent) = (mpsc::channel(), open.parent.clone());
        let (ranks, (formed, forming)) = (team.ranks.clone(), mpsc::channel());
        let earlier = open.forming.insert(ranks.clone(), forming);
        self.spawn("lane", move |mesh| {
            // Subgroups of the same ranks are told apart only by the order in which they are made.
            earlier.into_iter().flatten().for_each(drop);
            let group = parent.subgroup(&ranks);
            drop(formed);
            mesh.run_lane(group, &ranks, calls);
        })?;
        Ok(open.lanes.entry(team.clone()).or_insert(lane).clone())
    }

    fn run_lane(
        &self,
        group: CommResult<ProcessGroup>,
        ranks: &[Rank],
        calls: mpsc::Receiver<Call>,
    ) {
        let mut group = group.map_err(|error| self.explain(ranks, &error));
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
