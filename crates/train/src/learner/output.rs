//! The outputs of steps, on their way to the metrics on rank 0.

use burn::Tensor;
use burn::tensor::{Device, TensorData};
use burn::train::{
    ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The `Output` of a `TrainStep` or an `InferenceStep` that can travel to rank 0, where the metrics
/// are. Burn's own outputs are portable already.
///
/// Those are `ClassificationOutput`, `MultiLabelClassificationOutput`, `RegressionOutput` and
/// `SequenceOutput`.
///
/// It travels after every batch, so a type of your own that holds only what your metrics read is
/// cheaper than one with the logits of a large vocabulary.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::learner::PortableOutput;
/// struct Scores {
///     loss: Tensor<1>,
///     correct: Tensor<1, Int>,
/// }
///
/// impl PortableOutput for Scores {
///     type Data = [TensorData; 2];
///
///     fn into_data(self) -> Self::Data {
///         [self.loss.into_data(), self.correct.into_data()]
///     }
///
///     fn from_data([loss, correct]: Self::Data, device: &Device) -> Self {
///         let loss = Tensor::from_data(loss, device);
///         Self { loss, correct: Tensor::from_data(correct, device) }
///     }
/// }
/// ```
pub trait PortableOutput {
    /// The output in host memory.
    type Data: Serialize + DeserializeOwned;

    /// Reads the output from its device.
    fn into_data(self) -> Self::Data;

    /// Makes the output again, on `device`.
    fn from_data(data: Self::Data, device: &Device) -> Self;
}

macro_rules! with_loss_output_and_targets {
    ($($output:ty),*) => {$(
        impl PortableOutput for $output {
            type Data = [TensorData; 3];

            fn into_data(self) -> Self::Data {
                [self.loss.into_data(), self.output.into_data(), self.targets.into_data()]
            }

            fn from_data([loss, output, targets]: Self::Data, device: &Device) -> Self {
                Self {
                    loss: Tensor::from_data(loss, device),
                    output: Tensor::from_data(output, device),
                    targets: Tensor::from_data(targets, device),
                }
            }
        }
    )*};
}

with_loss_output_and_targets!(
    ClassificationOutput,
    MultiLabelClassificationOutput,
    RegressionOutput
);

impl PortableOutput for SequenceOutput {
    type Data = ([TensorData; 3], Option<TensorData>);

    fn into_data(self) -> Self::Data {
        let always = [self.loss.into_data(), self.logits.into_data(), self.targets.into_data()];
        (always, self.predictions.map(Tensor::into_data))
    }

    fn from_data(([loss, logits, targets], predictions): Self::Data, device: &Device) -> Self {
        Self {
            loss: Tensor::from_data(loss, device),
            logits: Tensor::from_data(logits, device),
            predictions: predictions.map(|data| Tensor::from_data(data, device)),
            targets: Tensor::from_data(targets, device),
        }
    }
}

impl PortableOutput for () {
    type Data = ();

    fn into_data(self) {}

    fn from_data((): (), _: &Device) {}
}
