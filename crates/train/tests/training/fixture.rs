//! A small network, data that differs for every sample, and one-process training as the reference.
//!
//! Nothing here draws random numbers: ranks on threads share Burn's generator.

use std::ops::Range;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::module::{ModuleVisitor, Param};
use burn::nn::Linear;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_train::{DistributedSampler, Loss, Step, Trainer, TrainerOptions};

pub(crate) const WIDTH: usize = 3;
pub(crate) const RATE: f64 = 0.1;

#[derive(Module, Debug)]
pub(crate) struct Net {
    pub input: Linear,
    pub tied: Linear,
    pub branch: Linear,
    pub output: Linear,
}

/// Some samples and the way that they take through the [`Net`].
#[derive(Clone)]
pub(crate) struct Batch {
    pub samples: Range<usize>,
    pub tied_uses: usize,
    pub branch: bool,
}

impl Batch {
    pub(crate) fn of(samples: Range<usize>) -> Self {
        Self { samples, tied_uses: 1, branch: true }
    }

    /// Batches of unequal size, one for each of three ranks.
    pub(crate) fn for_ranks(step: usize) -> [Self; 3] {
        [0..1, 1..6, 6..8].map(|part| Self::of(8 * step + part.start..8 * step + part.end))
    }
}

impl Net {
    pub(crate) fn new(seed: usize) -> Self {
        let [input, tied, branch, output] = [0, 1, 2, 3].map(|index| layer(4 * seed + index));
        Self { input, tied, branch, output }
    }

    /// The loss of each sample.
    pub(crate) fn terms(&self, batch: Batch) -> Tensor<1> {
        let mut hidden = self.input.forward(rows(batch.samples.clone())).tanh();
        for _ in 0..batch.tied_uses {
            hidden = self.tied.forward(hidden).tanh();
        }
        if batch.branch {
            hidden = hidden.clone() + self.branch.forward(hidden);
        }
        squared_errors(self.output.forward(hidden), batch.samples)
    }
}

/// A sampler of the numbers below `len`, of which [`UNREADABLE`] fails to load.
pub(crate) fn numbers(len: usize, global_batch: usize) -> DistributedSampler<Vec<usize>> {
    DistributedSampler::new(Numbers(len), AsIs, &device(), global_batch)
}

pub(crate) struct Numbers(pub(crate) usize);

impl Dataset<usize> for Numbers {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        assert!(index < self.0);
        let unreadable = || DatasetError::new(std::io::Error::other("unreadable"));
        (index != UNREADABLE).then_some(index).ok_or_else(unreadable)
    }

    fn len(&self) -> usize {
        self.0
    }
}

pub(crate) struct AsIs;

impl Batcher<usize, Vec<usize>> for AsIs {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

pub(crate) const UNREADABLE: usize = 25;

/// The loss of a batch of [`numbers`].
pub(crate) fn loss_of_numbers(net: &Net, samples: Vec<usize>) -> Loss {
    let terms = samples.into_iter().map(|sample| net.terms(Batch::of(sample..sample + 1)));
    loss(Tensor::cat(terms.collect(), 0))
}

pub(crate) fn device() -> Device {
    Device::flex().autodiff()
}

/// One row for each sample, with values that no other row has.
pub(crate) fn rows(samples: Range<usize>) -> Tensor<2> {
    let values = (samples.start * WIDTH..samples.end * WIDTH).map(|i| (1.7 * i as f32 + 1.0).sin());
    Tensor::from_data(TensorData::new(values.collect(), [samples.len(), WIDTH]), &device())
}

pub(crate) fn layer(seed: usize) -> Linear {
    let start = 1000 + 10 * seed;
    let weight = Param::from_tensor(rows(start..start + WIDTH));
    let bias = Param::from_tensor(rows(start + 5..start + 6).reshape([WIDTH]));
    Linear { weight, bias: Some(bias) }
}

pub(crate) fn squared_errors(outputs: Tensor<2>, samples: Range<usize>) -> Tensor<1> {
    (outputs - rows(samples.clone()).square()).square().mean_dim(1).reshape([samples.len()])
}

pub(crate) fn sgd() -> ModuleOptimizer {
    SgdConfig::new().init()
}

/// A trainer with a bucket for each parameter, so that most leave in the middle of backward.
pub(crate) fn trainer<M: Module>(
    group: &ProcessGroup,
    model: M,
    optimizer: ModuleOptimizer,
) -> Trainer<M> {
    let options = TrainerOptions::default().bucket_bytes(1);
    Trainer::with_options(group, model, optimizer, RATE, options).unwrap()
}

/// One step on this rank's `batches`, with `terms` giving the loss of each sample.
pub(crate) fn step<M: Module, B>(
    trainer: &mut Trainer<M>,
    batches: impl IntoIterator<Item = B>,
    terms: impl Fn(&M, B) -> Tensor<1>,
) -> Option<Step> {
    let forward = |model: &M, batch| loss(terms(model, batch));
    trainer.step_on(batches.into_iter().map(Handle::Existing), forward).unwrap()
}

pub(crate) fn loss(terms: Tensor<1>) -> Loss {
    let [samples] = terms.dims();
    Loss::mean(terms, samples)
}

/// Plain Burn, with the batches of all ranks in one process.
pub(crate) struct Reference<M> {
    pub model: M,
    pub optimizer: ModuleOptimizer,
}

impl<M: Module> Reference<M> {
    /// Takes one step and returns its loss.
    pub(crate) fn step<B>(
        &mut self,
        batches: impl IntoIterator<Item = B>,
        terms: impl Fn(&M, B) -> Tensor<1>,
    ) -> f64 {
        let terms = batches.into_iter().map(|batch| terms(&self.model, batch));
        let loss = Tensor::cat(terms.collect(), 0).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &self.model);
        self.model = self.optimizer.step(RATE, self.model.clone(), gradients);
        loss.into_scalar()
    }
}

