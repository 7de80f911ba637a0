//! The parts for an attention and an output layer of one's own, against the same with no plan.

use burn::module::Param;
use burn::nn;
use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::prelude::*;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::plan::Linear;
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
