use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use burn_backend::{DType, DTypeUsageSet, TensorData};
use burn_ir::{DistributedOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_std::future::{DynFut, block_on};
use burnring_ir::{Handle, TensorError};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Executor, Job, RouterDevice};
use crate::remote::RemoteDevice;
use crate::runner::Profile;
use crate::sync::{Alarm, Parcel, Promise, Window};
use crate::tensor::byte_len;
use crate::{RunnerClient, collective};

/// Queues the work of one [`RouterDevice`]. A call blocks only for a result, or while the queue is
/// full.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    device: RouterDevice,
    profile: Profile,
    window: Arc<Window>,
    place: Place,
}

/// Where a device's jobs go.
pub(crate) enum Place {
    Here(Executor),
    Worker(RemoteDevice),
    /// Its window admits none.
    Nowhere,
}

/// Lets an all-reduce time out first, since its error can name who is missing.
const GRACE: Duration = Duration::from_secs(1);

impl RunnerClient for Client {
    type Device = RouterDevice;

    fn device(&self) -> RouterDevice {
        self.0.device
    }

    fn execute(&self, operation: OperationIr) {
        match operation {
            OperationIr::Drop(tensor) => self.submit(Job::Drop(tensor.id), 0),
            OperationIr::Distributed(DistributedOperationIr::AllReduce(call)) => {
                collective::all_reduce(self, call);
            }
            // Whatever reads the result of a collective waits for it anyway.
            OperationIr::Distributed(DistributedOperationIr::SyncCollective) => self.flush(),
            operation => self.submit(Job::Run(operation), 0),
        }
    }

    fn upload(&self, id: TensorId, data: Handle<TensorData>) {
        let data = data.into_result();
        let bytes = data.as_ref().map_or(0, |data| data.bytes().len());
        self.submit(Job::Upload(id, data), bytes);
    }

    fn read(&self, tensor: TensorIr) -> DynFut<Parcel> {
        self.ask(|promise| Job::Export(tensor, promise))
    }

    fn sync(&self) -> Result<(), TensorError> {
        self.live_handles().map(drop)
    }

    fn flush(&self) {
        match self.place() {
            Place::Here(executor) => executor.flush(),
            Place::Worker(remote) => remote.flush(),
            Place::Nowhere => {}
        }
    }

    fn seed(&self, seed: u64) {
        self.submit(Job::Seed(seed), 0);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.profile().usage(dtype)
    }

    fn live_handles(&self) -> Result<usize, TensorError> {
        match block_on(self.ask(Job::Sync))?.as_slice::<u64>() {
            Ok([count]) => Ok(*count as usize),
            _ => Err(TensorError::new("the worker's answer to a sync is not a count")),
        }
    }
}

impl Client {
    pub(super) fn new(
        device: RouterDevice,
        profile: Profile,
        window: Arc<Window>,
        place: Place,
    ) -> Self {
        Self(Arc::new(Inner { device, profile, window, place }))
    }

    pub(crate) fn place(&self) -> &Place {
        &self.0.place
    }

    pub(crate) fn window(&self) -> &Window {
        &self.0.window
    }

    pub(super) fn profile(&self) -> &Profile {
        &self.0.profile
    }

    /// Queues the move of `tensor` to the device of `target`, as `id`.
    pub(super) fn transfer(&self, tensor: TensorIr, target: &Self, id: TensorId) {
        let bytes = byte_len(&tensor);
        if target.window().admit(bytes).is_err() {
            // The target's own error stands for the new tensor, and a last use must still free this.
            if tensor.status == TensorStatus::ReadWrite {
                self.submit(Job::Drop(tensor.id), 0);
            }
            return;
        }
        match (self.place().remote(), target.place().remote()) {
            (Some(from), Some(to)) if from.is_beside(to) => match self.window().admit(0) {
                Ok(()) => from.send_to(to, tensor, id),
                Err(end) => to.submit(Job::Upload(id, Err(end))),
            },
            _ => self.submit(Job::Export(tensor, target.place().expect(id)), 0),
        }
    }

    pub(crate) fn submit(&self, job: Job, bytes: usize) {
        match (self.window().admit(bytes), self.place()) {
            (Ok(()), Place::Here(executor)) => executor.submit(job),
            (Ok(()), Place::Worker(remote)) => remote.submit(job),
            (Ok(()), Place::Nowhere) => {}
            (Err(end), _) => job.refuse(end),
        }
    }

    pub(super) fn close(&self) {
        let closed = TensorError::new("the device was closed").on_device(&self.profile().name);
        collective::abandon(self.device(), &closed);
        // A device that has failed has nothing left to finish.
        let _ = self.sync();
        self.window().end(closed.clone());
        // Others may have called while it finished its work.
        collective::abandon(self.device(), &closed);
        if let Place::Here(executor) = self.place() {
            executor.close();
        }
    }

    /// Queues a job that has an answer, and gives that a deadline.
    fn ask(&self, job: impl FnOnce(Promise) -> Job) -> DynFut<Parcel> {
        let (sender, receiver) = oneshot::channel();
        let sender = Arc::new(Mutex::new(Some(sender)));
        let answer = move |parcel| _ = sender.lock().take().map(|sender| sender.send(parcel));
        self.submit(job(Promise::new(answer.clone())), 0);

        let (window, timeout) = (self.0.window.clone(), self.window().timeout());
        let overdue = move || answer(Err(window.overdue("answer", timeout)));
        let alarm = Alarm::after(timeout.saturating_add(GRACE), overdue);
        Box::pin(async move {
            let _alarm = alarm;
            receiver.await.expect("a promise always delivers")
        })
    }
}

impl Place {
    pub(crate) fn remote(&self) -> Option<&RemoteDevice> {
        match self {
            Self::Worker(remote) => Some(remote),
            Self::Here(_) | Self::Nowhere => None,
        }
    }

    /// Queues the admitted job that makes `id` of whatever the promise is kept with.
    pub(crate) fn expect(&self, id: TensorId) -> Promise {
        match self {
            Self::Here(executor) => executor.expect(id),
            Self::Worker(remote) => remote.expect(id),
            Self::Nowhere => Promise::new(drop),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.device).finish()
    }
}
