use std::fmt;

use burnring_core::{CommResult, warn};
use serde::Serialize;

use crate::Kind;
use crate::host::Host;
use crate::visibility::visible;

// The makers' numbers on the PCI bus.
pub(crate) const AMD: u32 = 0x1002;
pub(crate) const INTEL: u32 = 0x8086;
pub(crate) const NVIDIA: u32 = 0x10de;

/// Lists the GPUs that this process can use: each card once, the best first, and software last.
/// `CUDA_VISIBLE_DEVICES` and its kin choose among them. If it is unclear which cards they mean, this
/// warns and lists none.
pub fn adapters() -> Vec<Adapter> {
    adapters_of(Kind::Auto, &Host::this()).inspect_err(|error| warn(error)).unwrap_or_default()
}

pub(crate) fn adapters_of(kind: Kind, host: &Host) -> CommResult<Vec<Adapter>> {
    let list = |listed: Kind| match listed {
        _ if ![Kind::Auto, listed].contains(&kind) => Vec::new(),
        #[cfg(feature = "cuda")]
        Kind::Cuda => crate::cuda::adapters(),
        #[cfg(feature = "wgpu")]
        Kind::Wgpu => crate::wgpu::adapters(),
        _ => Vec::new(),
    };
    merged(list(Kind::Cuda), list(Kind::Wgpu), host)
}

/// CUDA's cards come first and keep their order. It has applied its variables itself.
fn merged(cuda: Vec<Adapter>, wgpu: Vec<Adapter>, host: &Host) -> CommResult<Vec<Adapter>> {
    let mut wgpu = each_card_once(wgpu);
    wgpu.sort_by_key(|it| (it.is_software, !it.is_discrete, it.pci_address.clone()));
    match visible(&wgpu, host) {
        Err(_) if !cuda.is_empty() => Ok(cuda),
        wgpu => Ok(each_card_once([cuda, wgpu?].concat())),
    }
}

/// A GPU, or a program that stands in for one. It prints as one line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Adapter {
    /// The model's name.
    pub name: String,
    /// What Burn computes with on it.
    pub kind: Kind,
    /// The API that reaches it, such as `vulkan` or `metal`.
    pub api: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is only a program on the CPU, such as lavapipe.
    pub is_software: bool,
    /// Whether it is a card with memory of its own.
    pub is_discrete: bool,
    /// The address on the PCI bus, such as `0000:01:00.0`, where the API tells.
    pub pci_address: Option<String>,
    /// The UUID, where the API tells.
    pub uuid: Option<String>,
    /// The size of its memory, where the API tells.
    pub memory_bytes: Option<u64>,
    /// The maker's PCI number.
    #[serde(skip)]
    pub(crate) vendor: u32,
    /// Its place in its own backend's list.
    #[serde(skip)]
    pub(crate) index: usize,
}

impl Adapter {
    fn shares_driver_with(&self, other: &Self) -> bool {
        (&self.api, &self.driver) == (&other.api, &other.driver)
    }

    pub(crate) fn is_same_card(&self, other: &Self) -> bool {
        if self.shares_driver_with(other) { self.index == other.index } else { self.may_be(other) }
    }

    /// Some APIs say nothing that tells two cards of one maker apart.
    fn may_be(&self, other: &Self) -> bool {
        match ((&self.pci_address, &other.pci_address), (&self.uuid, &other.uuid)) {
            ((Some(own), Some(theirs)), _) | (_, (Some(own), Some(theirs))) => own == theirs,
            _ if self.is_software || other.is_software => self.is_software == other.is_software,
            _ => self.vendor == other.vendor || self.vendor == 0 || other.vendor == 0,
        }
    }
}

