use burn::module::Module;
use burn::nn::RotaryEncoding;
use burn::tensor::Tensor;

use super::Plan;
use crate::floats::widened;

/// Burn's `RotaryEncoding` for this rank's [tokens](Plan::own_tokens). It computes in at least `f32`.
#[derive(Module, Debug)]
pub struct Rotary {
    /// Its table has the rows of this rank's positions.
    #[module(skip)]
    layer: RotaryEncoding,
}

impl Plan {
    /// Has `layer` rotate each token by its position in the whole sequence.
    pub fn rotary(&self, mut layer: RotaryEncoding) -> Rotary {
        layer.freq_complex = self.every_nth(layer.freq_complex, 0);
        Rotary { layer }
    }
}

impl Rotary {
    /// Maps queries or keys, `[.., own tokens, width]`, to the same shape.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (dtype, mut layer) = (input.dtype(), self.layer.clone());
        layer.freq_complex = layer.freq_complex.without_autodiff().to_device(&input.device());
        layer.forward(widened(input)).cast(dtype)
    }
}
