//! Ring attention against dense attention.

use burn::nn::attention::MultiHeadAttentionConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use burnring_core::ErrorKind::{InvalidCall, Mismatch};
use burnring_testkit::{on_processes, on_threads};
use burnring_train::parallel::{RingAttention, differentiate};

use super::support::*;
use crate::fixture::{assert_close, device};

fn dense([query, key, value]: [Tensor<4>; 3], is_causal: bool) -> Tensor<4> {
    let [.., len, width] = query.dims();
    let mut scores = query.matmul(key.transpose()) / (width as f64).sqrt();
    if is_causal {
        let at = Tensor::<1, Int>::arange(0..len as i64, &device());
        let is_later = at.clone().reshape([1, 1, 1, len]).greater(at.reshape([1, 1, len, 1]));
        scores = scores.mask_fill(is_later, f32::NEG_INFINITY);
    }
    softmax(scores, 3).matmul(value)
}

/// The output and the three gradients on this rank, each with what dense attention has there.
fn compare(
    ring: &RingAttention,
    is_causal: bool,
    whole: [Tensor<4>; 3],
    dtype: DType,
) -> Vec<(Tensor<4>, Tensor<4>)> {
    let own = |all: Tensor<4>| {
        let positions = Tensor::from_data(&ring.positions(all.dims()[2])[..], &all.device());
        all.select(2, positions).without_autodiff()
    };
    let whole = whole.map(|it| it.cast(dtype).cast(DType::F32).detach().require_grad());
    let expected = dense(whole.clone(), is_causal);
    let seed = noise(9, expected.dims());
    let expected_gradients = (expected.clone() * seed.clone()).sum().backward();

    let inputs = whole.clone().map(|it| own(it).cast(dtype).autodiff().require_grad());
    let mut pairs = Vec::new();
    let (_, gradients) = differentiate(|| {
        let [query, key, value] = inputs.clone();
        let output = ring.clone().causal(is_causal).forward(query, key, value)?;
        pairs.push((output.clone(), own(expected)));
        Ok((output.cast(DType::F32) * own(seed)).sum())
    })
    .unwrap();
    for (input, whole) in inputs.iter().zip(whole) {
        pairs
            .push((input.grad(&gradients).unwrap(), own(whole.grad(&expected_gradients).unwrap())));
    }
    pairs
}

#[track_caller]
fn check(ring: &RingAttention, is_causal: bool, whole: [Tensor<4>; 3]) {
    for (actual, expected) in compare(ring, is_causal, whole, DType::F32) {
        assert_near(actual, expected);
    }
}

fn inputs(queries: usize, keys: usize) -> [Tensor<4>; 3] {
    [noise(0, [2, 3, queries, 4]) * 3.0, noise(1, [2, 3, keys, 4]), noise(2, [2, 3, keys, 5])]
}

#[test]
fn outputs_and_gradients_are_those_of_dense_attention() {
    for ranks in 1..=4 {
        on_threads(ranks, |group| {
            let ring = RingAttention::new(group);
            for (len, tile) in [(ranks, 256), (12, 256), (13, 2), (11, 3)] {
                check(&ring.clone().tile(tile), true, inputs(len, len));
                check(&ring.clone().tile(tile), false, inputs(len, len));
            }
            check(&ring.tile(2), false, inputs(5, 9));
        });
    }
}

#[test]
fn it_works_between_processes() {
    on_processes(3, |group| check(&RingAttention::new(group).tile(2), true, inputs(10, 10)));
}

/// Whole numbers make the scores exact, so that any difference is the softmax's own.
#[test]
fn large_scores_of_either_sign_lose_no_digits() {
    on_each_size(|group| {
        let ring = RingAttention::new(group).tile(2);
        for offset in [80_000.0, -80_000.0] {
            let [query, key, value] = inputs(9, 9);
            let last =
                |it: Tensor<4>, value: f32| (it * 2.0).round().slice_fill(s![.., .., .., 3], value);
            let inputs = [last(query, 1.0), last(key, offset), value];
            let mut pairs = compare(&ring, true, inputs, DType::F32);
            // The gradient of the queries' last feature is a difference of multiples of the offset.
            let (actual, expected) = pairs.remove(1);
            assert!(actual.clone().is_finite().all().into_scalar::<bool>());
            pairs.push((actual.narrow(3, 0, 3), expected.narrow(3, 0, 3)));
            pairs.into_iter().for_each(|(actual, expected)| assert_near(actual, expected));
        }

        // Here one key outweighs the rest by far, and may be a hidden one.
        let [query, key, value] = inputs(9, 9);
        let inputs = [query.round() * 64.0, (key * 8.0).round() * 64.0, value];
        let pairs = compare(&ring, true, inputs, DType::F32);
        assert!(pairs.iter().all(|it| it.0.clone().is_finite().all().into_scalar::<bool>()));
        [0, 3].into_iter().for_each(|it| assert_near(pairs[it].0.clone(), pairs[it].1.clone()));
    });
}

#[test]
fn half_floats_are_summed_in_full_floats() {
    on_threads(3, |group| {
        let ring = RingAttention::new(group).tile(2);
        for (actual, expected) in compare(&ring, true, inputs(10, 10), DType::F16) {
            assert_eq!(actual.dtype(), DType::F16);
            let largest = expected.clone().abs().max().into_scalar::<f64>();
            let [actual, expected] =
                [actual, expected].map(|it| it.into_data().iter().collect::<Vec<f64>>());
            // One rounding of the seed, and one of the result.
            assert_close(&actual, &expected, largest / 1024.0);
        }
    });
}

#[test]
fn every_position_has_one_rank_and_causal_work_is_even() {
    let held = on_threads(4, |group| RingAttention::new(group).positions(1001));
    let work: Vec<usize> = held.iter().map(|own| own.iter().map(|at| at + 1).sum()).collect();
    assert!(work.iter().all(|own| own.abs_diff(work[0]) < work[0] / 100), "{work:?}");

    let mut all = held.concat();
    all.sort();
    assert_eq!(all, (0..1001).collect::<Vec<_>>());
}

#[test]
fn all_ranks_refuse_inputs_that_do_not_fit_and_can_go_on() {
    on_threads(3, |group| {
        let (is_odd, ring) = (group.rank() == 2, RingAttention::new(group).causal(true));
        let run = |ring: &RingAttention, [query, key, value]: [Tensor<4>; 3]| {
            ring.forward(query, key, value)
        };
        let on_odd = |odd: [Tensor<4>; 3]| run(&ring, if is_odd { odd } else { inputs(2, 2) });

        assert_fails(on_odd(inputs(3, 3)), InvalidCall, "`positions(7)` gives them [3, 2, 2]");
        assert_fails(on_odd(inputs(2, 1)), InvalidCall, "on rank 2, causal attention needs a key");
        let empty = [0, 1, 2].map(|seed| noise(seed, [2, 3, 0, 4]));
        assert_fails(on_odd(empty), InvalidCall, "on rank 2, every rank needs at least one token");
        let tracked = inputs(2, 2).map(Tensor::require_grad);
        assert_fails(on_odd(tracked), Mismatch, "with gradients");
        assert_fails(run(&ring.clone().causal(is_odd), inputs(2, 2)), Mismatch, "2 for causal");
        assert_fails(run(&ring.clone().tile(0), inputs(2, 2)), InvalidCall, "a tile needs");
        let layer = MultiHeadAttentionConfig::new(4, 2).init(&device());
        assert_fails(ring.attend(&layer, noise(0, [1, 2, 4])), InvalidCall, "with_dropout(0.0)");

        check(&ring, true, inputs(7, 7));
    });
}
