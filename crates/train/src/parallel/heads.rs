//! What all kinds of attention do with their heads.

use burn::nn::Dropout;
use burn::tensor::activation::{quiet_softmax, softmax};
use burn::tensor::{Bool, Device, Tensor};

use crate::floats::widened;

pub(super) const NOT_FOR_RING: &str =
    "the layer has dropout or a quiet softmax. Build it `with_dropout(0.0)`";

/// How much each query takes of each key. The softmax is in at least `f32`.
pub(crate) fn attention_weights(
    [query, key]: [Tensor<4>; 2],
    masks: Vec<Tensor<4, Bool>>,
    min_float: f64,
    is_quiet: bool,
) -> Tensor<4> {
    let (dtype, divisor) = (query.dtype(), (query.dims()[3] as f32).sqrt());
    let scores = widened(query.matmul(key.transpose())) / divisor;
    let scores = masks.into_iter().fold(scores, |scores, mask| scores.mask_fill(mask, min_float));
    if is_quiet { quiet_softmax(scores, 3) } else { softmax(scores, 3) }.cast(dtype)
}

/// Whether Burn's `dropout` would change a tensor on `device`.
pub(super) fn drops_out(dropout: &Dropout, device: &Device) -> bool {
    dropout.training.is_enabled() && device.is_autodiff() && dropout.prob > 0.0
}

/// From `[batch, tokens, heads * width]` to `[batch, heads, tokens, width]`.
pub(crate) fn by_head(tensor: Tensor<3>, width: usize) -> Tensor<4> {
    let [batch, tokens, features] = tensor.dims();
    tensor.reshape([batch, tokens, features / width, width]).swap_dims(1, 2)
}

/// The inverse of [`by_head`].
pub(crate) fn by_token(tensor: Tensor<4>) -> Tensor<3> {
    let [batch, heads, tokens, width] = tensor.dims();
    tensor.swap_dims(1, 2).reshape([batch, tokens, heads * width])
}
