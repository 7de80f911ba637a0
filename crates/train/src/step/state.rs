use burn::module::Module;
use burnring_group::ProcessGroup;

use crate::TrainerOptions;
use crate::groups::MeshGroups;
use crate::hook::Hook;
use crate::parallelism::Parallelism;
use crate::pipeline::Pipeline;
use crate::random::{Streams, derive_seed};
use crate::reducer::StepRequests;
use crate::replica::Replica;

/// What each phase of a step works on.
pub(crate) struct StepState<'a, M> {
    pub(crate) replica: &'a mut Replica<M>,
    pub(crate) parallelism: &'a Parallelism<M>,
    pub(crate) options: &'a TrainerOptions,
    /// Whether the ranks may change while the model keeps the groups that it was built with.
    pub(crate) outlives_groups: bool,
    /// What this rank requests at the time of the call.
    pub(crate) own_requests: &'a dyn Fn() -> StepRequests,
    /// What any rank has requested, as far as all have heard.
    pub(crate) requests: StepRequests,
    pub(crate) hook: Option<&'a mut Hook>,
    /// This rank's until the handshake, and from then on any rank's.
    pub(crate) needs: Needs,
}

/// What the program asks of a step, and all ranks must then take part in.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub(crate) norm: bool,
    pub(crate) hook: bool,
}

/// This rank's streams of random numbers for the next step.
pub(crate) fn streams<M: Module>(replica: &Replica<M>, groups: &MeshGroups) -> Streams {
    // The position would not do, since it starts again with other data.
    let progress = &replica.progress;
    // A run that goes on after the end of its data draws as if that had not ended. But a program
    // that keeps drawing samples and rejecting them must get others.
    let retries = progress.empty_in_a_row.saturating_sub(1);
    let step = derive_seed(progress.seed, [progress.updates(), progress.skipped_in_a_row, retries]);
    let rank_in = |group: &ProcessGroup| group.rank() as u64;
    let stage = groups.pipeline.as_ref().map_or(0, rank_in);
    Streams {
        devices: match &replica.parameters.devices[..] {
            // Only a stage can hold nothing, and it may draw all the same.
            [] => Pipeline::devices_in_use(),
            devices => devices.to_vec(),
        },
        data_seed: derive_seed(step, [rank_in(&groups.data)]),
        model_seed: derive_seed(step, [rank_in(&groups.averaging), stage]),
    }
}
