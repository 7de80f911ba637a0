//! Listens, and gives each client that has the token a session.

use std::fmt;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_router::RunnerChannel;

use crate::GatewayOptions;
use crate::host::{Caller, Connections, Host, Serve, admit, spawn};
use crate::reminders::Reminders;
use crate::session::Devices;

/// Each costs several threads, and Burn names a device in 16 bits.
const MAX_DEVICES: usize = 1024;

/// Serves routed devices to Burn's remote clients in any process, until it is dropped.
///
/// A client connects with `RemoteHost::websocket(url).with_credential(token)`. Clients that share
/// a tunnel or another host each add a name to the token, as in `TOKEN:name`.
///
/// Burn's client holds back up to 35 operations for each device. So after an all-reduce, a client
/// must call `device.flush()` on every member before it reads a result. The failures and limits of
/// [`Gateway`](crate::Gateway) apply too.
///
/// # Several clients
///
/// Each client has its own tensors, and a move or an all-reduce is matched only within one client.
/// Clients share each device's queue, memory and random generator. They take turns at all-reduces:
/// while one client has not yet called an all-reduce on every member, the others' all-reduces wait,
/// for at most `BURNRING_TIMEOUT`.
///
/// When a client goes, its tensors are freed and its unfinished all-reduces are errored. If only
/// one of its sessions ends, as after too long an upload, its later moves and all-reduces are
/// errored at once.
///
/// Burn's client opens a session for each device, and does not say which sessions belong together.
/// The server knows a process of its own user on its own Linux host by the process id. It knows any
/// other by its name, or with no name by the address that it calls from. If the server has no
/// token, the name is the whole credential.
///
/// The server sees that two processes share an address or a name when both open one device, as
/// `devices()` always does, or when both send their first tensor. They can still compute, but their
/// moves and all-reduces are errored until both have gone. Two such processes that open different
/// devices by `device_index` may have a move matched wrongly before both first tensors have
/// arrived.
#[must_use = "it stops serving when it is dropped"]
pub struct GatewayServer {
    address: SocketAddr,
    pub(crate) host: Arc<Host>,
    listening: Option<JoinHandle<()>>,
}

impl GatewayServer {
    /// Starts to serve `devices` of the channel `C`. A client picks one by its position.
    pub fn start<C: RunnerChannel>(
        devices: impl IntoIterator<Item = C::Device>,
        options: &GatewayOptions,
    ) -> CommResult<Self> {
        let devices: Vec<_> = devices.into_iter().collect();
        let (count, invalid) = (devices.len(), |text| CommError::new(ErrorKind::InvalidCall, text));
        if !(1..=MAX_DEVICES).contains(&count) {
            return Err(invalid(format!("a gateway has 1 to {MAX_DEVICES} devices, not {count}")));
        }
        if let Some(again) = (1..count).find(|&at| devices[..at].contains(&devices[at])) {
            return Err(invalid(format!(
                "the gateway was given {} twice",
                C::name(&devices[again])
            )));
        }
        Self::listen(count, Box::new(Devices::<C>::new(devices)?), options)
    }

    /// Where clients find it, such as `ws://127.0.0.1:3000`.
    pub fn url(&self) -> String {
        format!("ws://{}", self.address)
    }

    /// What clients must present, unless it was started with no token.
    pub fn token(&self) -> Option<&str> {
        self.host.token.as_deref()
    }

    /// The bytes of tensors that clients have uploaded and read. Moves and all-reduces stay behind
    /// the gateway, and add nothing.
    pub fn bytes_passed(&self) -> u64 {
        self.host.bytes_passed.load(Ordering::Relaxed)
    }

    fn listen(
        device_count: usize,
        devices: Box<dyn Serve>,
        options: &GatewayOptions,
    ) -> CommResult<Self> {
        let host = Arc::new(Host {
            token: options.choose_token()?,
            device_count,
            bytes_passed: AtomicU64::new(0),
            reminders: Reminders::new(device_count),
            connections: Connections::new(device_count),
            devices,
        });
        let listener = TcpListener::bind(options.address).map_err(|error| {
            cannot_start(format_args!("cannot listen on {}: {error}", options.address))
        })?;
        let address = listener.local_addr().map_err(cannot_start)?;
        let shared = host.clone();
        let listening = spawn(move || accept(&listener, &shared)).map_err(cannot_start)?;
        Ok(Self { address, host, listening: Some(listening) })
    }

    /// Closes the port and every connection, which fails whatever clients are waiting for.
    pub(crate) fn stop(&mut self) {
        let Some(listening) = self.listening.take() else { return };
        self.host.connections.close();
        self.host.devices.close();
        let mut own = self.address;
        match own.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => own.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => own.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        // Nothing but a call wakes `accept` on every system.
        if TcpStream::connect_timeout(&own, Duration::from_secs(10)).is_ok() {
            let _ = listening.join();
        }
    }
}

impl Drop for GatewayServer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for GatewayServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatewayServer").field("address", &self.address).finish_non_exhaustive()
    }
}

fn accept(listener: &TcpListener, host: &Arc<Host>) {
    for stream in listener.incoming() {
        let host = host.clone();
        if host.connections.is_closed() {
            return;
        }
        let started = stream.and_then(|stream| {
            let number = host.connections.add(&stream)?;
            spawn(move || {
                let _listed = host.connections.remove_on_drop(number);
                let Some(caller @ Caller { position, .. }) = admit(stream, &host) else {
                    return;
                };
                host.connections.keep(number);
                if let Err(cause) = host.devices.serve(&host, caller) {
                    warn(format_args!("the gateway ended a session on device {position}: {cause}"));
                }
            })
        });
        // The process is out of descriptors or threads, until some connection ends.
        if started.is_err() {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

pub(crate) fn cannot_start(cause: impl Display) -> CommError {
    CommError::new(ErrorKind::Startup, format_args!("cannot start the gateway: {cause}"))
}
