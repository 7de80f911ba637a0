use std::thread::JoinHandle;

use burn::remote::RemoteHost;
use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_router::RunnerChannel;

use crate::host::spawn;
use crate::server::cannot_start;
use crate::{GatewayOptions, GatewayServer};

/// Gives routed devices as [`Device`]s, on which `burn::Tensor`, `nn`, autodiff and optimizers work.
///
/// ```
/// # use burnring_cpu::cpu;
/// # use burnring_gateway::Gateway;
/// # use burnring_router::{Channel, RouterDevice};
/// use burn::Tensor;
///
/// let routed = [RouterDevice::local(cpu()), RouterDevice::local(cpu())];
/// let gateway = Gateway::open::<Channel>(routed)?;
/// let [first, second] = gateway.devices() else { unreachable!() };
///
/// let sum = Tensor::<1>::ones([3], first).to_device(second).sum();
/// assert_eq!(sum.into_scalar::<f32>(), 3.0);
/// # Ok::<(), burnring_core::CommError>(())
/// ```
///
/// Dropping it frees the tensors on its devices, and reading one is then an error.
///
/// Operations, uploads and reads cross the gateway, on a loopback WebSocket and never on Burn's
/// iroh transport. The data of moves and all-reduces stays behind it. A move to another kind of
/// Burn device is a read, and a tensor that is moved from another gateway or remote server is
/// errored.
///
/// # Failures
///
/// `try_into_data` and `try_into_scalar` return the root cause of a failed tensor, and `into_data`
/// panics with it. Burn checks shapes in the caller and panics there, as on any device.
///
/// - If an operation fails, its dependants are errored on every device, and `device.sync()`
///   succeeds.
/// - If a worker dies, the tensors that it held or was to write are errored, and so are their
///   dependants. `sync` fails on its devices only.
/// - If a device never gives its part of an all-reduce, the results are errored after
///   `BURNRING_TIMEOUT`.
/// - Once the gateway is dropped or its process ends, reads and syncs fail at once, also those that
///   were waiting, with Burn's `Failed to read tensor: RecvError`. `supports_dtype` and `configure`
///   panic. The routed devices stay open.
///
/// # Limits
///
/// A gateway has 1 to 1,024 devices, and refuses one that is listed twice. The other limits come
/// from Burn 0.22's remote client:
///
/// - It panics on quantized tensors.
/// - An upload or a read must be under 1 GiB. A longer read is an error, and a longer upload ends
///   that device's session.
/// - It keeps a thread for every device that it has connected to until the process ends, and each
///   wakes every 150 µs. So open a gateway once, and not for each task.
#[derive(Debug)]
#[must_use = "its devices stop working when it is dropped"]
pub struct Gateway {
    server: GatewayServer,
    devices: Vec<Device>,
    reminders: Vec<JoinHandle<()>>,
}

impl Gateway {
    /// Opens a gateway to `devices` of the channel `C`, on loopback and with a new token.
    pub fn open<C: RunnerChannel>(
        devices: impl IntoIterator<Item = C::Device>,
    ) -> CommResult<Self> {
        Self::connect(GatewayServer::start::<C>(devices, &GatewayOptions::new())?)
    }

    /// One device for each that it was opened with, in the same order.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// See [`GatewayServer::bytes_passed`].
    pub fn bytes_passed(&self) -> u64 {
        self.server.bytes_passed()
    }

    fn connect(server: GatewayServer) -> CommResult<Self> {
        let host = RemoteHost::websocket(&server.url());
        let host = host.with_credential(server.token().unwrap_or_default());
        let mut gateway = Self { server, devices: Vec::new(), reminders: Vec::new() };
        for position in 0..gateway.server.host.device_count {
            // Now and not on first use, where Burn would answer a failure with a panic.
            let device = Device::remote_options(&host).device_index(position).init();
            let device = device.map_err(cannot_start)?;
            gateway.devices.push(device.clone());

            // A thread for each, since a flush waits while the program syncs that device.
            let host = gateway.server.host.clone();
            let remind = move || host.reminders.remind(position, || drop(device.flush()));
            gateway.reminders.push(spawn(remind).map_err(cannot_start)?);
        }
        Ok(gateway)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.server.stop();
        self.server.host.reminders.close();
        self.reminders.drain(..).for_each(|thread| drop(thread.join()));
    }
}
