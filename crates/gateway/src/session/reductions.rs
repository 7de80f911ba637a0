//! Keeps the all-reduces that a client left unfinished from being matched with the next client's.
//!
//! The router matches the k-th calls of a set of devices, whoever makes them. So the parts that a
//! client never sent are made up for, with errored ones.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use burn_ir::{AllReduceOpIr, DistributedOperationIr, OperationIr, TensorIr};
use burnring_ir::{Handle, TensorError};
use burnring_router::{RouterTensor, RunnerChannel, RunnerClient, client, new_id};
use parking_lot::Mutex;

use crate::server::Replies;

/// Time for a host to answer that a client's socket is no more.
const ROUND_TRIP: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Reductions {
    state: Mutex<State>,
    /// Held while parts are made up, so that a new session cannot overtake them.
    settling: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    unfinished: Vec<Unfinished>,
    /// The sessions that have given parts, with `None` for those that may give no more.
    givers: HashMap<u64, Option<Replies>>,
    is_closed: bool,
}

struct Unfinished {
    call: AllReduceOpIr,
    members: BTreeSet<usize>,
    missing: BTreeSet<usize>,
    givers: Vec<u64>,
}

impl Reductions {
    /// Notes a part from the device at `position`. Returns false if its client is known to have gone.
    pub(super) fn accept(
        &self,
        (session, replies): (u64, &Replies),
        position: usize,
        members: BTreeSet<usize>,
        call: &AllReduceOpIr,
    ) -> bool {
        let State { unfinished, givers, is_closed } = &mut *self.state.lock();
        if *is_closed || givers.entry(session).or_insert_with(|| Some(replies.clone())).is_none() {
            return false;
        }
        // The router errors such a call, and matches it with nothing.
        if members.len() < call.device_ids.len() || !members.contains(&position) {
            return true;
        }
        let awaits = |it: &Unfinished| it.members == members && it.missing.contains(&position);
        let index = unfinished.iter().position(awaits).unwrap_or_else(|| {
            let (call, missing) = (call.clone(), members.clone());
            unfinished.push(Unfinished { call, members, missing, givers: Vec::new() });
            unfinished.len() - 1
        });
        unfinished[index].givers.push(session);
        unfinished[index].missing.remove(&position);
        if unfinished[index].missing.is_empty() {
            unfinished.remove(index);
        }
        true
    }

    /// Before a new session: another may be busy or waiting, and unaware that its client has gone.
    pub(super) fn settle_gone<C: RunnerChannel>(&self, devices: &[C::Device]) {
        let givers = self.state.lock().givers.clone();
        let givers: Vec<_> = givers.into_iter().filter_map(|(id, it)| Some((id, it?))).collect();
        if !givers.is_empty() {
            givers.iter().for_each(|(_, replies)| _ = replies.has_ended());
            std::thread::sleep(ROUND_TRIP);
        }
        let gone: Vec<u64> = givers.iter().filter(|it| it.1.has_ended()).map(|it| it.0).collect();
        self.settle::<C>(devices, |session| gone.contains(&session));
    }

    pub(super) fn end_session<C: RunnerChannel>(&self, devices: &[C::Device], session: u64) {
        self.settle::<C>(devices, |other| other == session);
        self.state.lock().givers.remove(&session);
    }

    pub(super) fn close<C: RunnerChannel>(&self, devices: &[C::Device]) {
        self.state.lock().is_closed = true;
        self.settle::<C>(devices, |_| true);
    }

    fn settle<C: RunnerChannel>(&self, devices: &[C::Device], has_gone: impl Fn(u64) -> bool) {
        let (_settling, mut state) = (self.settling.lock(), self.state.lock());
        state.givers.iter_mut().filter(|it| has_gone(*it.0)).for_each(|it| *it.1 = None);
        let is_orphan = |it: &mut Unfinished| it.givers.iter().copied().any(&has_gone);
        let orphans: Vec<_> = state.unfinished.extract_if(.., is_orphan).collect();
        drop(state);
        for Unfinished { call, missing, .. } in orphans {
            missing.iter().for_each(|&at| give_errored_part(&client::<C>(&devices[at]), &call));
        }
    }
}

fn give_errored_part(client: &impl RunnerClient, call: &AllReduceOpIr) {
    let error = Handle::Errored(TensorError::new("a client left in the middle of an all-reduce"));
    let TensorIr { shape, dtype, .. } = call.tensor.clone();
    let _output =
        RouterTensor::from_handle(error, shape.clone(), dtype, client).with_ir(|part, _| {
            let call = AllReduceOpIr::create(part, call.op, call.device_ids.clone(), new_id);
            let output = RouterTensor::new(call.out.id, shape, dtype, client.clone());
            client.execute(OperationIr::Distributed(DistributedOperationIr::AllReduce(call)));
            output
        });
    client.flush();
}
