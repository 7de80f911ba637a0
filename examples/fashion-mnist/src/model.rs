//! The network. Nothing in it knows of ranks.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use crate::data::{Batch, CLASSES, SIDE};

const CHANNELS: [usize; 2] = [16, 32];

#[derive(Module, Debug)]
pub(crate) struct Network {
    stages: [Stage; 2],
    head: Linear,
}

/// Halves the picture's sides. A stride does that at a quarter of the cost of pooling.
#[derive(Module, Debug)]
struct Stage {
    convolution: Conv2d,
    norm: BatchNorm,
}

impl Network {
    pub(crate) fn new(device: &Device) -> Self {
        let stage = |channels: [usize; 2], kernel: usize| Stage {
            convolution: Conv2dConfig::new(channels, [kernel; 2])
                .with_stride([2, 2])
                .with_padding(PaddingConfig2d::Explicit(
                    kernel / 2,
                    kernel / 2,
                    kernel / 2,
                    kernel / 2,
                ))
                .with_bias(false)
                .init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        };
        Self {
            stages: [stage([1, CHANNELS[0]], 5), stage(CHANNELS, 3)],
            head: LinearConfig::new(CHANNELS[1] * (SIDE / 4).pow(2), CLASSES).init(device),
        }
    }

    fn classify(&self, Batch { pixels, classes }: Batch) -> ClassificationOutput {
        let features = self.stages.iter().fold(pixels, |features, stage| {
            relu(stage.norm.forward(stage.convolution.forward(features)))
        });
        let logits = self.head.forward(features.flatten::<2>(1, 3));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), classes.clone()), logits, classes)
    }
}

impl TrainStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}
