use burn::prelude::*;
use burnring_core::{CommError, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};
use burnring_testkit::{Ranks, on_threads};
use burnring_train::TrainerOptions;
use burnring_train::pipeline::Pipeline;

use super::model::{Lm, Stage, Text};
use crate::fixture::{Reference, device, sgd};

fn start(group: &ProcessGroup, stages: usize) -> Stage {
    Stage::new(group, stages, Lm::whole(4), sgd(), TrainerOptions::default())
}

/// Checks that nothing is left of earlier attempts, in the weights or on the way between stages.
#[track_caller]
fn assert_next_step_is_the_first(stage: &mut Stage) {
    let mut reference = Reference { model: Lm::whole(4), optimizer: sgd() };
    stage.step(Text::several(3, 9));
    reference.step(Text::several(3, 9), Lm::terms);
    stage.assert_holds_its_part_of(&reference.model);
}

#[test]
fn a_batch_that_fails_to_load_on_one_stage_is_skipped_by_all() {
    for stages in [4, 2] {
        on_threads(4, |group| {
            let mut stage = start(&group, stages);
            for culprit in 0..4 {
                let second = match group.rank() == culprit {
                    true => Handle::Errored(TensorError::new("unreadable")),
                    false => Handle::Existing(Text::several(2, 1)),
                };
                let step = stage.try_step([Handle::Existing(Text::several(3, 0)), second]);
                let cause = step.unwrap().unwrap().skipped.unwrap();
                assert_eq!((cause.root_cause(), cause.rank()), ("unreadable", Some(culprit)));
            }
            assert_next_step_is_the_first(&mut stage);
        });
    }
}

#[test]
fn a_tensor_that_fails_in_mid_schedule_skips_the_step_on_all() {
    on_threads(3, |group| {
        let mut stage = start(&group, 3);
        for (culprit, at) in (0..3).flat_map(|rank| [1, 3, 5].map(|at| (rank, at))) {
            let mut calls = 0;
            let hidden = |model: &Lm, text: &Text, input| {
                calls += 1;
                match (group.rank(), calls) == (culprit, at) {
                    true => Err(TensorError::new("out of memory").into()),
                    false => model.hidden(text, input),
                }
            };
            let (Stage { pipeline, trainer }, batch) = (&mut stage, Text::several(5, 0));
            let batch = [Handle::Existing(batch)];
            let step = trainer.step_pipelined_on(pipeline, batch, |it| it, hidden, Lm::loss);
            let cause = step.unwrap().unwrap().skipped.unwrap();
            assert_eq!((cause.root_cause(), cause.rank()), ("out of memory", Some(culprit)));
        }
        assert_next_step_is_the_first(&mut stage);
    });
}

#[test]
fn stages_that_split_a_batch_differently_are_named() {
    on_threads(3, |group| {
        let texts = Text::several(if group.rank() == 2 { 3 } else { 4 }, 0);
        let error = start(&group, 3).try_step([Handle::Existing(texts)]).unwrap_err();
        let expected = "4 micro-batches on stage 0 but 3 on stage 2";
        assert!(error.to_string().contains(expected), "{error}");
    });
}

#[test]
fn a_pipeline_that_is_not_the_meshs_is_refused() {
    on_threads(2, |group| {
        let mut stage = start(&group, 1);
        stage.pipeline = Pipeline::new(&group, &device()).unwrap();
        let error = stage.try_step([Handle::Existing(Text::several(2, 0))]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidCall);
        assert!(error.to_string().contains("\"pipeline\" axis"), "{error}");
    });
}

/// Takes a step in which `fail` is called before the third of five forward passes.
fn interrupted(stage: &mut Stage, fail: impl Fn() -> Result<(), CommError>) -> CommError {
    let mut calls = 0;
    let hidden = |model: &Lm, text: &Text, input: Option<Tensor<2>>| {
        calls += 1;
        if calls == 3 {
            fail()?;
        }
        model.hidden(text, input)
    };
    let (Stage { pipeline, trainer }, batch) = (stage, [Handle::Existing(Text::several(5, 0))]);
    trainer.step_pipelined_on(pipeline, batch, |it| it, hidden, Lm::loss).unwrap_err()
}

#[test]
fn an_error_of_one_stage_reaches_every_pipeline() {
    on_threads(4, |group| {
        let mut stage = start(&group, 2);
        let error = interrupted(&mut stage, || match group.rank() {
            1 => Err(CommError::new(ErrorKind::InvalidCall, "a bad mask")),
            _ => Ok(()),
        });
        assert!(error.to_string().contains("a bad mask"), "{error}");
        // No rank may learn of the failure from another's exit.
        group.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_dies_in_mid_schedule_is_named_by_all() {
    for stages in [4, 2] {
        Ranks::new(4).expect_loss_of(1).on_processes(|group| {
            let survivors = (group.rank() != 1).then(|| group.subgroup(&[0, 2, 3]).unwrap());
            let mut stage = start(&group, stages);
            let die = || if group.rank() == 1 { std::process::exit(9) } else { Ok(()) };
            let error = interrupted(&mut stage, die);

            // A group along one axis of the mesh has its own number for the rank.
            let names = ["rank 1 died", "(rank 1 of the job) died"];
            assert!(names.iter().any(|name| error.to_string().contains(name)), "{error}");
            stage.assert_holds_its_part_of(&Lm::whole(4));
            survivors.unwrap().barrier().unwrap();
        });
    }
}
