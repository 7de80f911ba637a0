//! Stands in for `vulkan.rs` in a build without Vulkan, where nothing can be imported.

use burnring_group::SharedBuffer;
use wgpu::CommandEncoder;

const WHY: &str = match cfg!(target_vendor = "apple") {
    true => "wgpu has no Vulkan on this system",
    false => "this program was built without burnring's feature `vulkan`",
};

pub(crate) enum Importer {}

pub(crate) enum Imported {}

pub(crate) fn open_importing(
    _: &wgpu::Adapter,
    _: &wgpu::DeviceDescriptor,
) -> Result<((wgpu::Device, wgpu::Queue), Importer), String> {
    Err(WHY.to_owned())
}

impl Importer {
    pub(crate) fn import(&self, _: SharedBuffer<u8>) -> Result<Imported, String> {
        match *self {}
    }
}

impl Imported {
    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        match *self {}
    }

    pub(crate) fn fill(
        &self,
        _: &mut CommandEncoder,
        _: impl FnOnce(&mut CommandEncoder, &wgpu::Buffer),
    ) {
        match *self {}
    }

    #[allow(unsafe_code)]
    pub(crate) unsafe fn bytes(&mut self) -> &mut [u8] {
        match *self {}
    }
}

pub(crate) fn uuid_and_memory(_: &wgpu::Adapter) -> (Option<String>, Option<u64>) {
    (None, None)
}

pub(crate) fn watch_validation(_: &wgpu::Instance, _: fn(&str)) -> Result<(), String> {
    Err(WHY.to_owned())
}