/// The gradients of `loss`, and if there is a `limit`, their norm before they were clipped to it.
pub(crate) fn clipped_gradients(
    model: &impl Module,
    loss: impl Fn() -> Tensor<1>,
    limit: Option<f64>,
) -> (GradientsParams, Option<f64>) {
    struct Squares(GradientsParams, f64);

    impl ModuleVisitor for Squares {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let values = self.0.remove::<D>(param.id).map(Tensor::into_data);
            self.1 += values.map_or(0.0, |it| it.iter::<f64>().map(|value| value * value).sum());
        }
    }

    let gradients = |scale: f64| GradientsParams::from_grads((loss() * scale).backward(), model);
    let Some(limit) = limit else { return (gradients(1.0), None) };
    let mut squares = Squares(gradients(1.0), 0.0);
    model.visit(&mut squares);
    let norm = squares.1.sqrt();
    assert!(norm > limit, "a norm of {norm} would not be clipped");
    (gradients(limit / norm), Some(norm))
}

/// All floats of a model, in one list.
pub(crate) fn values(model: &impl Module) -> Vec<f64> {
    struct Values(Vec<f64>);

    impl ModuleVisitor for Values {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.val().dequantize().into_data().iter::<f64>());
        }
    }

    let mut values = Values(Vec::new());
    model.valid().visit(&mut values);
    values.0
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "value {index}: {actual}, not {expected}");
    }
}

/// Checks that all ranks hold the same bits, and the values of `expected` up to rounding.
#[track_caller]
pub(crate) fn assert_matches<M: Module>(group: &ProcessGroup, trainer: &Trainer<M>, expected: &M) {
    assert_close(&values(trainer.model()), &values(expected), 2e-6);
    assert_same_bits(group, trainer);
}

#[track_caller]
pub(crate) fn assert_same_bits<M: Module>(group: &ProcessGroup, trainer: &Trainer<M>) {
    let digests = group.all_gather_object(&trainer.weight_digest().unwrap()).unwrap();
    assert_eq!(digests, vec![digests[0]; group.world_size()]);
}

/// Leaves a process no adapter. With wgpu compiled in, its default device then cannot be opened.
pub(crate) const NO_GPU: [(&str, &str); 2] =
    [("VK_ICD_FILENAMES", "/dev/null"), ("__EGL_VENDOR_LIBRARY_FILENAMES", "/dev/null")];

#[track_caller]
pub(crate) fn assert_says<T>(outcome: CommResult<T>, words: &[&str]) {
    let error = outcome.err().unwrap_or_else(|| panic!("no error that says {words:?}")).to_string();
    assert!(words.iter().all(|words| error.contains(words)), "{error:?} lacks one of {words:?}");
}
