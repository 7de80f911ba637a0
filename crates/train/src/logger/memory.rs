use burn::tensor::Device;

/// The most memory that this process has had.
#[derive(Debug)]
pub(super) struct PeakMemory {
    devices: Vec<Device>,
    /// Burn tells only what its pools hold now. They seldom shrink, so that is near their peak.
    reserved: Option<u64>,
}

impl PeakMemory {
    pub(super) fn new(devices: Vec<Device>) -> Self {
        Self { devices, reserved: None }
    }

    /// The bytes that were resident on the host, if that is Linux, and those on the GPUs, if there are any.
    pub(super) fn read(&mut self) -> (Option<u64>, Option<u64>) {
        let pools = self.devices.iter().filter_map(Device::memory_pool_usage);
        self.reserved = self.reserved.max(pools.map(|it| it.bytes_reserved).reduce(|a, b| a + b));
        (resident(), self.reserved)
    }
}

fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}
