//! Works out from the mesh, the model and the options how the ranks divide a step.

use std::sync::Arc;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::{Mesh, ProcessGroup};
use parking_lot::Mutex;

use crate::TrainerOptions;
use crate::autograd::GradientOrdering;
use crate::copies::{Copies, equalized};
use crate::diloco::OuterLoop;
use crate::groups::MeshGroups;
use crate::metrics::MetricNames;
use crate::outcome::agreed;
use crate::parameters::{Role, Split};
use crate::pipeline::{check_repeats, tied_holdings};
use crate::placement::{check_parts, holdings};
use crate::reducer::Reducer;
use crate::replica::{Forecast, Origin, Replica};
use crate::sharding::Session;
use crate::strategy::{
    DeviceKinds, FullySharded, MixedPrecision, Owners, SharedUpdates, Strategies, Strategy,
    SummedCopies, TensorParallel, Zero,
};

/// All that a trainer keeps for one set of ranks.
pub(crate) struct Parallelism<M> {
    /// Those of the ranks that take each step together.
    pub(crate) groups: MeshGroups,
    /// Those of all ranks that train. They are the same, unless there is an outer loop.
    pub(crate) all: MeshGroups,
    /// Under DiLoCo. The lock only keeps the trainer `Sync`.
    pub(crate) outer: Option<Mutex<OuterLoop>>,
    pub(crate) strategies: Strategies<M>,
    /// Shared with the hook inside backward.
    pub(crate) reducer: Arc<Mutex<Reducer>>,
    /// The slots whose region other ranks update too.
    pub(crate) copies: Copies,
    /// For a model with sharded blocks.
    pub(crate) session: Option<Session>,
    ordering: GradientOrdering,
    pub(crate) forward_collectives: Mutex<ForwardCollectives>,
    pub(crate) metric_names: MetricNames,
}

/// What the ranks have found out about the collectives that the model makes.
#[derive(Default)]
pub(crate) struct ForwardCollectives {
    /// Where the last forward pass made any, and so where other ranks may wait in the next.
    pub(crate) groups: Vec<ProcessGroup>,
    pub(crate) has_made_any: bool,
    /// Whether a whole step has shown that.
    pub(crate) is_known: bool,
    /// From the last handshake, so that ranks that share a batch sit a step out together.
    pub(crate) are_absent_on_all: bool,
}

impl<M: Module> Parallelism<M> {
    /// Also gives all copies of `replica` one state. Every rank must call it, with the same `options`, and
    /// with the same model as the ranks that it averages with.
    pub(crate) fn new(
        all: MeshGroups,
        mesh: Option<&Mesh>,
        replica: &mut Replica<M>,
        options: &TrainerOptions,
    ) -> CommResult<Self> {
        let Some(diloco) = options.diloco else { return Self::of_step(all, replica, options) };
        let ((within, across), is_start) =
            (all.divide_into_replicas(mesh)?, replica.origin != Origin::Rebuilt);
        let of_replica = agreed(&all.whole, Self::of_step(within, replica, options))?;
        agreed(&all.whole, replica.compare_optimizers(&across, true))?;
        if is_start {
            replica.copy_from(&across, 0, true)?;
        }
        if is_start && replica.parameters.is_split() {
            let model = equalized(&across, replica.model(), &holdings(replica.model()))?;
            replica.replace_model(|_| model);
        }
        let outer = agreed(
            &all.whole,
            OuterLoop::new(diloco, (&of_replica.groups.whole, across), replica),
        )?;
        Ok(Self { all, outer: Some(Mutex::new(outer)), ..of_replica })
    }

    /// That of ranks which take each step together.
    fn of_step(
        groups: MeshGroups,
        replica: &mut Replica<M>,
        options: &TrainerOptions,
    ) -> CommResult<Self> {
        let MeshGroups { whole, sharding, .. } = &groups;
        let zero = options.zero.map(|_| Zero::divide(sharding, &mut replica.parameters));
        agreed(whole, options.precision.check(&replica.parameters.devices))?;
        check_model(&groups, replica)?;
        let owners = agreed(whole, Owners::choose(sharding, replica))?;
        let kinds = DeviceKinds::compare(whole, replica, options.share_updates)?;
        // A newcomer with other settings must be refused before it can end the job by drifting.
        let is_divided = replica.parameters.is_split() || replica.shares_updates;
        let is_needed = whole.min_ranks().is_some() || (is_divided && whole.world_size() > 1);
        replica.compare_optimizers(whole, is_needed)?;
        equalize(&groups, replica, options)?;

        let parameters = &replica.parameters;
        let find = |axis: &Option<ProcessGroup>, wanted: &dyn Fn(usize) -> bool| {
            axis.as_ref().map(|axis| Copies::find(axis, &parameters.stepped, wanted)).transpose()
        };
        let replicas =
            find(&groups.replicas, &|slot| parameters.slots[slot].split != Split::Nothing)?;
        let (ties, replicated) =
            (find(&groups.pipeline, &|_| true)?, find(&groups.tensor, &|_| true)?);
        let copies =
            Copies::find(whole, &parameters.stepped, |at| !parameters.slots[at].own.is_empty())?;
        let reducer =
            Arc::new(Mutex::new(Reducer::new(&groups, parameters.slots.clone(), options)));
        let session = Session::open(replica.model(), sharding, options.bf16_gradients)?;
        let (ordering, is_mixed) = (GradientOrdering::default(), replica.shares_updates);

        let strategies = [
            boxed(MixedPrecision::new(options.precision, parameters)),
            match session.clone() {
                Some(session) => {
                    boxed(Some(FullySharded::new(session, reducer.clone(), parameters)))
                }
                None => boxed(Some(ordering.clone())),
            },
            boxed(replicas.map(SummedCopies)),
            boxed(ties.map(SummedCopies)),
            boxed(
                replicated
                    .map(|replicated| TensorParallel { replicated, has_unlike_devices: is_mixed }),
            ),
            boxed(zero),
            boxed(is_mixed.then(|| SharedUpdates::new(whole, copies.clone(), &kinds))),
            boxed(owners),
        ];
        let strategies = strategies.into_iter().flatten().collect();
        let (forward_collectives, metric_names) = Default::default();
        Ok(Self {
            all: groups.clone(),
            outer: None,
            groups,
            strategies,
            reducer,
            copies,
            session,
            ordering,
            forward_collectives,
            metric_names,
        })
    }