/// Keeps the first view of each card. One driver never shows a card twice.
fn each_card_once(adapters: Vec<Adapter>) -> Vec<Adapter> {
    let mut cards: Vec<Vec<Adapter>> = Vec::new();
    for adapter in adapters {
        let is_same = |view: &Adapter| view.may_be(&adapter) && !view.shares_driver_with(&adapter);
        match cards.iter_mut().find(|views| views.iter().all(is_same)) {
            Some(views) => views.push(adapter),
            None => cards.push(vec![adapter]),
        }
    }
    cards.into_iter().map(|mut views| views.remove(0)).collect()
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(address) = &self.pci_address {
            write!(f, " at {address}")?;
        }
        write!(f, " through {}", self.api)?;
        if self.is_software {
            f.write_str(", a software adapter")?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::host::tests::host;

    pub(crate) fn card(name: &str, api: &str, pci_address: Option<&str>) -> Adapter {
        Adapter {
            name: name.to_owned(),
            kind: Kind::Wgpu,
            api: api.to_owned(),
            driver: String::new(),
            is_software: false,
            is_discrete: true,
            pci_address: pci_address.map(str::to_owned),
            uuid: None,
            memory_bytes: None,
            vendor: AMD,
            index: 0,
        }
    }

    fn names(adapters: impl IntoIterator<Item = Adapter>) -> Vec<String> {
        let (cuda, wgpu) = adapters.into_iter().partition(|it| it.kind == Kind::Cuda);
        let all = merged(cuda, wgpu, &host("", &[]).0).unwrap();
        all.into_iter().map(|adapter| adapter.name).collect()
    }

    #[test]
    fn a_variable_that_only_cuda_understands_does_not_stop_cuda() {
        let (host, _root) = host("CUDA_VISIBLE_DEVICES=MIG-1", &[]);
        let whole = Adapter { vendor: NVIDIA, ..card("whole", "vulkan", Some("0000:01:00.0")) };
        let part = Adapter { kind: Kind::Cuda, name: "part".into(), ..whole.clone() };
        assert_eq!(merged(vec![part], vec![whole.clone()], &host).unwrap()[0].name, "part");
        assert!(merged(Vec::new(), vec![whole], &host).is_err());
    }

    #[test]
    fn a_card_that_several_apis_and_drivers_show_counts_once() {
        let seen = [
            card("b", "vulkan", Some("0000:02:00.0")),
            card("a", "vulkan", Some("0000:01:00.0")),
            Adapter { driver: "other".into(), ..card("a again", "vulkan", Some("0000:01:00.0")) },
            card("b again", "dx12", Some("0000:02:00.0")),
            card("c", "dx12", Some("0000:03:00.0")),
            card("one of them", "gl", None),
        ];
        assert_eq!(names(seen), ["a", "b", "c"]);
    }

    #[test]
    fn cuda_keeps_its_own_order() {
        let cuda =
            |name, address| Adapter { kind: Kind::Cuda, ..card(name, "cuda", Some(address)) };
        let seen = [
            cuda("c", "0000:03:00.0"),
            cuda("b", "0000:02:00.0"),
            card("hidden from cuda", "vulkan", Some("0000:01:00.0")),
            card("b again", "vulkan", Some("0000:02:00.0")),
        ];
        assert_eq!(names(seen), ["c", "b", "hidden from cuda"]);
    }

    #[test]
    fn twins_with_no_address_stay_two() {
        let twins = |api| [card("a", api, None), card("b", api, None)];
        assert_eq!(names([twins("vulkan"), twins("dx12")].concat()), ["a", "b"]);

        let with_uuid =
            |name, api, uuid: &str| Adapter { uuid: Some(uuid.into()), ..card(name, api, None) };
        let seen = [
            with_uuid("a", "cuda", "1"),
            with_uuid("b", "vulkan", "2"),
            with_uuid("a again", "vulkan", "1"),
        ];
        assert_eq!(names(seen), ["a", "b"]);
    }

    #[test]
    fn a_card_that_only_a_lesser_api_reaches_is_kept_and_comes_before_software() {
        let seen = [
            Adapter { is_software: true, is_discrete: false, ..card("lavapipe", "vulkan", None) },
            Adapter { vendor: INTEL, is_discrete: false, ..card("integrated", "vulkan", None) },
            card("old", "gl", None),
        ];
        assert_eq!(names(seen), ["old", "integrated", "lavapipe"]);
    }
}
