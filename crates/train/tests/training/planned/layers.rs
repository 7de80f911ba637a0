//! The parts for an attention and an output layer of one's own, against the same with no plan.

use burn::module::Param;
use burn::nn;
use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::parallel::differentiate;
use burnring_train::plan::{Linear, try_forward};
use burnring_train::{Loss, Trainer, TrainerOptions};

use super::model::init;
use crate::fixture::*;

const HEADS: usize = 3;

/// From 3 features to `3 * factor`, or back.
fn linear(seed: usize, factor: usize, is_back: bool) -> nn::Linear {
    let weight = rows(seed..seed + WIDTH * factor);
    let weight = if is_back { weight } else { weight.reshape([WIDTH, WIDTH * factor]) };
    nn::Linear { weight: Param::from_tensor(weight), bias: None }
}

/// The loss and the norm of three steps.
fn train(group: &ProcessGroup, plan: &str) -> Vec<f64> {
    let plan = init(group, plan);
    let projections =
        [10, 20, 30].map(|seed| plan.columns_by_head(linear(seed, 2, false), HEADS).unwrap());
    let ends =
        [plan.rows_by_head(linear(40, 2, true), HEADS), plan.output_layer(linear(50, 3, false))];
    let (model, core) =
        ((projections, ends.map(Result::unwrap)), plan.attention_core().causal(true));
    let options = TrainerOptions::default().clip_norm(f64::INFINITY);
    let mut trainer = Trainer::with_plan(&plan, model, sgd(), 0.01, options).unwrap();
    let forward = |(projections, [mix, head]): &([Linear; 3], [Linear; 2]), tokens: &Tensor<3>| {
        let tokens = plan.own_tokens(tokens.clone(), 1);
        let [query, key, value] = Linear::forward_each(projections.each_ref(), tokens.clone())
            .map(|it| it.reshape([0, 0, -1, 2]).swap_dims(1, 2));
        head.forward(
            mix.forward(core.forward(query, key, value).swap_dims(1, 2).flatten(2, 3)) + tokens,
        )
    };
    let loss = |_: &_, _, output: Tensor<3>| {
        let weights = Tensor::arange(0..9, &device()).float().unsqueeze();
        Loss::mean((output.clone().sin() * weights).mean(), output.dims()[1])
    };
    let mut step = |first| {
        let batch = [Handle::Existing(rows(first..first + 7).unsqueeze())];
        let step = trainer.step_planned_on(batch, forward, loss).unwrap().unwrap();
        [step.loss, step.gradient_norm.unwrap()]
    };
    [0, 7, 14].map(&mut step).concat()
}

#[test]
fn an_attention_of_ones_own_is_split_by_heads_and_tokens() {
    let expected = &on_threads(1, |group| train(&group, "ddp"))[0];
    for (plan, ranks) in [("tensor", 2), ("tensor", 3), ("ring", 3), ("ring=2,tensor=2", 4)] {
        assert_close(&on_threads(ranks, |group| train(&group, plan))[0], expected, 1e-4);
    }
}

