use std::fmt;
use std::sync::Arc;

use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;
use burnring_ir::commands::Message;

use super::{Place, collective};
use crate::RouterDevice;
use crate::remote::{Mesh, Reader, RemoteDevice, violation};
use crate::sync::{Pace, Window};

/// The devices that the other ranks of a group [`serve`](crate::serve) to rank 0.
///
/// They mix freely with local devices. If a worker is lost, the tensors that it held or was to write
/// carry the cause, and the other workers go on. Dropping this [closes](Self::close) them all.
///
/// Each pair of ranks gets a subgroup at the start, so use the native backend: an external library
/// would open a communicator for each. The driver has two threads for each worker, and a worker has
/// two for each other worker that it has exchanged a tensor with. Each set of devices that
/// all-reduces across processes adds a subgroup, and a thread in each of those processes.
pub struct Workers {
    mesh: Arc<Mesh>,
    devices: Vec<RouterDevice>,
}

impl Workers {
    /// Called by rank 0 while all other ranks call `serve`. The group stays free for other calls.
    pub fn connect(group: &ProcessGroup) -> CommResult<Self> {
        let (mesh, profiles) = Mesh::form(group, None)?;
        let mut workers = Self { mesh: mesh.clone(), devices: Vec::new() };
        for (rank, profiles) in profiles.into_iter().enumerate().skip(1) {
            let first = workers.devices.len();
            for (index, profile) in profiles.into_iter().enumerate() {
                let window = Arc::new(Window::new(&profile.name, group.timeout()));
                let place = Place::Worker(RemoteDevice { mesh: mesh.clone(), rank, index });
                workers.devices.push(RouterDevice::next().register(profile, window, place));
            }
            let devices = workers.devices[first..].to_vec();
            let Some(reader) = mesh.start(rank) else { continue };
            let listening = mesh.spawn("reader", move |mesh| listen(mesh, rank, reader, &devices));
            listening.map_err(|error| {
                mesh.abort(error.root_cause());
                CommError::new(ErrorKind::Limit, error)
            })?;
        }
        Ok(workers)
    }

    /// The devices of all workers, by rank and then in the order that each gave them.
    pub fn devices(&self) -> &[RouterDevice] {
        &self.devices
    }

    /// Waits for the work that is queued, and lets each worker's `serve` return. Tensors that are
    /// still on the workers are errored from then on.
    pub fn close(self) {}
}

impl Drop for Workers {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.mesh.abort("the driver panicked");
        } else {
            let closed = TensorError::new("the workers were closed");
            self.devices.iter().for_each(|device| collective::abandon(*device, &closed));
        }
        self.devices.iter().for_each(RouterDevice::close);
        self.mesh.close();
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").field("devices", &self.devices).finish_non_exhaustive()
    }
}

/// Reads from the worker `rank`, and tells everyone if it is lost.
fn listen(mesh: &Arc<Mesh>, rank: Rank, reader: Reader, devices: &[RouterDevice]) {
    let clients: Vec<_> = devices.iter().map(|device| device.client()).collect();
    let ended = reader.read(|message, _| match message {
        Message::Done { device, places } if device < clients.len() => {
            clients[device].window().release(places);
            Ok(())
        }
        Message::DeviceLost { device, error } if device < devices.len() => {
            devices[device].lose(error);
            Ok(())
        }
        _ => Err(violation("it sent what only a driver may")),
    });
    let Err(cause) = ended else { return };
    let error = TensorError::new(format_args!("the worker was lost: {cause}"));
    let error = error.on_rank(mesh.job_ranks[rank]);
    clients.iter().for_each(|client| client.window().end(error.clone()));
    let news = Message::Lost { rank, error: error.clone() };
    let others = (1..mesh.size()).filter(|other| *other != rank);
    others.for_each(|other| mesh.link(other).post(Pace::Urgent, &news));
    mesh.lose(rank, error.clone());
    devices.iter().for_each(|device| collective::abandon(*device, &error));
}
