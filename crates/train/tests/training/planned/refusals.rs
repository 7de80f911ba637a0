//! Models and calls that do not go with their plan, and ranks that are lost inside a planned layer.

use burn::nn::attention::MultiHeadAttentionConfig;
use burn::prelude::*;
use burnring_core::ErrorKind;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::plan::{Embedding, try_forward};
use burnring_train::{Trainer, TrainerOptions};

use super::model::{Model, Run, Text, init, text};
use crate::fixture::*;

#[test]
fn a_strategy_for_which_the_model_has_no_part_is_refused() {
    on_threads(3, |group| {
        for name in ["fsdp", "tensor", "ring", "pipeline"] {
            let trainer = Trainer::with_plan(
                &init(&group, name),
                layer(0),
                sgd(),
                RATE,
                TrainerOptions::default(),
            );
            assert_says(trainer, &[&format!("the plan has `{name}`, but the model has nothing")]);
        }
    });
}

#[test]
fn ranks_with_other_plans_are_told() {
    on_threads(3, |group| {
        let plan = init(&group, if group.rank() == 2 { "fsdp,recompute=false" } else { "fsdp" });
        let trainer = Trainer::with_plan(
            &plan,
            Model::new(&plan).unwrap(),
            sgd(),
            RATE,
            TrainerOptions::default(),
        );
        assert_says(trainer, &["the plan is fsdp on rank 0 but fsdp,recompute=false on rank 2"]);
    });
}

#[test]
fn a_ring_refuses_a_model_that_has_kept_all_tokens() {
    on_threads(3, |group| {
        let attention = MultiHeadAttentionConfig::new(3, 1).with_dropout(0.0).init(&device());
        let attention = init(&group, "ring").attention(attention).unwrap();
        assert_says(try_forward(|| attention.forward(rows(0..4).unsqueeze())), &["own_tokens"]);
    });
}

#[test]
fn a_ring_refuses_a_trainer_that_would_give_its_ranks_different_batches() {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Model::new(&init(&group, "ring")).unwrap(), sgd());
        let step = trainer.step_planned_on(
            [Handle::Existing(text(&[group.rank()]))],
            Model::forward,
            Model::loss,
        );
        assert_says(step, &["`Trainer::with_plan`"]);
    });
}

#[test]
fn a_pipeline_says_what_a_forward_must_do() {
    let batch = || [Handle::Existing(text(&[0]))];
    let errors = |step: fn(&mut Trainer<Model>, [Handle<Text>; 1]) -> String| {
        on_threads(3, |group| {
            step(&mut Run::new(&group, "pipeline", TrainerOptions::default()).trainer, batch())
        })
        .concat()
    };

    let plain_step = errors(|trainer, batch| {
        trainer
            .step_on(batch, |model, text| model.loss(text.clone(), model.forward(&text)))
            .unwrap_err()
            .to_string()
    });
    assert!(plain_step.contains("a pipeline trains with `step_planned`"), "{plain_step}");
    let outside = errors(|trainer, batch| {
        let forward =
            |model: &Model, text: &Text| model.words.forward(text[0].clone(), Embedding::forward);
        trainer.step_planned_on(batch, forward, Model::loss).unwrap_err().to_string()
    });
    assert!(
        outside.contains("must call `Blocks::forward`") || outside.contains("does not hold"),
        "{outside}"
    );
}

#[test]
fn the_error_of_a_layer_is_that_of_the_step_or_the_evaluation() {
    for is_training in [true, false] {
        on_threads(3, |group| {
            let mut trainer = Run::new(&group, "tensor", TrainerOptions::default()).trainer;
            let unknown: Text =
                [[[1, 9]], [[1, 1]]].map(|words| Tensor::from_data(words, &device()));
            let outcome = match is_training {
                true => trainer
                    .step_planned_on([Handle::Existing(unknown)], Model::forward, Model::loss)
                    .map(drop),
                false => trainer.evaluate(|model| Ok(model.forward(&unknown))).map(drop),
            };
            assert_says(outcome, &["token 9 is not among the 7 words"]);
        });
    }
}

#[test]
fn a_rank_that_leaves_is_an_error_of_the_others_steps() {
    for plan in ["fsdp,recompute=false", "tensor,recompute", "ring", "pipeline"] {
        on_threads(3, |group| {
            let mut run = Run::new(&group, plan, TrainerOptions::default());
            run.steps(1);
            group.barrier().unwrap();
            if group.rank() != 1 {
                let error = run.try_step().unwrap_err();
                assert!(
                    matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Aborted),
                    "{plan}: {error}"
                );
                assert!(error.to_string().contains("rank 1"), "{plan}: {error}");
            }
        });
    }
}
