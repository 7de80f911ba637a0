//! The groups in which a trainer works. They are its own, so that the caller's collectives never
//! fall between the trainer's.

use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::{Mesh, ProcessGroup};
use burnring_ir::{Handle, TensorError};

const AXES: [&str; 5] = ["data", "shard", "sequence", "tensor", "pipeline"];

/// An optional group is absent where it would have one rank.
#[derive(Clone)]
pub(crate) struct MeshGroups {
    pub(crate) whole: ProcessGroup,
    /// The ranks whose gradients are averaged.
    pub(crate) averaging: ProcessGroup,
    /// Those of them among which ZeRO and sharded blocks divide the rows.
    pub(crate) sharding: ProcessGroup,
    /// Those of them that have the same rows as this rank.
    pub(crate) replicas: Option<ProcessGroup>,
    /// The ranks among which a global batch is divided.
    pub(crate) data: ProcessGroup,
    /// The ranks that work on the same batch.
    pub(crate) batch: Option<ProcessGroup>,
    pub(crate) tensor: Option<ProcessGroup>,
    pub(crate) pipeline: Option<ProcessGroup>,
    /// The caller's own groups, in which split layers wait for each other.
    pub(crate) of_layers: Vec<ProcessGroup>,
}

impl MeshGroups {
    /// Plain data parallelism, in which one group is all that is needed.
    pub(crate) fn flat(whole: ProcessGroup) -> Self {
        let [averaging, sharding, data] = [(); 3].map(|()| whole.clone());
        Self {
            whole,
            averaging,
            sharding,
            replicas: None,
            data,
            batch: None,
            tensor: None,
            pipeline: None,
            of_layers: Vec::new(),
        }
    }

    pub(crate) fn of(mesh: &Mesh) -> CommResult<Self> {
        if let Some((name, _)) = mesh.axes().find(|(name, _)| !AXES.contains(name)) {
            let message = format!(
                "the mesh has an axis {name:?}, but an axis's name gives its role and must be one \
                 of {AXES:?}"
            );
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let whole = mesh.whole().duplicate()?;
        let along = |axes: &[&str]| along(mesh, &whole, axes);
        let several = |axes| along(axes).map(|group| Some(group).filter(|it| it.world_size() > 1));
        let of_layers = ["sequence", "tensor"].into_iter().filter_map(|axis| mesh.group(axis).ok());
        let averaging = along(&["data", "shard", "sequence"])?;
        let (sharding, replicas) = match mesh.group("shard") {
            Ok(_) => (along(&["shard"])?, several(&["data", "sequence"][..])?),
            Err(_) => (averaging.clone(), None),
        };
        Ok(Self {
            of_layers: of_layers.filter(|group| group.world_size() > 1).cloned().collect(),
            averaging,
            sharding,
            replicas,
            data: along(&["data", "shard"])?,
            batch: several(&["sequence", "tensor", "pipeline"][..])?,
            tensor: several(&["tensor"])?,
            pipeline: several(&["pipeline"])?,
            whole,
        })
    }

    /// The groups within this rank's replica, and the ranks that have its place in each replica. These groups
    /// are of `mesh`, unless they are flat.
    pub(crate) fn divide_into_replicas(
        &self,
        mesh: Option<&Mesh>,
    ) -> CommResult<(Self, ProcessGroup)> {
        let Some(mesh) = mesh else {
            let alone = self.whole.subgroup(&[self.whole.rank()])?;
            return Ok((Self::flat(alone), self.whole.duplicate()?));
        };
        let sizes = mesh.axes().map(|(name, group)| (name, group.world_size()));
        let inner = Vec::from_iter(sizes.filter(|(name, _)| *name != "data"));
        let replica = along(mesh, &self.whole, &Vec::from_iter(inner.iter().map(|it| it.0)))?;
        let within =
            Self { of_layers: self.of_layers.clone(), ..Self::of(&replica.mesh(&inner)?)? };
        Ok((within, along(mesh, &self.whole, &["data"])?))
    }

    /// Whether there are ranks whose gradients are not averaged with this one's.
    pub(crate) fn is_wide(&self) -> bool {
        self.whole.world_size() > self.averaging.world_size()
    }

    /// Carries what the averaging ranks have agreed on to the whole mesh: any error, or the highest
    /// of each value.
    pub(crate) fn highest(
        &self,
        values: Result<Vec<f64>, TensorError>,
    ) -> CommResult<Result<Vec<f64>, TensorError>> {
        if !self.is_wide() {
            return Ok(values);
        }
        let values = values.map_or_else(Handle::Errored, Handle::Existing);
        Ok(self.whole.all_reduce(values, ReduceOp::Max)?.into_result())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &ProcessGroup> {
        let always = [&self.whole, &self.averaging, &self.sharding, &self.data];
        let optional =
            [&self.replicas, &self.batch, &self.tensor, &self.pipeline].into_iter().flatten();
        always.into_iter().chain(optional).chain(&self.of_layers)
    }

    /// Releases the ranks that wait for this one in any of `groups`.
    pub(crate) fn abort<'a>(
        &self,
        groups: impl IntoIterator<Item = &'a ProcessGroup>,
        cause: &CommError,
    ) {
        for group in groups {
            // A group of all ranks learns of a lost one by itself, and can then say which.
            if cause.kind() != ErrorKind::RankLost || group.world_size() < self.whole.world_size() {
                group.abort(cause);
            }
        }
    }
}

/// The ranks of `whole`, which has those of `mesh`, that differ from this one only along `axes`.
pub(crate) fn along(mesh: &Mesh, whole: &ProcessGroup, axes: &[&str]) -> CommResult<ProcessGroup> {
    let others = mesh.axes().filter(|(name, _)| !axes.contains(name));
    let colour = others.fold(0, |at, (_, group)| at * group.world_size() + group.rank());
    let group = whole.split(Some(colour as u64), whole.rank() as i64)?;
    Ok(group.expect("a rank with a colour gets a group"))
}
