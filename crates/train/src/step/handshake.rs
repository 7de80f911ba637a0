//! Loads the first batch, and tells the other ranks how that went.
//!
//! As a rule the message travels while forward runs. But if the model communicates, a rank whose batch did
//! not load would leave the others waiting inside it. So unless the ranks know that it does not,
//! they read the message first.

use std::iter::Peekable;

use burn::module::Module;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::Pending;
use burnring_ir::Handle;

use super::{Needs, StepState};
use crate::reducer::StepRequests;
use crate::waits::timed;

pub(super) struct Loaded<I: Iterator> {
    pub(super) batches: Peekable<I>,
    /// Whether this rank must not run the model, since another has nothing to run it on.
    pub(super) sits_out: bool,
    /// Unless it has been read.
    pub(super) handshake: Option<Handshake>,
}

pub(super) struct Handshake(Pending<Vec<u8>>);

/// What holds for any rank.
pub(super) struct Any {
    has_batch: bool,
    has_failed_batch: bool,
}

/// Returns `None` if no rank has a batch.
pub(super) fn load<M: Module, B, I: Iterator<Item = Handle<B>>>(
    state: &mut StepState<M>,
    batches: I,
) -> CommResult<Option<Loaded<I>>> {
    let mut batches = batches.peekable();
    let has_batch = batches.peek().is_some();
    let has_failed_batch = batches.peek().is_some_and(|it| !matches!(it, Handle::Existing(_)));
    let collectives = state.parallelism.forward_collectives.lock();
    let may_communicate = collectives.has_made_any || !collectives.is_known;
    let can_overlap = has_batch && collectives.are_absent_on_all;
    drop(collectives);
    let StepRequests { stop, admit } = (state.own_requests)();
    let Needs { norm, hook } = state.needs;
    let own = [has_batch, has_failed_batch, may_communicate, stop, admit, norm, hook];
    let own = own.map(u8::from).to_vec();
    let handshake = Handshake(state.parallelism.groups.whole.all_reduce_async(own, ReduceOp::Max));
    if can_overlap {
        return Ok(Some(Loaded { batches, sits_out: false, handshake: Some(handshake) }));
    }
    let any = handshake.wait(state)?;
    // The rank whose batch it is goes on, to tell the others why they skip the step.
    let sits_out = any.has_failed_batch && !has_failed_batch;
    Ok(any.has_batch.then_some(Loaded { batches, sits_out, handshake: None }))
}

impl Handshake {
    pub(super) fn wait<M>(self, state: &mut StepState<M>) -> CommResult<Any> {
        let any = timed(|| self.0.wait())?;
        let [has_batch, has_failed_batch, may_communicate, stop, admit, norm, hook] =
            std::array::from_fn(|index| any[index] > 0);
        state.parallelism.forward_collectives.lock().are_absent_on_all = !may_communicate;
        (state.requests, state.needs) = (StepRequests { stop, admit }, Needs { norm, hook });
        Ok(Any { has_batch, has_failed_batch })
    }
}
