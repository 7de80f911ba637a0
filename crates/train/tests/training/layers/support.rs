//! Tensors whose values all differ, and comparisons up to float rounding.

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::Gradients;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;

use crate::fixture::{assert_close, device, values};

/// Runs `test` on 2, 3 and 4 ranks.
pub(super) fn on_each_size(test: impl Fn(ProcessGroup) + Sync) {
    for ranks in 2..=4 {
        on_threads(ranks, &test);
    }
}

/// Values from -1 to 1 with no pattern.
pub(super) fn noise<const D: usize>(seed: usize, shape: [usize; D]) -> Tensor<D> {
    let value = |index: usize| ((index + 97 * seed + 1) as f64).powf(1.5).sin() as f32;
    let values = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new(values, shape), &device())
}

pub(super) fn leaf<const D: usize>(seed: usize, shape: [usize; D]) -> Tensor<D> {
    noise(seed, shape).require_grad()
}

/// A loss whose gradient differs for each value of `tensor`, and for each `seed`.
pub(super) fn probe<const D: usize>(seed: usize, tensor: Tensor<D>) -> Tensor<1> {
    match tensor.dims().contains(&0) {
        true => Tensor::zeros([1], &device()),
        false => (noise(50 + seed, tensor.dims()) * tensor).sum(),
    }
}

/// `model` with [`noise`] for weights: ranks on threads share Burn's generator.
pub(super) fn with_noise<M: Module>(model: M) -> M {
    struct Fill(usize);

    impl ModuleMapper for Fill {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            Param::from_tensor(noise(self.0, param.lazy_shape().dims()) / 2.0)
        }
    }

    model.map(&mut Fill(100))
}

/// `model` with its gradients in place of its weights.
pub(super) fn gradients_of<M: Module>(model: &M, gradients: &Gradients) -> M {
    struct Swap<'a>(&'a Gradients);

    impl ModuleMapper for Swap<'_> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| weight.grad(self.0).unwrap().autodiff())
        }
    }

    model.clone().map(&mut Swap(gradients))
}

#[track_caller]
pub(super) fn assert_near<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) {
    assert_eq!(actual.dims(), expected.dims());
    let [actual, expected] = [actual, expected].map(|it| it.into_data().iter().collect::<Vec<_>>());
    assert_rounded(&actual, &expected);
}

#[track_caller]
pub(super) fn assert_weights_near(actual: &impl Module, expected: &impl Module) {
    assert_rounded(&values(actual), &values(expected));
}

#[track_caller]
fn assert_rounded(actual: &[f64], expected: &[f64]) {
    let largest = expected.iter().fold(1.0, |largest: f64, value| largest.max(value.abs()));
    assert_close(actual, expected, 2e-6 * largest);
}

#[track_caller]
pub(super) fn assert_fails<T>(result: CommResult<T>, kind: ErrorKind, words: &str) -> CommError {
    let Err(error) = result else { panic!("no error with {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