#[test]
fn tokens_see_no_key_before_their_start_in_any_tile_or_on_any_rank() {
    const LEN: usize = 600;
    // Documents of 7, 300 and 293 tokens, the last with a window of 40.
    let starts = (0..LEN as i64).map(|at| {
        if at < 7 {
            0
        } else if at < 307 {
            7
        } else {
            (at - 39).max(307)
        }
    });
    let starts =
        Tensor::<2, Int>::from_data(TensorData::new(starts.collect(), [1, LEN]), &device());
    let inputs = || {
        [0, 1, 2].map(|at| {
            (rows(at * LEN..(at + 1) * LEN) * 2.0).unsqueeze::<4>().detach().require_grad()
        })
    };
    let [query, key, value] = inputs();
    let keys = Tensor::<1, Int>::arange(0..LEN as i64, &device()).unsqueeze::<2>();
    let hidden = (keys - starts.clone().transpose()).lower_elem(0).bool_or(Tensor::tril_mask(
        [LEN, LEN],
        0,
        &device(),
    ));
    let scores = (query.clone().matmul(key.clone().transpose()) / 3_f64.sqrt())
        .mask_fill(hidden.unsqueeze(), -1e9);
    let gradients = softmax(scores, 3).matmul(value.clone()).sin().sum().backward();
    let expected = [query, key, value]
        .map(|it| Vec::from_iter(it.grad(&gradients).unwrap().into_data().iter::<f64>()));

    for ranks in [1, 3] {
        on_threads(ranks, |group| {
            let (plan, whole) = (init(&group, "ring"), inputs());
            let [query, key, value] = whole.clone().map(|it| plan.own_tokens(it, 2));
            let core = plan.attention_core().causal(true);
            // Only a trainer's plan may learn in a pass.
            let _trainer =
                Trainer::with_plan(&plan, layer(0), sgd(), RATE, TrainerOptions::default());
            let own = || {
                Ok(core
                    .forward_from(query, key, value, plan.own_tokens(starts.clone(), 1))
                    .sin()
                    .sum())
            };
            let (_, gradients) = differentiate(own).unwrap();
            for (input, expected) in whole.iter().zip(&expected) {
                let sum = group.all_reduce(input.grad(&gradients).unwrap(), ReduceOp::Sum).unwrap();
                assert_close(&Vec::from_iter(sum.into_data().iter()), expected, 2e-4);
            }
        });
    }
}

#[test]
fn rotary_positions_are_those_in_the_whole_sequence_and_burns_own_are_refused() {
    on_threads(3, |group| {
        let (plan, burns) =
            (init(&group, "ring"), nn::RotaryEncodingConfig::new(20, 2).init(&device()));
        let heads = rows(0..14).reshape([3, 7, 2]);
        let own = plan.rotary(burns.clone()).forward(plan.own_tokens(heads.clone(), 1));
        assert_eq!(own.into_data(), plan.own_tokens(burns.forward(heads), 1).into_data());

        let (core, options) = (plan.attention_core(), TrainerOptions::default);
        Trainer::with_plan(
            &plan,
            (layer(0), core.clone(), plan.rotary(burns.clone())),
            sgd(),
            RATE,
            options(),
        )
        .unwrap();
        assert_says(
            Trainer::with_plan(&plan, (layer(0), core, burns), sgd(), RATE, options()),
            &["`Plan::rotary`"],
        );
    });
}

#[test]
fn a_head_of_keys_serves_a_run_of_queries_and_other_shapes_are_refused() {
    for ranks in [1, 3] {
        on_threads(ranks, |group| {
            let plan = init(&group, "ring");
            let heads =
                |count: usize| plan.own_tokens(rows(0..count * 5).reshape([1, count, 5, WIDTH]), 2);
            let attend = |keys: Tensor<4>| {
                try_forward(|| {
                    plan.attention_core().forward(heads(4), keys.clone(), keys).into_data()
                })
            };
            let repeated = heads(2).select(1, Tensor::from_data([0, 0, 1, 1], &device()));
            assert_eq!(attend(heads(2)).unwrap(), attend(repeated).unwrap());
            assert_says(attend(heads(3)), &["do not fit each other"]);
        });
    }
}

#[test]
fn attention_hides_padding_as_burns_does() {
    on_threads(3, |group| {
        let [query, key, value, output] = [0, 1, 2, 3].map(layer);
        let whole = MultiHeadAttentionConfig::new(WIDTH, HEADS).with_dropout(0.0).init(&device());
        let whole = MultiHeadAttention { query, key, value, output, ..whole };
        let tokens = rows(0..8).reshape([2, 4, WIDTH]);
        let padding =
            Tensor::from_data([[false, false, true, true], [false, false, false, true]], &device());
        let expected =
            whole.forward(MhaInput::self_attn(tokens.clone()).mask_pad(padding.clone())).context;

        for plan in ["ddp", "tensor"] {
            let own = init(&group, plan)
                .attention(whole.clone())
                .unwrap()
                .forward_padded(tokens.clone(), padding.clone());
            assert!((own - expected.clone()).abs().max().into_scalar::<f32>() < 1e-6);
        }
    });
}
