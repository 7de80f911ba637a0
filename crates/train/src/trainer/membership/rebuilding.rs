//! What a rank keeps in a job whose model is built anew for each set of ranks.

use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use serde::{Deserialize, Serialize};

use super::decision::Place;
use crate::plan::{Plan, PlanConfig};
use crate::replica::{Progress, Replica};

pub(in crate::trainer) type BuildModel<M> =
    Box<dyn Fn(&Plan, &Device) -> CommResult<M> + Send + Sync>;

pub(in crate::trainer) struct Rebuilding<M> {
    pub(super) config: PlanConfig,
    pub(super) device: Device,
    /// With none, the model is whole on every rank and serves under any plan.
    pub(super) build: Option<BuildModel<M>>,
    /// The ranks that train, or last did. The job's others are *spares*.
    pub(super) training: Option<ProcessGroup>,
    /// Whether the groups of the last layout still work. It is the same on all ranks.
    pub(super) is_formed: bool,
    pub(super) standing: Standing,
    /// What this rank had before the last layout. A newcomer has not yet shown then that its data fits, and must
    /// take no part of the state with it if it leaves.
    pub(super) former: Option<(Replica<M>, Place)>,
    pub(super) in_doubt: Option<InDoubt<M>>,
    /// That of a replica which had taken more steps than this one when a rank was lost.
    pub(super) lead: Option<Progress>,
    /// Whether work between steps has been refused for what only a step can mend.
    pub(super) needs_step: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Standing {
    pub(super) place: Option<Place>,
    /// How many layouts the job has had, and how many turns this rank has committed in the latest.
    pub(super) version: (u64, u64),
}

/// A state that this rank has reached, without hearing that all others have too.
pub(super) struct InDoubt<M> {
    pub(super) replica: Replica<M>,
    pub(super) former: Option<(Replica<M>, Place)>,
    pub(super) claim: Claim,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) standing: Standing,
    /// Whether the ranks of every [state](Place::state) were to confirm it, and not only those of its own.
    pub(super) is_of_all: bool,
}

impl<M> Rebuilding<M> {
    pub(in crate::trainer) fn new(
        config: PlanConfig,
        device: Device,
        build: Option<BuildModel<M>>,
    ) -> Self {
        Self {
            config,
            device,
            build,
            training: None,
            is_formed: false,
            standing: Standing::default(),
            former: None,
            in_doubt: None,
            lead: None,
            needs_step: false,
        }
    }

    /// Goes on with a state that has turned out to be committed.
    pub(super) fn adopt(
        &mut self,
        InDoubt { replica: new, former, claim }: InDoubt<M>,
        replica: &mut Replica<M>,
    ) {
        (*replica, self.former, self.standing) = (new, former, claim.standing);
    }
}
