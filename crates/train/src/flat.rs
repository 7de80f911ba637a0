//! Many flat tensors as one, so that one collective or one read of the device serves them all.

use burn::Tensor;
use burn::tensor::DType;
use burnring_group::Payload;
use burnring_ir::TensorError;

/// How many values a [run](runs) has at most. It bounds the memory of the copy.
const MAX_JOINED: usize = 4 << 20;

/// A flat tensor, and a factor that can wait for the copy that is made anyway.
#[derive(Clone, Debug)]
pub(crate) struct Weighted {
    pub(crate) tensor: Tensor<1>,
    pub(crate) weight: f64,
}

impl Weighted {
    pub(crate) fn plus(self, other: Self) -> Self {
        match self.weight == other.weight {
            true => Self { tensor: self.tensor + other.tensor, ..self },
            false => Self { tensor: self.value() + other.value(), weight: 1.0 },
        }
    }

    pub(crate) fn value(self) -> Tensor<1> {
        if self.weight == 1.0 { self.tensor } else { self.tensor.mul_scalar(self.weight) }
    }
}

/// The sum of those that are there.
pub(crate) fn plus(sum: Option<Tensor<1>>, term: Option<Tensor<1>>) -> Option<Tensor<1>> {
    sum.into_iter().chain(term).reduce(Tensor::add)
}

/// A type that holds the values of all `dtypes` exactly.
pub(crate) fn common_type(dtypes: impl Iterator<Item = DType>) -> DType {
    let wider = |a, b| match (a, b) {
        _ if a == b => a,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    };
    dtypes.reduce(wider).unwrap_or(DType::F32)
}

/// `parts` end to end, on the first one's device and in their [common type](common_type).
pub(crate) fn joined(parts: Vec<Tensor<1>>) -> Option<Tensor<1>> {
    let (device, dtype) = (parts.first()?.device(), common_type(parts.iter().map(Tensor::dtype)));
    Some(Tensor::cat(parts.into_iter().map(|it| it.to_device(&device).cast(dtype)).collect(), 0))
}

/// Cuts `items`, which have a type and a length each, into runs that are worth joining.
pub(crate) fn runs<T>(
    items: &[T],
    describe: impl Fn(&T) -> (DType, usize),
) -> impl Iterator<Item = &[T]> {
    let mut joined = 0;
    items.chunk_by(move |a, b| {
        let [(dtype, len), (next_dtype, next_len)] = [a, b].map(&describe);
        joined += len;
        let fits = dtype == next_dtype && joined + next_len <= MAX_JOINED;
        joined *= usize::from(fits);
        fits
    })
}

/// The values of each of the lists that `compute` returns.
pub(crate) fn read_together<const N: usize>(
    compute: impl FnOnce() -> [Vec<Tensor<1>>; N],
) -> Result<[Vec<f64>; N], TensorError> {
    TensorError::catching(|| {
        let lists = compute();
        let lens = lists.each_ref().map(|list| list.iter().map(|part| part.dims()[0]).sum());
        let data = joined(lists.concat()).map(Tensor::into_host).transpose()?;
        let mut values = data.iter().flat_map(|(data, _)| data.iter::<f64>());
        Ok(lens.map(|len| values.by_ref().take(len).collect()))
    })
}
