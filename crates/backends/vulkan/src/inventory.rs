use std::ffi::{CStr, FromBytesUntilNulError};
use std::fmt;
use std::sync::LazyLock;

use ash::{ext, khr, vk};
use serde::{Deserialize, Serialize};

use crate::VERSION;

/// Lists the devices of every installed driver, or says why Vulkan cannot be asked.
pub fn inventory() -> Result<Vec<VulkanGpu>, String> {
    let (_, instance) = INSTANCE.as_ref()?;
    // SAFETY: the instance is never destroyed.
    let devices = unsafe { instance.enumerate_physical_devices() }
        .map_err(|error| format!("the drivers list no device ({error:?})"))?;
    // SAFETY: the devices are this instance's, and it was created for version 1.1.
    Ok(devices.into_iter().map(|device| unsafe { describe(instance, device) }).collect())
}

/// It lasts as long as the process, because loaders crash when instances come and go on several
/// threads at once.
static INSTANCE: LazyLock<Result<(ash::Entry, ash::Instance), String>> = LazyLock::new(|| {
    // SAFETY: this runs the system's Vulkan loader, which any program that uses a GPU must trust. The
    // entry is kept beside the instance, so the library stays loaded.
    let entry = unsafe { ash::Entry::load() }
        .map_err(|_| "the Vulkan loader is not installed (libvulkan1 on Debian)")?;
    let application = vk::ApplicationInfo::default().api_version(VERSION);
    let info = vk::InstanceCreateInfo::default().application_info(&application);
    // SAFETY: `info` asks for no layer or extension, and what it points to outlives the call.
    let instance = unsafe { entry.create_instance(&info, None) }
        .map_err(|error| format!("no driver for Vulkan 1.1 is installed ({error:?})"))?;
    Ok((entry, instance))
});

/// A device that a Vulkan driver offers. It prints as one line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VulkanGpu {
    /// The model's name.
    pub name: String,
    /// What sort of device it is.
    pub kind: GpuKind,
    /// The driver's name and version.
    pub driver: Option<String>,
    /// The UUID, which is the same in every process and API.
    pub uuid: Option<String>,
    /// The address on the PCI bus, such as `0000:01:00.0`.
    pub pci_address: Option<String>,
    /// The size of its largest heap of device memory.
    pub memory_bytes: u64,
    /// How much of that heap this process can expect to get.
    pub budget_bytes: Option<u64>,
    /// Whether the driver has `VK_EXT_external_memory_host`. It may still refuse shared memory, as
    /// AMD's does on Linux, so the imported route is tried when the device is opened.
    pub imports_host_memory: bool,
}

/// The sorts of [`VulkanGpu`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GpuKind {
    /// A card with memory of its own.
    Discrete,
    /// A part of the processor.
    Integrated,
    /// A virtual machine's share of a GPU.
    Virtual,
    /// No GPU at all, but a program on the CPU, such as lavapipe.
    Software,
    /// The driver does not say.
    Other,
}

/// Asks the driver about `device`. As a method it would put `ash` in the facade's interface.
///
/// # Safety
///
/// `instance` is alive and was created for Vulkan 1.1 or later, and `device` is one of its devices.
pub unsafe fn describe(instance: &ash::Instance, device: vk::PhysicalDevice) -> VulkanGpu {
    // SAFETY: by the contract above.
    let (basic, extensions) = unsafe {
        let extensions = instance.enumerate_device_extension_properties(device);
        (instance.get_physical_device_properties(device), extensions.unwrap_or_default())
    };
    let is_recent = basic.api_version >= VERSION;
    let has = |name: &CStr| {
        is_recent && extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(name))
    };
    let (has_pci, has_budget) = (has(ext::pci_bus_info::NAME), has(ext::memory_budget::NAME));

    let mut id = vk::PhysicalDeviceIDProperties::default();
    let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
    let mut driver = vk::PhysicalDeviceDriverProperties::default();
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_pci {
        properties = properties.push_next(&mut pci);
    }
    if has(khr::driver_properties::NAME) {
        properties = properties.push_next(&mut driver);
    }
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    // SAFETY: by the contract above. The device is asked only through calls of its own version, and
    // only for structures of extensions that it has.
    unsafe {
        if is_recent {
            instance.get_physical_device_properties2(device, &mut properties);
            instance.get_physical_device_memory_properties2(device, &mut memory);
        } else {
            memory.memory_properties = instance.get_physical_device_memory_properties(device);
        }
    }
    let heaps = memory.memory_properties;
    let largest = (heaps.memory_heaps_as_slice().iter().enumerate())
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size);
    let driver = [driver.driver_name_as_c_str(), driver.driver_info_as_c_str()].map(text);

    VulkanGpu {
        name: text(basic.device_name_as_c_str()),
        kind: match basic.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => GpuKind::Discrete,
            vk::PhysicalDeviceType::INTEGRATED_GPU => GpuKind::Integrated,
            vk::PhysicalDeviceType::VIRTUAL_GPU => GpuKind::Virtual,
            vk::PhysicalDeviceType::CPU => GpuKind::Software,
            _ => GpuKind::Other,
        },
        driver: Some(driver.join(" ").trim().to_owned()).filter(|driver| !driver.is_empty()),
        uuid: (id.device_uuid != [0; 16]).then(|| uuid_text(id.device_uuid)),
        pci_address: has_pci.then(|| {
            let (domain, bus) = (pci.pci_domain, pci.pci_bus);
            format!("{domain:04x}:{bus:02x}:{:02x}.{}", pci.pci_device, pci.pci_function)
        }),
        memory_bytes: largest.map_or(0, |(_, heap)| heap.size),
        budget_bytes: largest.filter(|_| has_budget).map(|(heap, _)| budget.heap_budget[heap]),
        imports_host_memory: has(ext::external_memory_host::NAME),
    }
}

fn text(text: Result<&CStr, FromBytesUntilNulError>) -> String {
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// As `vulkaninfo` and `nvidia-smi` show it.
fn uuid_text(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl fmt::Display for VulkanGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gib = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
        let facts = [
            Some(format!("{:?}", self.kind).to_lowercase()),
            Some(gib(self.memory_bytes)),
            self.budget_bytes.map(|bytes| format!("a budget of {}", gib(bytes))),
            self.pci_address.as_ref().map(|address| format!("PCI {address}")),
            self.uuid.as_ref().map(|uuid| format!("UUID {uuid}")),
            self.imports_host_memory.then(|| "VK_EXT_external_memory_host".to_owned()),
        ];
        let facts: Vec<String> = facts.into_iter().flatten().collect();
        write!(f, "{}: {}", self.name, facts.join(", "))
    }
}
