use std::collections::HashMap;

use burn_tensor::Device;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_group::ProcessGroup;

use crate::adapter::NVIDIA;
use crate::host::Host;
use crate::listing::adapters_of;
use crate::visibility::visible;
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
    ///
    /// [`Kind::Auto`] fails if this process was given a GPU that no driver offers.
    ///
    /// It becomes the rank's [own device](ProcessGroup::set_device), on which tensors are received.
    ///
    /// # Warnings
    ///
    /// A rank warns if another burnring process already has its card. On Linux it learns that from
    /// a lock on the card's folder in `/sys/bus/pci/devices`, so ranks that each see only their own
    /// card, as under `srun --gpus-per-task=1`, do not warn. Elsewhere it counts the ranks of the
    /// host. `Auto` also warns if it has to reach an NVIDIA card through wgpu because CUDA fails.
    ///
    /// # A GPU with no working driver
    ///
    /// If no driver offers a GPU, `Auto` looks on Linux for one that this build could use. It fails
    /// if it finds `/dev/nvidiaN`, a render node of `amdgpu`, `i915`, `xe`, `nvidia` or `nouveau`,
    /// or an NVIDIA or AMD GPU on the PCI bus with no kernel driver. A server's console adapter
    /// does not count, and neither do cards that a container, a cgroup or a variable hides.
    /// [`Kind::Wgpu`] only warns, and takes a software adapter.
    pub fn pick(&self, group: &ProcessGroup) -> CommResult<Device> {
        self.open_own(group).inspect(|device| group.set_device(device.clone()))
    }

    fn open_own(&self, group: &ProcessGroup) -> CommResult<Device> {
        let list = |list: &str| list.split(',').map(str::parse).collect();
        let kinds = setting(self.kinds.clone(), "BURNRING_DEVICE", list)?;
        let (rank, size) = (group.rank(), group.world_size());
        let (kind, earlier): (_, Vec<_>) = match kinds.as_deref().unwrap_or(&[Kind::Auto]) {
            [kind] => (*kind, vec![*kind; group.local_rank()]),
            kinds if kinds.len() == size => {
                let is_here = |&other: &usize| group.host_of(other) == group.host_of(rank);
                (kinds[rank], (0..rank).filter(is_here).map(|other| kinds[other]).collect())
            }
            kinds => {
                let count = kinds.len();
                return Err(invalid(format!(
                    "{count} devices are named for a group of {size}: name one, or one for each rank"
                )));
            }
        };
        let host = Host::this();
        let chosen = choose(kind, &earlier, |kind| adapters_of(kind, &host))?;
        let Some((adapter, seems_shared)) = chosen else {
            return match kind {
                Kind::Auto => check_drivers(&host).and_then(|()| cpu()),
                Kind::Cpu => cpu(),
                _ => Err(none_of(kind)),
            };
        };
        let is_second_best =
            (kind, adapter.kind, adapter.vendor) == (Kind::Auto, Kind::Wgpu, NVIDIA);
        if cfg!(feature = "cuda") && is_second_best {
            warn(format_args!("rank {rank} takes {adapter}, since {}", none_of(Kind::Cuda)));
        }
        if adapter.is_software {
            check_drivers(&host).unwrap_or_else(warn);
        } else if host.claim(&adapter).map_or(seems_shared, |is_free| !is_free) {
            warn(format_args!("rank {rank} shares {adapter} with another process"));
        }
        self.open(&adapter)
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

/// The adapter of a rank that comes after ranks of the `earlier` kinds on its host, and whether one of
/// those has it too, provided that they see the same cards. Each takes the first that the fewest have.
fn choose(
    kind: Kind,
    earlier: &[Kind],
    adapters_of: impl Fn(Kind) -> CommResult<Vec<Adapter>>,
) -> CommResult<Option<(Adapter, bool)>> {
    if kind == Kind::Cpu {
        return Ok(None);
    }
    let (mut lists, mut taken) = (HashMap::from([(kind, adapters_of(kind)?)]), Vec::new());
    let mut take = |kind| {
        // Another kind's error is for its own ranks to report.
        let adapters = lists.entry(kind).or_insert_with(|| adapters_of(kind).unwrap_or_default());
        let users = |adapter: &Adapter| taken.iter().filter(|it| adapter.is_same_card(it)).count();
        let adapter = candidates(kind, adapters).iter().min_by_key(|it| users(it))?;
        let is_shared = users(adapter) > 0;
        taken.push(adapter.clone());
        Some((adapter.clone(), is_shared))
    };
    earlier.iter().for_each(|kind| drop(take(*kind)));
    Ok(take(kind))
}

fn candidates(kind: Kind, adapters: &[Adapter]) -> &[Adapter] {
    let has_cuda = adapters.first().is_some_and(|first| first.kind == Kind::Cuda);
    let counts = |it: &Adapter| if has_cuda { it.kind == Kind::Cuda } else { !it.is_software };
    let real = &adapters[..adapters.partition_point(counts)];
    if real.is_empty() && kind != Kind::Auto { adapters } else { real }
}

/// For a process to which no driver offers a GPU: fails if it was given one that this build could use.
fn check_drivers(host: &Host) -> CommResult<()> {
    let mut gpus = host.gpus();
    gpus.retain(|it| cfg!(feature = "wgpu") || (cfg!(feature = "cuda") && it.vendor == NVIDIA));
    // A variable that cannot be matched still asks for some card.
    let gpus = visible(&gpus, host).unwrap_or(gpus);
    let Some(gpu) = gpus.first() else { return Ok(()) };
    let mut causes = Vec::new();
    #[cfg(feature = "cuda")]
    if let (NVIDIA, Err(why)) = (gpu.vendor, burnring_cuda::cards()) {
        causes.push(why.to_string());
    }
    if cfg!(feature = "wgpu") {
        causes.push("wgpu lists no GPU, for which it needs the card's Vulkan driver".to_owned());
    }
    let message = format!(
        "this process has {}, but cannot use it: {}. Repair the driver, or set BURNRING_DEVICE=cpu",
        gpu.name,
        causes.join("; ")
    );
    Err(CommError::new(ErrorKind::Backend, message))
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
            "wgpu finds no adapter: check CUDA_VISIBLE_DEVICES and its kin, and install the GPU's \
             Vulkan driver, or for a software adapter Debian's mesa-vulkan-drivers",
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
    use crate::host::tests::host;
    use crate::listing::tests::card;

    /// What a rank of each of `kinds` gets of `adapters`, with a star if it shares that.
    fn choices(kinds: &[Kind], adapters: &[Adapter]) -> Vec<String> {
        let numbered =
            adapters.iter().enumerate().map(|(index, it)| Adapter { index, ..it.clone() });
        let of = |kind| {
            Ok(numbered.clone().filter(|it| [Kind::Auto, it.kind].contains(&kind)).collect())
        };
        let choice = |rank: usize| match choose(kinds[rank], &kinds[..rank], of).unwrap() {
            Some((adapter, is_shared)) => adapter.name + if is_shared { "*" } else { "" },
            None => "none".to_owned(),
        };
        (0..kinds.len()).map(choice).collect()
    }

    #[test]
    fn ranks_take_real_gpus_in_turn_and_software_only_by_name() {
        let software = Adapter { is_software: true, ..card("lavapipe", "vulkan", None) };
        let all = [card("a", "vulkan", None), card("b", "vulkan", None), software];
        for kind in [Kind::Auto, Kind::Wgpu] {
            assert_eq!(choices(&[kind; 4], &all), ["a", "b", "a*", "b*"]);
            assert_eq!(choices(&[kind, Kind::Cpu, kind], &all), ["a", "none", "b"]);
            assert_eq!(choices(&[kind], &[]), ["none"]);
        }
        assert_eq!(choices(&[Kind::Auto], &all[2..]), ["none"]);
        assert_eq!(choices(&[Kind::Wgpu; 2], &all[2..]), ["lavapipe", "lavapipe*"]);
    }

    #[test]
    fn a_card_that_cuda_has_is_not_taken_again_through_wgpu() {
        let all = [
            Adapter { kind: Kind::Cuda, ..card("nvidia", "cuda", Some("0000:02:00.0")) },
            card("amd", "vulkan", Some("0000:01:00.0")),
            card("nvidia again", "vulkan", Some("0000:02:00.0")),
        ];
        assert_eq!(choices(&[Kind::Cuda, Kind::Wgpu], &all), ["nvidia", "amd"]);
        assert_eq!(choices(&[Kind::Auto; 2], &all[..2]), ["nvidia", "nvidia*"]);
    }

    #[test]
    fn a_gpu_that_no_driver_offers_is_an_error_unless_it_is_hidden() {
        let check = |variables| {
            let (host, _root) = host(variables, &[("dev/nvidia0", "")]);
            check_drivers(&host)
        };
        for hidden in ["CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=-1"] {
            check(hidden).unwrap();
        }
        for given in ["", "CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=GPU-1f"] {
            let error = check(given).err().map(|error| error.to_string());
            assert_eq!(error.is_some(), cfg!(any(feature = "wgpu", feature = "cuda")), "{given}");
            let is_clear = |it: &String| it.contains("/dev/nvidia0") && it.contains("DEVICE=cpu");
            assert!(error.iter().all(is_clear), "{error:?}");
        }
    }
}
