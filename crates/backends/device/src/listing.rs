use burnring_core::{CommResult, warn};

use crate::Kind;
use crate::adapter::Adapter;
use crate::host::Host;
use crate::visibility::visible;

/// Lists the GPUs that this process can use: each card once, the best first, and software last.
/// `CUDA_VISIBLE_DEVICES` and its kin choose among them. If it is unclear which cards they mean, this
/// warns and lists none.
///
/// Discrete cards come first, then other GPUs, each in the order of their PCI addresses. A card
/// that several APIs or drivers show is listed once, through CUDA, Vulkan, Metal, DirectX 12 or
/// OpenGL, in that order of preference. Cards are matched by PCI address, else by UUID, else by
/// maker. wgpu's own `WGPU_BACKEND` limits the APIs.
///
/// # Visible devices
///
/// CUDA reads `CUDA_VISIBLE_DEVICES` itself. For wgpu, burnring reads each maker's variables:
///
/// - NVIDIA: `CUDA_VISIBLE_DEVICES`. Cards are numbered by PCI address.
/// - AMD: `ROCR_VISIBLE_DEVICES`. Within its cards, the first that is set of `HIP_VISIBLE_DEVICES`,
///   `CUDA_VISIBLE_DEVICES` (on a host with no NVIDIA card) and `GPU_DEVICE_ORDINAL` chooses again,
///   unless it has the same value. Cards are numbered as in `/sys/class/kfd`, else by PCI address.
/// - Intel: `ZE_AFFINITY_MASK`, and within its cards `ONEAPI_DEVICE_SELECTOR`. Discrete cards are
///   numbered first, and then by PCI address.
///
/// A list holds numbers, or `GPU-` and the start of a UUID. It gives the order of the cards, and
/// ends at the first entry that names none. An empty list or `-1` gives no card, except that
/// Intel's variables and `GPU_DEVICE_ORDINAL` count as unset when they are empty. If
/// `CUDA_VISIBLE_DEVICES` chooses among NVIDIA cards or gives none, it also hides the GPUs of
/// makers whose own variables are unset. Software adapters are never hidden.
///
/// [`pick`](crate::pick) fails, and names the variable, if the variable:
///
/// - asks for cards, matches none, and leaves the process no GPU;
/// - names a part of a card (`MIG-…`, or `0.1` for a tile), or starts a UUID that several cards
///   have;
/// - picks by number among unlike NVIDIA cards without `CUDA_DEVICE_ORDER=PCI_BUS_ID`, or among
///   cards that have no PCI address.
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

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::adapter::{AMD, INTEL, NVIDIA};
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
