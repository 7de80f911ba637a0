//! Runs cases on one backend and keeps what they gave.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_backend::tensor::{BoolTensor, FloatTensor, IntTensor};
use burn_backend::{Backend, DType, DeviceOps, TensorData, read_sync};
use burn_std::DeviceSettings;

/// The results of cases on one device of backend `B`.
pub(super) struct Sheet<'a, B: Backend> {
    pub(super) device: &'a B::Device,
    /// The dtypes of the operands that the next cases make.
    pub(super) dtypes: DeviceSettings,
    /// The dtype that the next cases are about, for their names.
    pub(super) subject: DType,
    left_out: &'a [String],
    pub(super) entries: Vec<Entry>,
}

/// One call, and its outputs or why there are none.
pub(super) struct Entry {
    pub(super) call: String,
    pub(super) outputs: Result<Vec<TensorData>, String>,
}

pub(super) enum Output<B: Backend> {
    Float(FloatTensor<B>),
    Int(IntTensor<B>),
    Bool(BoolTensor<B>),
}

/// Records calls of `B`'s operations. The expression before them lists the outputs of each.
macro_rules! cases {
    ($sheet:ident, $outputs:expr => $($operation:ident($($argument:expr),*);)+) => {$(
        $sheet.record(stringify!($operation), stringify!($($argument),*), &|| {
            $crate::runners::operations::sheet::apply(B::$operation($($argument),*), $outputs)
        });
    )+};
}
pub(super) use cases;

impl<'a, B: Backend> Sheet<'a, B> {
    pub(super) fn new(device: &'a B::Device, left_out: &'a [String]) -> Self {
        let dtypes = device.defaults();
        Self { device, dtypes, subject: dtypes.bool_dtype.into(), left_out, entries: Vec::new() }
    }

    pub(super) fn record(
        &mut self,
        operation: &str,
        arguments: &str,
        run: &dyn Fn() -> Vec<Output<B>>,
    ) {
        if self.left_out.iter().any(|name| name == operation) {
            return;
        }
        let outputs = catch_unwind(AssertUnwindSafe(|| run().into_iter().map(read).collect()));
        let outputs = outputs.unwrap_or_else(|_| Err("it panicked".to_owned()));
        let call = format!("{operation}({arguments}) on {}", self.subject.name());
        self.entries.push(Entry { call, outputs });
    }

    pub(super) fn operands(&self) -> Operands<'a, B> {
        Operands { device: self.device, dtypes: self.dtypes }
    }
}

fn read<B: Backend>(output: Output<B>) -> Result<TensorData, String> {
    let data = match output {
        Output::Float(tensor) => read_sync(B::float_into_data(tensor)),
        Output::Int(tensor) => read_sync(B::int_into_data(tensor)),
        // Flex labels the bools that it has selected as bytes.
        Output::Bool(tensor) => {
            read_sync(B::bool_into_data(tensor)).map(TensorData::convert::<bool>)
        }
    };
    data.map_err(|error| error.to_string())
}

/// Gives a closure in a macro the type of its argument.
pub(super) fn apply<T, U>(value: T, function: impl FnOnce(T) -> U) -> U {
    function(value)
}

pub(super) fn float<B: Backend>(tensor: FloatTensor<B>) -> Vec<Output<B>> {
    vec![Output::Float(tensor)]
}

pub(super) fn int<B: Backend>(tensor: IntTensor<B>) -> Vec<Output<B>> {
    vec![Output::Int(tensor)]
}

pub(super) fn boolean<B: Backend>(tensor: BoolTensor<B>) -> Vec<Output<B>> {
    vec![Output::Bool(tensor)]
}

/// Makes the inputs of cases.
pub(super) struct Operands<'a, B: Backend> {
    device: &'a B::Device,
    dtypes: DeviceSettings,
}

impl<B: Backend> Operands<'_, B> {
    /// Values between -2 and 2 that every float dtype holds exactly. None is zero or halfway between
    /// integers, and any 61 in a row differ, so that no result depends on how ties are broken.
    pub(super) fn floats(&self, shape: &[usize], seed: usize) -> FloatTensor<B> {
        self.mapped_floats(shape, seed, |value| value)
    }

    pub(super) fn mapped_floats(
        &self,
        shape: &[usize],
        seed: usize,
        map: fn(f32) -> f32,
    ) -> FloatTensor<B> {
        let value = |index: usize| ((index * 37 + seed * 11) % 61 * 2) as f32 / 32.0 - 59.0 / 32.0;
        let values = (0..shape.iter().product()).map(value).map(map).collect();
        let data = TensorData::new::<f32, _>(values, shape.to_vec());
        B::float_from_data(data.convert_dtype(self.dtypes.float_dtype.into()), self.device)
    }

    pub(super) fn ints(&self, shape: &[usize], values: &[i64]) -> IntTensor<B> {
        let data = TensorData::new(values.to_vec(), shape.to_vec());
        B::int_from_data(data.convert_dtype(self.dtypes.int_dtype.into()), self.device)
    }

    /// Integers of the device's own dtype, which is the one that every backend takes as indices.
    pub(super) fn indices(&self, shape: &[usize], values: &[i64]) -> IntTensor<B> {
        Self { device: self.device, dtypes: self.device.defaults() }.ints(shape, values)
    }

    /// Element `i` is bit `i` of `bits`.
    pub(super) fn bools(&self, shape: &[usize], bits: u64) -> BoolTensor<B> {
        let values = (0..shape.iter().product()).map(|bit: usize| bits >> bit & 1 == 1).collect();
        let data = TensorData::new::<bool, _>(values, shape.to_vec());
        B::bool_from_data(data.convert_dtype(self.dtypes.bool_dtype.into()), self.device)
    }
}
