//! Reaches below wgpu, for what only Vulkan can do.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use burnring_group::SharedBuffer;
use burnring_vulkan::VulkanGpu;
use burnring_vulkan::ash::vk;
use wgpu::hal::api::Vulkan;
use wgpu::{BufferUsages, BufferUses, CommandEncoder, hal};

/// Imports shared buffers into one device.
pub(crate) struct Importer {
    importer: burnring_vulkan::Importer,
    device: wgpu::Device,
}

/// A shared buffer that the GPU copies to and from directly.
pub(crate) struct Imported {
    buffer: wgpu::Buffer,
    bytes: NonNull<[u8]>,
    /// wgpu has the other reference. It lets go when the GPU is done with the buffer, which is earlier
    /// than we do if the device is lost, and may be later if not.
    _memory: Arc<SharedBuffer<u8>>,
}

// SAFETY: `bytes` points into `_memory`, which any thread may use, and only through `&mut self`.
unsafe impl Send for Imported {}

/// Opens a device with the extension for imports, or says why it cannot have it.
pub(crate) fn open_importing(
    adapter: &wgpu::Adapter,
    description: &wgpu::DeviceDescriptor,
) -> Result<((wgpu::Device, wgpu::Queue), Importer), String> {
    const EXTENSION: &std::ffi::CStr = burnring_vulkan::Importer::EXTENSION;
    // SAFETY: nothing of the adapter is destroyed through this handle.
    let native = unsafe { adapter.as_hal::<Vulkan>() }.ok_or_else(|| {
        format!("wgpu reaches it through {}, not Vulkan", adapter.get_info().backend)
    })?;
    if !describe(&native).is_some_and(|gpu| gpu.imports_host_memory) {
        return Err(format!("its driver lacks {}", EXTENSION.to_string_lossy()));
    }
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } =
        description;
    let extend: Box<hal::vulkan::CreateDeviceCallback> =
        Box::new(|arguments| arguments.extensions.push(EXTENSION));
    // SAFETY: the features and limits are the adapter's own, and the callback only adds an extension
    // that the driver has.
    let opened = unsafe {
        native.open_with_callback(*required_features, required_limits, memory_hints, Some(extend))
    };
    let opened = opened.map_err(|error| format!("the driver refused the extension: {error}"))?;
    let instance = native.shared_instance().raw_instance();
    // SAFETY: the device was just made from these with the extension, and `describe` saw version 1.1.
    // `Importer` keeps the device, and so does wgpu until it has dropped each buffer.
    let importer = unsafe {
        let (physical, device) = (native.raw_physical_device(), opened.device.raw_device());
        burnring_vulkan::Importer::new(instance, physical, device)
    }?;
    // SAFETY: the device was made from this adapter, with what `description` asks for.
    let (device, queue) = unsafe { adapter.create_device_from_hal(opened, description) }
        .map_err(|error| error.to_string())?;
    Ok(((device.clone(), queue), Importer { importer, device }))
}

impl Importer {
    pub(crate) fn import(&self, mut memory: SharedBuffer<u8>) -> Result<Imported, String> {
        let bytes = NonNull::from(&mut *memory);
        let memory = Arc::new(memory);
        // SAFETY: the callback below drops the import and then its memory, and wgpu calls it only once
        // the device has no work that uses the buffer.
        let import = unsafe { self.importer.import(bytes) }?;
        let (handle, kept) = (import.handle(), (import, memory.clone()));
        let description = wgpu::BufferDescriptor {
            label: Some(crate::validation::LABEL),
            size: bytes.len() as u64,
            usage: BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        // SAFETY: the handle lives until the callback runs. It is this device's, has this size and usage,
        // and its bytes are initialised. With this usage wgpu never maps it.
        let buffer = unsafe {
            let release = Box::new(move || drop(kept));
            let buffer = hal::vulkan::Buffer::from_raw_externally_owned(handle, release);
            self.device.create_buffer_from_hal::<Vulkan>(buffer, &description)
        };
        Ok(Imported { buffer, bytes, _memory: memory })
    }
}

impl Imported {
    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    /// Records copies into the buffer, and the barrier that shows their result to the host.
    pub(crate) fn fill(
        &self,
        encoder: &mut CommandEncoder,
        record: impl FnOnce(&mut CommandEncoder, &wgpu::Buffer),
    ) {
        record(encoder, &self.buffer);
        let to_host = wgpu::BufferTransition { buffer: &self.buffer, state: BufferUses::MAP_READ };
        encoder.transition_resources(std::iter::once(to_host), std::iter::empty());
    }

    /// # Safety
    ///
    /// The GPU has finished all work on the buffer, and gets no more while the bytes are borrowed.
    pub(crate) unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `_memory` keeps the bytes, nothing reads them through it, and the GPU leaves them alone.
        unsafe { self.bytes.as_mut() }
    }
}

pub(crate) fn uuid_and_memory(adapter: &wgpu::Adapter) -> (Option<String>, Option<u64>) {
    // SAFETY: nothing of the adapter is destroyed through this handle.
    let gpu = unsafe { adapter.as_hal::<Vulkan>() }.and_then(|native| describe(&native));
    gpu.map_or((None, None), |gpu| (gpu.uuid, Some(gpu.memory_bytes)))
}

fn describe(adapter: &hal::vulkan::Adapter) -> Option<VulkanGpu> {
    let instance = adapter.shared_instance();
    (instance.instance_api_version() >= vk::API_VERSION_1_1).then(|| {
        // SAFETY: the adapter keeps its instance alive, which has the version.
        unsafe { burnring_vulkan::describe(instance.raw_instance(), adapter.raw_physical_device()) }
    })
}

/// `instance` has wgpu's flags `DEBUG` and `VALIDATION`. It is then kept for ever.
pub(crate) fn watch_validation(
    instance: &wgpu::Instance,
    listener: fn(&str),
) -> Result<(), String> {
    std::mem::forget(instance.clone());
    // SAFETY: nothing of the instance is destroyed through this handle.
    let native = unsafe { instance.as_hal::<Vulkan>() }.ok_or("Vulkan did not start")?;
    let native = native.shared_instance();
    if !native.extensions().contains(&vk::EXT_DEBUG_UTILS_NAME) {
        return Err("the Vulkan loader lacks VK_EXT_debug_utils".into());
    }
    // SAFETY: the instance is never dropped and has the extension, and with those flags wgpu turns the
    // layers on where they are installed.
    unsafe { burnring_vulkan::watch_validation(native.entry(), native.raw_instance(), listener) }
}