    pub(crate) fn forecast(&self) -> Forecast {
        let plans = self.session.as_ref().map(Session::plans).unwrap_or_default();
        Forecast {
            buckets: self.reducer.lock().forecast(),
            spacing: self.ordering.spacing(),
            plans,
        }
    }

    /// Goes on with as much of an earlier run's forecast as fits these ranks. All must call it.
    pub(crate) fn resume(
        &self,
        Forecast { buckets, spacing, plans }: Forecast,
        model: &M,
    ) -> CommResult<()> {
        self.outer.iter().for_each(|outer| outer.lock().restart());
        self.ordering.set_spacing(spacing);
        self.reducer.lock().resume(buckets)?;
        self.session.as_ref().map_or(Ok(()), |session| session.resume(plans, model))
    }

    /// Waits for what any group has queued on this rank's card.
    pub(crate) fn synchronize(&self) -> CommResult<()> {
        let of_forward = self.forward_collectives.lock().groups.clone();
        self.own_groups().iter().chain(&of_forward).try_for_each(ProcessGroup::synchronize)
    }

    /// Releases every rank that waits for this one.
    pub(crate) fn abort(&self, cause: &CommError) {
        self.groups.abort(&self.own_groups(), cause);
    }

    /// The other ranks learn of a lost one by themselves, but not of this rank's error.
    pub(crate) fn release_others(&self, error: &CommError) {
        if error.kind() != ErrorKind::RankLost {
            self.abort(error);
        }
    }

    pub(crate) fn own_groups(&self) -> Vec<ProcessGroup> {
        self.groups
            .all()
            .cloned()
            .chain(self.strategies.groups())
            .chain(self.copies.groups())
            .collect()
    }
}

fn boxed<M>(strategy: Option<impl Strategy<M> + 'static>) -> Option<Box<dyn Strategy<M>>> {
    strategy.map(|strategy| Box::new(strategy) as _)
}

/// Refuses on all ranks what any could not train.
fn check_model<M: Module>(groups: &MeshGroups, replica: &Replica<M>) -> CommResult<()> {
    let Replica { parameters, optimizer, .. } = replica;
    let has_weights = parameters.slots.iter().any(|slot| slot.role == Role::Weight);
    // One stage of a pipeline may have nothing to train.
    let any_has_weights = groups.highest(Ok(vec![has_weights.into()]))??[0] > 0.0;
    let own = if any_has_weights { parameters.check_ties() } else { parameters.check() };
    let own = own.and_then(|()| Session::check(replica.model(), &groups.sharding)).and_then(|()| {
        let message = "the optimizer already has state, which cannot be divided among the ranks. Start \
                       with a new one, and resume from a checkpoint";
        let has_state = parameters.has_divided_rows() && !optimizer.to_record().is_empty();
        if has_state { Err(CommError::new(ErrorKind::InvalidCall, message)) } else { Ok(()) }
    });
    agreed(&groups.whole, own)?;
    if replica.origin == Origin::Rebuilt {
        return Ok(());
    }
    agreed(&groups.whole, check_parts(replica.model(), &groups.averaging, groups.tensor.as_ref()))
}

/// Gives all copies of a tensor one value. A parameter that stages share also gets one name on all of them,
/// by which its gradients are summed and its state is saved.
fn equalize<M: Module>(
    groups: &MeshGroups,
    replica: &mut Replica<M>,
    options: &TrainerOptions,
) -> CommResult<()> {
    let (whole, has_own_values) = (&groups.whole, replica.origin != Origin::Rebuilt);
    replica.catch_up(&groups.averaging)?;
    let holdings = match &groups.pipeline {
        Some(stages) => agreed(whole, tied_holdings(stages, replica.model(), &replica.parameters))?,
        None => holdings(replica.model()),
    };
    if let Some(stages) =
        groups.pipeline.as_ref().filter(|_| has_own_values && !options.repeated_layers)
    {
        agreed(whole, check_repeats(stages, replica.model(), &holdings))?;
    }
    for (stepped, slot) in replica.parameters.stepped.iter_mut().zip(&replica.parameters.slots) {
        stepped.name.clone_from(&holdings[slot.position].name);
    }
    let axes = [&groups.replicas, &groups.tensor, &groups.pipeline].into_iter().flatten();
    for axis in axes.filter(|_| has_own_values) {
        let model = agreed(whole, equalized(axis, replica.model(), &holdings))?;
        replica.replace_model(|_| model);
    }
    Ok(())
}
