use burn_tensor::Device;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_group::{BackendType, ProcessGroup};

use crate::adapter::adapters_of;
use crate::{Adapter, Kind, Route};

/// Opens this rank's device: a GPU if there is one, else the CPU. [`Options`] has the details.
pub fn pick(group: &ProcessGroup) -> CommResult<Device> {
    Options::new().pick(group)
}

/// Which device to open, and how. What is not set here is read from the environment.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    kinds: Option<Vec<Kind>>,
    route: Option<Route>,
    validation: Option<bool>,
}

impl Options {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for one kind for all ranks, or one for each rank of the group (`BURNRING_DEVICE`, with
    /// commas between). The default is [`Kind::Auto`].
    pub fn kinds(self, kinds: impl IntoIterator<Item = Kind>) -> Self {
        Self { kinds: Some(kinds.into_iter().collect()), ..self }
    }

    /// Sets the route of a GPU's packed tensors (`BURNRING_GPU_ROUTE`). If [`Route::Imported`] cannot
    /// be had, opening the GPU fails.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// Runs Vulkan's validation layers where they are installed (`BURNRING_GPU_VALIDATION`), which
    /// needs the feature `vulkan`. [`describe`](crate::describe) gives their messages.
    pub fn validation(self, validation: bool) -> Self {
        Self { validation: Some(validation), ..self }
    }

    /// Opens this rank's device, without waiting for any other rank. The ranks of a host take its GPUs
    /// in the order of [`adapters`](crate::adapters), and share them only if there are too few.
    pub fn pick(&self, group: &ProcessGroup) -> CommResult<Device> {
        let list = |list: &str| list.split(',').map(str::parse).collect();
        let kinds = setting(self.kinds.clone(), "BURNRING_DEVICE", list)?;
        let (rank, size) = (group.rank(), group.world_size());
        let (kind, turn) = match kinds.as_deref().unwrap_or(&[Kind::Auto]) {
            [kind] => (*kind, group.local_rank()),
            kinds if kinds.len() == size => {
                let is_rival = |&other: &usize| {
                    kinds[other] != Kind::Cpu && group.host_of(other) == group.host_of(rank)
                };
                (kinds[rank], (0..rank).filter(is_rival).count())
            }
            kinds => {
                let count = kinds.len();
                return Err(invalid(format!(
                    "{count} devices are named for a group of {size}: name one, or one for each rank"
                )));
            }
        };
        // NCCL has taken its card by the local rank.
        let turn =
            if group.backend_type() == BackendType::Nccl { group.local_rank() } else { turn };
        let adapters = adapters_of(kind);
        let Some((adapter, is_shared)) = choose(kind, &adapters, turn) else {
            return match kind {
                Kind::Auto | Kind::Cpu => cpu(),
                _ => Err(none_of(kind)),
            };
        };
        if is_shared && !adapter.is_software {
            warn(format_args!(
                "rank {rank} shares {adapter}, as its host has more ranks than GPUs"
            ));
        }
        self.open(adapter)
    }

    /// Opens `adapter`. The same options give the same device again, unless that has failed.
    pub fn open(&self, adapter: &Adapter) -> CommResult<Device> {
        let route = setting(self.route, "BURNRING_GPU_ROUTE", str::parse)?;
        let validation = setting(self.validation, "BURNRING_GPU_VALIDATION", switch)?;
        #[cfg_attr(not(feature = "wgpu"), allow(unused_variables))]
        let (route, validation) = (route.unwrap_or_default(), validation.unwrap_or(false));
        match adapter.kind {
            #[cfg(feature = "cuda")]
            Kind::Cuda => crate::cuda::open(adapter),
            #[cfg(feature = "wgpu")]
            Kind::Wgpu => crate::wgpu::open(adapter, route, validation),
            kind => Err(none_of(kind)),
        }
    }
}

/// The adapter of the rank whose `turn` it is on its host, and whether an earlier rank has it too.
fn choose(kind: Kind, adapters: &[Adapter], turn: usize) -> Option<(&Adapter, bool)> {
    // The others may be cards that `CUDA_VISIBLE_DEVICES` hides.
    let has_cuda = adapters.first().is_some_and(|first| first.kind == Kind::Cuda);
    let counts = |it: &Adapter| if has_cuda { it.kind == Kind::Cuda } else { !it.is_software };
    let real = &adapters[..adapters.partition_point(counts)];
    let choice = if real.is_empty() && kind != Kind::Auto { adapters } else { real };
    Some((&choice[turn.checked_rem(choice.len())?], turn >= choice.len()))
}

pub(crate) fn cpu() -> CommResult<Device> {
    #[cfg(feature = "cpu")]
    return Ok(Device::flex());
    #[cfg(not(feature = "cpu"))]
    Err(none_of(Kind::Cpu))
}

fn none_of(kind: Kind) -> CommError {
    #[cfg(feature = "cuda")]
    if let (Kind::Cuda, Err(why)) = (kind, burnring_cuda::cards()) {
        return why;
    }
    match kind {
        Kind::Wgpu if cfg!(feature = "wgpu") => CommError::new(
            ErrorKind::Backend,
            "wgpu finds no adapter: install the GPU's Vulkan driver, or for a software adapter \
             Debian's mesa-vulkan-drivers",
        ),
        _ => invalid(format!(
            "this program has no {kind} device: build it with burnring's feature `{kind}`"
        )),
    }
}

/// What was `given`, or else what `variable` says. An empty variable counts as unset.
fn setting<T>(
    given: Option<T>,
    variable: &str,
    parse: impl FnOnce(&str) -> CommResult<T>,
) -> CommResult<Option<T>> {
    let value = std::env::var_os(variable).unwrap_or_default();
    match value.to_string_lossy().trim() {
        value if given.is_some() || value.is_empty() => Ok(given),
        value => parse(value)
            .map(Some)
            .map_err(|error| error.context(format_args!("cannot use {variable}={value:?}"))),
    }
}

fn switch(value: &str) -> CommResult<bool> {
    match value.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(invalid("expected 1 or 0".to_owned())),
    }
}

fn invalid(message: String) -> CommError {
    CommError::new(ErrorKind::InvalidSetting, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::tests::card;

    #[test]
    fn ranks_take_real_gpus_in_turn_and_software_only_by_name() {
        let software = Adapter { is_software: true, ..card("lavapipe", "vulkan", None) };
        let all = [card("a", "vulkan", None), card("b", "vulkan", None), software];
        let chosen = |kind, adapters, turn| {
            choose(kind, adapters, turn).map(|(adapter, is_shared)| (&*adapter.name, is_shared))
        };
        for kind in [Kind::Auto, Kind::Wgpu] {
            let turns = [0, 1, 2].map(|turn| chosen(kind, &all, turn).unwrap());
            assert_eq!(turns, [("a", false), ("b", false), ("a", true)]);
            assert_eq!(chosen(kind, &[], 0), None);
        }
        assert_eq!(chosen(Kind::Auto, &all[2..], 0), None);
        assert_eq!(chosen(Kind::Wgpu, &all[2..], 1), Some(("lavapipe", true)));

        let mixed = [Adapter { kind: Kind::Cuda, ..card("c", "cuda", None) }, all[0].clone()];
        assert_eq!(chosen(Kind::Auto, &mixed, 1), Some(("c", true)));
    }
}
