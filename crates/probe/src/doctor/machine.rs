use std::fmt;
use std::net::IpAddr;

use burnring_control::{Resolved, Settings};
use serde::{Deserialize, Serialize};

use super::inventory;
use super::libraries::{Library, libraries, library_files};
use super::toolkit::CudaToolkit;
use crate::memory;
use crate::size::Size;

/// What one host offers a job. It prints as a few lines.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Machine {
    /// The host's name.
    pub name: String,
    /// The operating system and the processor's architecture.
    pub system: String,
    /// The cores that this process may use. A launcher may have bound it to a few.
    pub cores: usize,
    /// The free memory, where the system tells.
    pub available_memory_bytes: Option<usize>,
    /// The launcher whose variables are set, or `unknown` if the settings make no sense.
    pub launcher: Option<String>,
    /// The addresses of the network interfaces.
    pub addresses: Vec<Address>,
    /// Why ranks cannot have shared memory here, if they cannot.
    pub shared_memory_problem: Option<String>,
    /// The collective libraries that were looked for.
    pub libraries: Vec<Library>,
    /// The GPUs that have a device file.
    pub gpus: Vec<String>,
    /// The CUDA toolkit's files, if there is an NVIDIA GPU or any sign of the toolkit.
    #[serde(default)]
    pub cuda_toolkit: Option<CudaToolkit>,
    /// The devices that Vulkan's drivers offer.
    ///
    /// Listing them opens no device, so it does not tell which route one will take. Variables such
    /// as `CUDA_VISIBLE_DEVICES` do not shorten the list. On a host with no desktop, Mesa prints
    /// `error: XDG_RUNTIME_DIR is invalid or not set`, which does no harm.
    #[cfg(feature = "vulkan")]
    #[serde(default)]
    pub vulkan: Vec<crate::VulkanGpu>,
    /// Why Vulkan cannot be asked, if it cannot.
    #[cfg(feature = "vulkan")]
    #[serde(default)]
    pub vulkan_problem: Option<String>,
}

/// An address of a network interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Address {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// The bits of the address that name its subnet.
    pub prefix_len: u8,
}

impl Machine {
    /// Looks at this host. It needs no group, and sends nothing.
    pub fn inspect() -> Self {
        let launcher = Resolved::new(&Settings::new()).map_or(Some("unknown"), |it| it.launcher);
        let (files, gpus) = (library_files(), inventory::gpus());
        let has_nvidia = gpus.iter().any(|gpu| gpu.contains("/dev/nvidia"));
        #[cfg(feature = "vulkan")]
        let vulkan = burnring_vulkan::inventory();
        Self {
            name: gethostname::gethostname().to_string_lossy().into_owned(),
            system: format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            available_memory_bytes: memory::available(),
            launcher: launcher.map(str::to_owned),
            addresses: addresses(),
            shared_memory_problem: burnring_shm::probe().err().map(|error| error.to_string()),
            libraries: libraries(&files),
            gpus,
            cuda_toolkit: Some(CudaToolkit::find(&files)).filter(|it| has_nvidia || it.is_begun()),
            #[cfg(feature = "vulkan")]
            vulkan_problem: vulkan.as_ref().err().cloned(),
            #[cfg(feature = "vulkan")]
            vulkan: vulkan.unwrap_or_default(),
        }
    }
}

fn addresses() -> Vec<Address> {
    let address = |interface: if_addrs::Interface| Address {
        ip: interface.ip(),
        prefix_len: match &interface.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        },
        interface: interface.name,
    };
    if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(address).collect()
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Host {} ({})", self.name, self.system)?;
        let mut line = |label: &str, value: &dyn fmt::Display| write!(f, "\n  {label:<15}{value}");
        line("usable cores", &self.cores)?;
        if let Some(bytes) = self.available_memory_bytes {
            line("free memory", &Size(bytes))?;
        }
        line("launcher", &self.launcher.as_deref().unwrap_or("none"))?;
        for Address { interface, ip, prefix_len } in &self.addresses {
            line("address", &format_args!("{ip}/{prefix_len} on {interface}"))?;
        }
        match &self.shared_memory_problem {
            Some(problem) => line("shared memory", &format_args!("no, so TCP is used: {problem}"))?,
            None => line("shared memory", &"yes")?,
        }
        for library in &self.libraries {
            line(&library.name, library)?;
        }
        if self.gpus.is_empty() {
            line("GPU", &"not found")?;
        }
        self.gpus.iter().try_for_each(|gpu| line("GPU", gpu))?;
        for found in self.cuda_toolkit.iter().flat_map(CudaToolkit::lines) {
            line("CUDA toolkit", &found)?;
        }
        #[cfg(feature = "vulkan")]
        {
            if self.vulkan.is_empty() {
                line("Vulkan", &self.vulkan_problem.as_deref().unwrap_or("no device"))?;
            }
            self.vulkan.iter().try_for_each(|gpu| line("Vulkan", gpu))?;
        }
        Ok(())
    }
}
