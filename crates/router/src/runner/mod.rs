//! One device of one backend, and what happens to its tensors when work fails.

mod context;
mod interpreter;
mod operation;
mod profile;
mod quantized;

use std::any::Any;
use std::fmt;

use burn_backend::{DType, DTypeUsageSet, DeviceSettings, TensorData};
use burn_ir::{BackendIr, CustomOpIr, HandleContainer, OperationIr, TensorId, TensorIr};
use burnring_core::Rank;
use burnring_ir::{Handle, TensorError};

use context::Context;
pub use context::DeviceLoss;
use interpreter::{Interpret, Interpreter};
pub use operation::failing_op;
pub(crate) use profile::Profile;

/// Runs Burn's operations on one device of any backend, and holds that device's tensors.
///
/// Give it to [`RouterDevice::local`](crate::RouterDevice::local) or [`serve`](crate::serve), or call
/// it from a [`RunnerClient`](crate::RunnerClient) of your own. Its methods do their work before they
/// return, and a panic in the backend becomes an error on the tensors that it was to write.
pub struct Runner {
    interpreter: Box<dyn Interpret>,
    context: Context,
}

impl Runner {
    /// A runner for `device` of the backend `B`.
    pub fn new<B: BackendIr>(device: B::Device) -> Self {
        let profile = Profile::of::<B>(&device);
        let context = Context {
            profile,
            rank: None,
            loss: DeviceLoss::default(),
            explain: Box::new(|error| error),
            in_host_memory: false,
        };
        Self { interpreter: Box::new(Interpreter::<B>::new(device)), context }
    }

    /// Sets what errors call the device. The default is the backend's own name for it.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.context.profile.name = name.into();
        self
    }

    /// Counts the device as lost once `loss` is reported. So does a backend's `DevicePoisoned` error.
    #[must_use]
    pub fn lost_on(mut self, loss: DeviceLoss) -> Self {
        self.context.loss = loss;
        self
    }

    /// Lets `explain` reword the backend's error from a read or a sync. It may also report the
    /// device's loss, if the error shows one.
    #[must_use]
    pub fn explained_by(
        mut self,
        explain: impl Fn(TensorError) -> TensorError + Send + 'static,
    ) -> Self {
        self.context.explain = Box::new(explain);
        self
    }

    /// Says that the backend allocates from the process's heap, where Rust answers a refusal by
    /// ending the process. The runner then asks for the memory of each large result first, and
    /// errors the result if it cannot be had.
    ///
    /// A large result is one of 32 MiB or more. This does not cover a kernel's scratch memory, or
    /// memory that Linux grants and cannot back. In a worker, those end that worker. A process that
    /// is refused the memory to receive a tensor errors only that tensor.
    #[must_use]
    pub fn in_host_memory(mut self) -> Self {
        self.context.in_host_memory = true;
        self
    }

    /// Runs `handler` for each `OperationIr::Custom` called `name`. As with Burn's own servers, it
    /// takes its inputs from the container and registers its outputs there.
    ///
    /// # Panics
    ///
    /// If `B` is not the runner's backend.
    #[must_use]
    #[track_caller]
    pub fn with_custom_op<B: BackendIr>(
        mut self,
        name: &str,
        handler: impl Fn(&mut HandleContainer<B::Handle>, &CustomOpIr, &B::Device) + Send + 'static,
    ) -> Self {
        let interpreter: &mut dyn Any = &mut *self.interpreter;
        let Some(interpreter) = interpreter.downcast_mut::<Interpreter<B>>() else {
            panic!("the custom operation {name} is for another backend than {}", self.name());
        };
        interpreter.custom_ops.insert(name.to_owned(), Box::new(handler));
        self
    }

    /// What errors call the device.
    pub fn name(&self) -> &str {
        &self.context.profile.name
    }

    /// The device's default dtypes.
    pub fn settings(&self) -> DeviceSettings {
        self.context.profile.settings
    }

    /// What the device can do with `dtype`.
    pub fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.context.profile.usage(dtype)
    }

    /// Runs `operation`, or errors its outputs. A runner knows no other device, so an all-reduce
    /// with any is an error.
    pub fn execute(&mut self, operation: OperationIr) {
        self.interpreter.execute(operation, &self.context);
    }

    /// Makes the tensor `id` of `data`, or of the error in its place.
    pub fn upload(&mut self, id: TensorId, data: Handle<TensorData>) {
        self.interpreter.upload(id, data, &self.context);
    }

    /// Returns the value of `tensor`, or the root cause of its having none.
    pub fn read(&mut self, tensor: &TensorIr) -> Result<TensorData, TensorError> {
        self.interpreter.read(tensor, &self.context)
    }

    /// Waits for the backend. It fails only if the device itself has.
    pub fn sync(&mut self) -> Result<(), TensorError> {
        self.interpreter.sync(&self.context)
    }

    /// Seeds the device's random numbers.
    pub fn seed(&mut self, seed: u64) {
        self.interpreter.seed(seed, &self.context);
    }

    /// How many tensors it holds, errored ones included.
    pub fn live_handles(&self) -> usize {
        self.interpreter.live_handles()
    }

    pub(crate) fn on_rank(mut self, rank: Rank) -> Self {
        self.context.rank = Some(rank);
        self
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.context.profile
    }

    pub(crate) fn free(&mut self, id: TensorId) {
        self.interpreter.free(id);
    }

    pub(crate) fn loss(&self) -> Option<TensorError> {
        self.context.check_loss().err()
    }

    /// Whether `id` is `NotInit`.
    pub(crate) fn awaits(&self, id: TensorId) -> bool {
        self.interpreter.awaits(id)
    }

    /// Starts the work that the backend holds back.
    pub(crate) fn flush(&mut self) {
        self.interpreter.flush(&self.context);
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("name", &self.name()).finish_non_exhaustive()
    }
}
