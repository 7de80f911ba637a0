use std::ffi::CStr;
use std::ptr::NonNull;

use ash::{ext, vk};

const HOST: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

const USAGE: vk::BufferUsageFlags = vk::BufferUsageFlags::from_raw(
    vk::BufferUsageFlags::TRANSFER_SRC.as_raw() | vk::BufferUsageFlags::TRANSFER_DST.as_raw(),
);

/// Makes buffers of one device out of memory that the host already has.
pub struct Importer {
    device: ash::Device,
    extension: ext::external_memory_host::Device,
    alignment: usize,
    /// A bit for each memory type that needs no flush. The host never maps an import through Vulkan,
    /// so it could not ask for one.
    coherent_types: u32,
}

/// A buffer that a device can copy to and from, and whose bytes lie in the host's own memory.
pub struct ImportedBuffer {
    device: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
}

impl Importer {
    /// The extension that the device must have been created with.
    pub const EXTENSION: &CStr = ext::external_memory_host::NAME;

    /// Prepares to import into `device`, or says why its driver would refuse.
    ///
    /// # Safety
    ///
    /// `device` was created from `physical` of `instance`, for Vulkan 1.1 or later and with
    /// [`EXTENSION`](Self::EXTENSION). It outlives the importer and every buffer of it.
    pub unsafe fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
    ) -> Result<Self, String> {
        let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut host);
        let wanted = vk::PhysicalDeviceExternalBufferInfo::default().usage(USAGE).handle_type(HOST);
        let mut offered = vk::ExternalBufferProperties::default();
        // SAFETY: by the contract above, the device has these calls and knows these structures.
        let memory = unsafe {
            instance.get_physical_device_properties2(physical, &mut properties);
            instance.get_physical_device_external_buffer_properties(
                physical,
                &wanted,
                &mut offered,
            );
            instance.get_physical_device_memory_properties(physical)
        };
        let features = offered.external_memory_properties.external_memory_features;
        if !features.contains(vk::ExternalMemoryFeatureFlags::IMPORTABLE) {
            return Err("the driver imports no host memory for copies".into());
        }
        let coherent_types = (memory.memory_types_as_slice().iter().enumerate())
            .filter(|(_, it)| it.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT))
            .fold(0, |bits, (index, _)| bits | 1 << index);
        Ok(Self {
            device: device.clone(),
            extension: ext::external_memory_host::Device::new(instance, device),
            alignment: host.min_imported_host_pointer_alignment as usize,
            coherent_types,
        })
    }

    /// Makes a buffer of `bytes`, or says why the driver refuses them.
    ///
    /// # Safety
    ///
    /// `bytes` is mapped for reading and writing until the buffer is dropped, and the buffer is not
    /// dropped while the device has work that uses it.
    pub unsafe fn import(&self, bytes: NonNull<[u8]>) -> Result<ImportedBuffer, String> {
        let (start, len, alignment) = (bytes.as_ptr().cast(), bytes.len(), self.alignment);
        if len == 0 || !(bytes.addr().get() | len).is_multiple_of(alignment) {
            return Err(format!("the driver imports only multiples of {alignment} bytes"));
        }
        let refused = |call: &str, error: vk::Result| format!("{call} gave {error:?}");

        let mut pointer = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = self.extension.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is on, and `start` is mapped and aligned as the driver asks.
        unsafe { ask(self.device.handle(), HOST, start, &mut pointer) }
            .result()
            .map_err(|error| refused("vkGetMemoryHostPointerPropertiesEXT", error))?;

        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST);
        let info =
            vk::BufferCreateInfo::default().size(len as u64).usage(USAGE).push_next(&mut external);
        // SAFETY: the size is not zero, and `new` saw that this usage goes with this handle type.
        let buffer = unsafe { self.device.create_buffer(&info, None) }
            .map_err(|error| refused("vkCreateBuffer", error))?;
        let mut imported = ImportedBuffer {
            device: self.device.clone(),
            buffer,
            memory: vk::DeviceMemory::null(),
        };

        // SAFETY: the buffer was just created on this device.
        let needs = unsafe { self.device.get_buffer_memory_requirements(buffer) };
        let types = needs.memory_type_bits & pointer.memory_type_bits & self.coherent_types;
        if types == 0 || needs.size > len as u64 {
            return Err("the driver has no coherent memory type that fits this memory".into());
        }
        let mut source =
            vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST).host_pointer(start);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(len as u64)
            .memory_type_index(types.trailing_zeros())
            .push_next(&mut source);
        // SAFETY: the address and the size are aligned, the driver named this type for this address,
        // and the caller keeps the bytes mapped.
        imported.memory = unsafe { self.device.allocate_memory(&info, None) }
            .map_err(|error| refused("vkAllocateMemory", error))?;
        // SAFETY: the buffer is not bound yet, and the memory has the type and the size that it needs.
        unsafe { self.device.bind_buffer_memory(buffer, imported.memory, 0) }
            .map_err(|error| refused("vkBindBufferMemory", error))?;
        Ok(imported)
    }
}

impl ImportedBuffer {
    /// The buffer, which lives as long as `self`.
    pub fn handle(&self) -> vk::Buffer {
        self.buffer
    }
}

impl Drop for ImportedBuffer {
    fn drop(&mut self) {
        // SAFETY: by the contracts of `Importer`, the device is alive and done with the buffer. Freeing
        // a null handle does nothing.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}
