use std::sync::LazyLock;

use burn_std::future::block_on;
use burnring_core::warn;
use wgpu::{Backends, DownlevelFlags, InstanceFlags};

use crate::{validation, vulkan};

/// Lists what wgpu can compute on. A card is there once for each API and driver that reaches it.
pub fn adapters() -> Vec<Adapter> {
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        let (uuid, memory_bytes) = vulkan::uuid_and_memory(adapter);
        Adapter { info: adapter.get_info(), uuid, memory_bytes, index }
    };
    PLAIN.adapters.iter().enumerate().map(describe).collect()
}

/// A GPU as one API shows it.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// What wgpu says of it.
    pub info: wgpu::AdapterInfo,
    /// Its UUID, where Vulkan tells.
    pub uuid: Option<String>,
    /// The size of its memory, where Vulkan tells.
    pub memory_bytes: Option<u64>,
    /// Its place in the list.
    pub index: usize,
}

/// An instance of wgpu and its adapters.
pub(crate) struct Listing {
    pub(crate) instance: wgpu::Instance,
    pub(crate) is_validated: bool,
    adapters: Vec<wgpu::Adapter>,
}

static PLAIN: LazyLock<Listing> =
    LazyLock::new(|| Listing::new(Backends::all().with_env(), InstanceFlags::empty()));

static VALIDATED: LazyLock<Result<Listing, String>> = LazyLock::new(|| {
    let listing = Listing::new(Backends::VULKAN, InstanceFlags::DEBUG | InstanceFlags::VALIDATION);
    let listing = Listing { is_validated: true, ..listing };
    vulkan::watch_validation(&listing.instance, validation::record).map(|()| listing)
});

impl Listing {
    fn new(backends: Backends, flags: InstanceFlags) -> Self {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: flags | InstanceFlags::VALIDATION_INDIRECT_CALL,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut adapters = block_on(instance.enumerate_adapters(backends));
        adapters.retain(|adapter| {
            adapter.get_downlevel_capabilities().flags.contains(DownlevelFlags::COMPUTE_SHADERS)
        });
        Self { instance, is_validated: false, adapters }
    }
}

impl Adapter {
    /// Finds the adapter on an instance with validation layers if that is asked for and can be had.
    pub(crate) fn find(&self, validation: bool) -> (&'static Listing, &'static wgpu::Adapter) {
        if validation {
            match self.validated() {
                Ok(found) => return found,
                Err(why) => {
                    warn(format_args!("{} runs with no validation layers: {why}", self.info.name));
                }
            }
        }
        (&PLAIN, &PLAIN.adapters[self.index])
    }

    fn validated(&self) -> Result<(&'static Listing, &'static wgpu::Adapter), &'static str> {
        if self.info.backend != wgpu::Backend::Vulkan {
            return Err("they need Vulkan");
        }
        let listing = VALIDATED.as_ref().map_err(String::as_str)?;
        let place = self.place_among(|other| *other == self.info);
        let mut twins = listing.adapters.iter().filter(|other| other.get_info() == self.info);
        Ok((listing, twins.nth(place).ok_or("they do not list it")?))
    }

    /// How many of the adapters before this one are `alike`.
    pub(crate) fn place_among(&self, alike: impl Fn(&wgpu::AdapterInfo) -> bool) -> usize {
        PLAIN.adapters[..self.index].iter().filter(|other| alike(&other.get_info())).count()
    }
}
