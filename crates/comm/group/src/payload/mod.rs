//! Values as collectives see them: a layout and bytes in host memory.

mod elements;
mod host;
#[cfg(feature = "burn")]
mod tensor;
#[cfg(feature = "burn")]
mod watch;

use burn_std::{Element, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind, dtype_name};
use burnring_ir::{Handle, TensorError};

pub(crate) use elements::{bytes_of, with_bytes_of};
pub(crate) use host::{HostTensor, Layout, checked_bytes, zeroed};
#[cfg(feature = "burn")]
pub use tensor::{pack, unpack};

/// A value that collectives and messages can carry.
///
/// It is implemented for [`TensorData`], `Vec<E>`, `burn::Tensor` and [`Handle`]s of these.
///
/// ```
/// # use burnring_core::{CommResult, ReduceOp};
/// # use burnring_group::{Payload, ProcessGroup, TensorData};
/// # use burnring_ir::TensorError;
/// struct Histogram(Vec<u64>);
///
/// impl Payload for Histogram {
///     type Placement = ();
///
///     fn into_host(self) -> Result<(TensorData, ()), TensorError> {
///         self.0.into_host()
///     }
///
///     fn from_host(data: TensorData, placement: ()) -> CommResult<Self> {
///         Vec::from_host(data, placement).map(Self)
///     }
/// }
///
/// let total = ProcessGroup::from_env()?.all_reduce(Histogram(vec![3, 0, 1]), ReduceOp::Sum)?;
/// # assert_eq!(total.0, [3, 0, 1]);
/// # CommResult::Ok(())
/// ```
pub trait Payload: Sized + Send + 'static {
    /// What stays on this rank and says where results go, such as a device. A result gets that of
    /// the call's input, or the default if the call has none.
    type Placement: Clone + Default + Send;

    /// Gives the value as data in host memory. With an error, the rank enters the call with an `Errored` input.
    fn into_host(self) -> Result<(TensorData, Self::Placement), TensorError>;

    /// Makes a result of data in host memory.
    fn from_host(data: TensorData, placement: Self::Placement) -> CommResult<Self>;

    /// The result when an input that it depends on was `Errored`.
    fn from_error(error: TensorError) -> CommResult<Self> {
        Err(error.into())
    }
}

impl Payload for TensorData {
    type Placement = ();

    fn into_host(self) -> Result<(TensorData, ()), TensorError> {
        Ok((self, ()))
    }

    fn from_host(data: TensorData, (): ()) -> CommResult<Self> {
        Ok(data)
    }
}

/// A tensor with one dimension. Received tensors with more come flat.
impl<E: Element> Payload for Vec<E> {
    type Placement = ();

    fn into_host(self) -> Result<(TensorData, ()), TensorError> {
        let shape = [self.len()];
        Ok((TensorData::new(self, shape), ()))
    }

    fn from_host(data: TensorData, (): ()) -> CommResult<Self> {
        let (got, wanted) = (data.dtype(), E::dtype());
        data.try_into_vec().map_err(|error| {
            let (got, wanted) = (dtype_name(got), dtype_name(wanted));
            let message = format!("cannot make a Vec<{wanted}> of the {got} that arrived: {error}");
            CommError::new(ErrorKind::Mismatch, message)
        })
    }
}

impl<T: Payload> Payload for Handle<T> {
    type Placement = T::Placement;

    fn into_host(self) -> Result<(TensorData, T::Placement), TensorError> {
        self.into_result()?.into_host()
    }

    fn from_host(data: TensorData, placement: T::Placement) -> CommResult<Self> {
        T::from_host(data, placement).map(Self::Existing)
    }

    fn from_error(error: TensorError) -> CommResult<Self> {
        Ok(Self::Errored(error))
    }
}

/// A value or the error in its place, between a payload and a backend.
pub(crate) type Input = Result<HostTensor, TensorError>;

/// Takes `value` apart on `job_rank`.
pub(crate) fn take<T: Payload>(value: T, job_rank: usize) -> (Input, Option<T::Placement>) {
    let (input, placement) = match value.into_host() {
        Ok((data, placement)) => (HostTensor::new(data), Some(placement)),
        Err(error) => (Err(error), None),
    };
    (input.map_err(|error| error.on_rank(job_rank)), placement)
}

/// Makes the result of an operation, which was skipped if `output` is an error.
pub(crate) fn give<T: Payload>(output: Input, placement: &Option<T::Placement>) -> CommResult<T> {
    match output {
        Ok(tensor) => T::from_host(tensor.into_data()?, placement.clone().unwrap_or_default()),
        Err(error) => T::from_error(error.passed_on()),
    }
}
