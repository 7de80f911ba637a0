//! A small network that learns a wave. It is plain Burn, and knows nothing of the router.

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;

pub(crate) const STEPS: usize = 60;
const SAMPLES: usize = 32;
const WIDTHS: [usize; 4] = [1, 16, 16, 1];

#[derive(Module, Debug)]
struct Model {
    layers: Vec<Linear>,
}

impl Model {
    fn new(devices: &[Device; 3]) -> Self {
        let layer = |(index, device): (usize, &Device)| {
            let (inputs, outputs) = (WIDTHS[index], WIDTHS[index + 1]);
            // Not random, so that every placement starts from the same weights.
            let weight =
                (ramp([inputs, outputs], device).square() * 1e3).sin() / (inputs as f32).sqrt();
            let bias = Param::from_tensor(ramp([outputs], device));
            Linear { weight: Param::from_tensor(weight), bias: Some(bias) }
        };
        Self { layers: devices.iter().enumerate().map(layer).collect() }
    }

    /// The activations follow the layers from device to device, and the gradients come back.
    fn forward(&self, inputs: Tensor<2>) -> Tensor<2> {
        self.layers.iter().fold(inputs, |activations, layer| {
            layer.forward(activations.to_device(&layer.weight.device())).tanh()
        })
    }
}

pub(crate) struct Outcome {
    pub(crate) losses: Vec<f32>,
    weights: Vec<f32>,
}

impl Outcome {
    /// NaN if any value is.
    pub(crate) fn largest_difference(&self, other: &Self) -> f32 {
        let [own, other] =
            [self, other].map(|outcome| outcome.losses.iter().chain(&outcome.weights));
        own.zip(other).map(|(own, other)| (own - other).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
    }
}

/// Trains the model with one layer on each of `devices`.
pub(crate) fn train(devices: [&Device; 3]) -> Outcome {
    let devices = devices.map(|device| device.clone().autodiff());
    let (mut model, mut optimizer) = (Model::new(&devices), AdamConfig::new().init());
    let inputs = ramp([SAMPLES, 1], &devices[0]) * 3.0;
    let targets = (inputs.clone().sin() * 0.8).to_device(&devices[2]);

    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let loss = (model.forward(inputs.clone()) - targets.clone()).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.01, model, gradients);
        losses.push(loss.into_scalar());
    }
    let read = |layer: &Linear| layer.weight.val().into_data().iter().collect::<Vec<f32>>();
    Outcome { losses, weights: model.layers.iter().flat_map(read).collect() }
}

/// Evenly spaced values between -1 and 1.
fn ramp<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    let count: usize = shape.iter().product();
    let values = (0..count).map(|index| (2 * index + 1) as f32 / count as f32 - 1.0).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), device)
}
