//! Burn's own `all_reduce` and `ddp` strategy.

use std::sync::Barrier;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::Linear;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Tolerance;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation, all_reduce};
use burn::train::metric::LossMetric;
use burn::train::{
    ExecutionStrategy, InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput,
    TrainStep, TrainingStrategy,
};
use burnring_gateway::Gateway;
use burnring_testkit::on_processes;

use crate::support::{drive, error_of, failed, linear, values};

#[test]
fn all_reduce_works_across_processes() {
    on_processes(3, |group| {
        drive(&group, |gateway| {
            let devices = gateway.devices();
            sums_stay_behind_the_gateway(gateway);
            a_subset_has_its_own_mean(&[devices[2].clone(), devices[0].clone()]);
            a_late_part_is_fetched(devices);
            an_errored_part_errors_every_result(devices);
        });
    });
}

fn reduce(parts: Vec<Tensor<1>>, op: ReduceOperation) -> Vec<Tensor<1>> {
    let devices: Vec<Device> = parts.iter().map(Tensor::device).collect();
    parts.into_iter().map(|part| all_reduce(part, op, devices.clone()).resolve()).collect()
}

fn sums_stay_behind_the_gateway(gateway: &Gateway) {
    let part = |(device, value)| Tensor::full([100_000], value, device);
    let parts = std::iter::zip(gateway.devices(), [1.0, 10.0, 100.0]).map(part).collect();

    // Nothing flushes the other devices before the first is read.
    for sum in reduce(parts, ReduceOperation::Sum) {
        assert!(sum.equal_elem(111.0).all().into_scalar::<bool>());
    }
    assert_eq!(gateway.bytes_passed(), 3);
}

fn a_subset_has_its_own_mean([first, second]: &[Device; 2]) {
    let parts =
        vec![Tensor::from_floats([1.0, 2.0], first), Tensor::from_floats([3.0, 8.0], second)];
    for mean in reduce(parts, ReduceOperation::Mean) {
        assert_eq!(mean.into_data(), TensorData::from([2.0_f32, 5.0]));
    }
}

/// The last part is given while other threads already wait, and its device is never read.
fn a_late_part_is_fetched(devices: &[Device]) {
    let sum = |device| {
        all_reduce(Tensor::<1>::ones([1], device), ReduceOperation::Sum, devices.to_vec()).resolve()
    };
    std::thread::scope(|scope| {
        let synced = scope.spawn(|| (sum(&devices[0]), devices[0].sync().unwrap()).0);
        let read = scope.spawn(|| sum(&devices[1]).into_scalar::<f32>());
        std::thread::sleep(std::time::Duration::from_millis(200));
        let _unread = sum(&devices[2]);
        assert_eq!(read.join().unwrap(), 3.0);
        assert_eq!(synced.join().unwrap().into_scalar::<f32>(), 3.0);
    });
}

fn an_errored_part_errors_every_result(devices: &[Device]) {
    let mut parts: Vec<_> = devices.iter().map(|device| Tensor::ones([2], device)).collect();
    parts[1] = failed(&devices[1]);
    for sum in reduce(parts, ReduceOperation::Sum) {
        let error = error_of(sum);
        assert!(error.contains("77") && error.contains("on rank 1"), "{error}");
    }
}

const WIDTH: usize = 4;
const HIDDEN: usize = 512;
const BATCH: usize = 2;
/// The samples of each of three devices.
const SHARE: usize = 3 * BATCH;
const EPOCHS: usize = 2;
const RATE: f64 = 0.002;

#[test]
fn the_ddp_strategy_learns_what_one_device_does() {
    on_processes(3, |group| {
        drive(&group, |gateway| {
            let learned = learn(gateway.devices().iter().cloned().map(Device::autodiff).collect());
            let bytes_passed = gateway.bytes_passed() as usize;

            let (start, expected) = (Net::new(&Device::flex()).weights(), learn_on_one_device());
            learned.weights().assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-5));
            let changes = std::iter::zip(start.iter::<f32>(), expected.iter::<f32>());
            assert!(
                changes.filter(|(before, after)| (before - after).abs() > 1e-3).count() > HIDDEN
            );
            // The model went in once. Had one more copy of it or its gradients passed, this would fail.
            let model_bytes = 4 * learned.num_params();
            assert!((model_bytes..model_bytes * 3 / 2).contains(&bytes_passed), "{bytes_passed}");
        });
    });
}

fn learn(devices: Vec<Device>) -> Net {
    let folder = tempfile::tempdir().unwrap();
    let loader = |count| {
        let samples = InMemDataset::new((0..count).collect());
        DataLoaderBuilder::new(Samples).batch_size(BATCH).build(samples)
    };
    let learner = Learner::new(Net::new(&devices[0]), SgdConfig::new().init(), RATE);
    let ddp =
        ExecutionStrategy::ddp(devices, DistributedConfig { all_reduce_op: ReduceOperation::Mean });
    let result = SupervisedTraining::new(folder.path(), loader(3 * SHARE), loader(BATCH))
        .with_training_strategy(TrainingStrategy::Default(ddp))
        .with_application_logger(None)
        .metric_train_numeric(LossMetric::new())
        .metric_valid_numeric(LossMetric::new())
        .num_epochs(EPOCHS)
        .launch(learner);
    assert!(result.error.is_none(), "{:?}", result.error);
    result.model
}

fn learn_on_one_device() -> TensorData {
    let device = Device::flex().autodiff();
    let (mut net, mut optimizer) = (Net::new(&device), SgdConfig::new().init());
    for first in (0..EPOCHS).flat_map(|_| (0..SHARE).step_by(BATCH)) {
        let batch = |share| (share * SHARE + first..).take(BATCH);
        let samples = Samples.batch((0..3).flat_map(batch).collect(), &device);
        let grads = GradientsParams::from_grads(net.forward(samples).loss.backward(), &net);
        net = optimizer.step(RATE, net, grads);
    }
    net.weights()
}

#[derive(Module, Debug)]
struct Net {
    hidden: Linear,
    output: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self { hidden: linear(WIDTH, HIDDEN, 0, device), output: linear(HIDDEN, 1, 2, device) }
    }

    fn forward(&self, inputs: Tensor<2>) -> RegressionOutput {
        let targets = inputs.clone().sum_dim(1);
        let output = self.output.forward(self.hidden.forward(inputs).tanh());
        let loss = (output.clone() - targets.clone()).square().mean();
        RegressionOutput::new(loss, output, targets)
    }

    fn weights(&self) -> TensorData {
        let rows = vec![self.hidden.weight.val(), self.output.weight.val().transpose()];
        Tensor::cat(rows, 0).into_data()
    }
}

impl TrainStep for Net {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, inputs: Tensor<2>) -> TrainOutput<RegressionOutput> {
        // Burn's `ddp` hangs if one device begins its next backward before another has left this one.
        static END_OF_BACKWARD: Barrier = Barrier::new(3);
        let output = self.forward(inputs);
        let gradients = output.loss.backward();
        END_OF_BACKWARD.wait();
        TrainOutput::new(self, gradients, output)
    }
}

impl InferenceStep for Net {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, inputs: Tensor<2>) -> RegressionOutput {
        self.forward(inputs)
    }
}

struct Samples;

impl Batcher<usize, Tensor<2>> for Samples {
    fn batch(&self, samples: Vec<usize>, device: &Device) -> Tensor<2> {
        Tensor::cat(
            samples.iter().map(|sample| values([1, WIDTH], 10 + sample, device)).collect(),
            0,
        )
    }
}
