//! The GPUs that wgpu reaches.

use burn_tensor::Device;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_wgpu::wgpu::{Backend, DeviceType};
use burnring_wgpu::{Gpu, Message, Request};

use crate::{Adapter, Description, Kind, Route, ValidationMessage};

/// In order of preference. Any other comes last.
const APIS: [Backend; 3] = [Backend::Vulkan, Backend::Metal, Backend::Dx12];

pub(crate) fn adapters() -> Vec<Adapter> {
    let mut adapters = burnring_wgpu::adapters();
    adapters.sort_by_key(|it| APIS.iter().take_while(|api| **api != it.info.backend).count());
    adapters.iter().map(adapter).collect()
}

fn adapter(adapter: &burnring_wgpu::Adapter) -> Adapter {
    let info = &adapter.info;
    Adapter {
        name: info.name.clone(),
        kind: Kind::Wgpu,
        api: info.backend.to_string(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        is_software: info.device_type == DeviceType::Cpu,
        is_discrete: info.device_type == DeviceType::DiscreteGpu,
        pci_address: Some(info.device_pci_bus_id.clone()).filter(|address| !address.is_empty()),
        uuid: adapter.uuid.clone(),
        memory_bytes: adapter.memory_bytes,
        vendor: info.vendor,
        index: adapter.index,
    }
}

pub(crate) fn open(adapter: &Adapter, route: Route, validation: bool) -> CommResult<Device> {
    let request = Request { import: route != Route::Staged, validation };
    let gpu = Gpu::open(&burnring_wgpu::adapters()[adapter.index], request)?;
    match (route, gpu.why_staged()) {
        (Route::Imported, Some(why)) => {
            let message = format!(
                "{} cannot take the imported route, since {why}: ask for the route auto or staged",
                adapter.name
            );
            return Err(CommError::new(ErrorKind::Backend, message));
        }
        (Route::Auto, Some(why)) if cfg!(feature = "vulkan") => {
            warn(format_args!("{} takes the staged route, since {why}", adapter.name));
        }
        _ => {}
    }
    Ok(gpu.device().clone())
}

pub(crate) fn describe(device: &Device) -> Option<Description> {
    let gpu = Gpu::of(device)?;
    let message = |Message { text, is_ours }| ValidationMessage { text, is_ours };
    Some(Description {
        kind: Some(Kind::Wgpu),
        adapter: Some(adapter(gpu.adapter())),
        route: Some(gpu.why_staged().map_or(Route::Imported, |_| Route::Staged)),
        why_staged: gpu.why_staged().map(str::to_owned),
        host_bytes_copied: gpu.host_bytes_copied(),
        validation: gpu.validation_messages().map(|all| all.into_iter().map(message).collect()),
    })
}
