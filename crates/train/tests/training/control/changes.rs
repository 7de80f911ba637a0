use burn::module::{Lora, Module, ParamGroup};
use burn::optim::{AdamConfig, ModuleOptimizer, MuonConfig};
use burnring_group::ProcessGroup;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::TrainerOptions;
use burnring_train::checkpoint::{Checkpoints, newest};

use crate::fixture::*;
use crate::planned::model::{Model, Run, history};

fn adam() -> ModuleOptimizer {
    AdamConfig::new().init()
}

#[test]
fn freezing_and_unfreezing_follow_plain_burn_in_which_only_the_thawed_state_starts_anew() {
    let tied = || ParamGroup::from_predicate("tied");
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Net::new(0), adam());
        let mut reference = Reference { model: Net::new(0), optimizer: adam() };
        for number in 0..6 {
            if number == 2 {
                trainer.change_model(|net| net.freeze_group(tied())).unwrap();
                reference.model = reference.model.freeze_group(tied());
            } else if number == 4 {
                trainer.change_model(Module::unfreeze).unwrap();
                reference.model = reference.model.unfreeze();
                reference.optimizer =
                    reference.optimizer.with_group(tied(), AdamConfig::new().build(), None);
            }
            step(&mut trainer, [Batch::for_ranks(number)[group.rank()].clone()], Net::terms);
            reference.step(Batch::for_ranks(number), Net::terms);
            assert_matches(&group, &trainer, &reference.model);
        }
    });
}

/// Freezes a layer and then thaws it. Muon gives each matrix an owner, which must keep it meanwhile.
fn thawed(group: &ProcessGroup, plan: &str, uses_muon: bool) -> Vec<f64> {
    let optimizer = burn::optim::SgdConfig::new()
        .with_momentum(Some(burn::optim::momentum::MomentumConfig::new()))
        .init();
    let matrices = ParamGroup::from_any_predicates(vec!["up.weight", "down.weight"]);
    let optimizer = if uses_muon {
        optimizer.with_group(matrices, MuonConfig::new().build(), None)
    } else {
        optimizer
    };
    let mut run = Run::with_optimizer(group, plan, TrainerOptions::default().ema(0.5), optimizer);
    let mut steps = run.steps(1);
    run.trainer
        .change_model(|model| model.freeze_group(ParamGroup::from_predicate("layers.0.up")))
        .unwrap();
    steps.extend(run.steps(1));
    run.trainer.change_model(Module::unfreeze).unwrap();
    steps.extend(run.steps(2));
    let of_average =
        run.trainer.evaluate_ema(|model| Ok(model.all_logits(&crate::planned::model::text(&[2]))));
    [history(&steps), run.logits(), of_average.unwrap()].concat()
}

#[test]
fn the_state_of_the_other_weights_outlasts_a_change_under_every_strategy() {
    on_processes(3, |group| {
        let alone = group.subgroup(&[group.rank()]).unwrap();
        for (plans, uses_muon) in [(&["tensor", "pipeline"], false), (&["zero", "fsdp"], true)] {
            let expected = thawed(&alone, "ddp", uses_muon);
            plans
                .iter()
                .for_each(|plan| assert_close(&thawed(&group, plan, uses_muon), &expected, 2e-4));
        }
    });
}

#[test]
fn an_adapter_is_added_as_in_one_process_and_resumed() {
    let directory = tempfile::tempdir().unwrap();
    on_processes(3, |group| {
        let directory = group.broadcast_object(Some(&directory.path().to_owned()), 0).unwrap();
        let adapted = |group: &ProcessGroup, plan| {
            device().seed(7);
            let mut run = Run::new(group, plan, TrainerOptions::default());
            run.steps(1);
            run.trainer.change_model(|model: Model| model.apply_lora(Lora::new(2, 64.0))).unwrap();
            run
        };
        let mut alone = adapted(&group.subgroup(&[group.rank()]).unwrap(), "ddp");
        let expected = history(&alone.steps(3));
        assert_close(&history(&adapted(&group, "zero").steps(3)), &expected, 2e-5);

        let (mut first, mut second) = (adapted(&group, "fsdp"), adapted(&group, "ddp"));
        let (mut steps, mut checkpoints) = (first.steps(2), Checkpoints::new(directory));
        checkpoints.save(&mut first.trainer).unwrap();
        checkpoints.resume_without_batches(&mut second.trainer).unwrap();
        steps.extend(second.steps(1));
        assert_close(&history(&steps), &expected, 2e-5);
    });
}

#[test]
fn a_resumed_run_must_make_the_change_again() {
    let directory = tempfile::tempdir().unwrap();
    let freeze = |model: Model| model.freeze_group(ParamGroup::from_predicate("layers.3"));
    assert_eq!(newest(&directory).unwrap(), None);
    on_threads(3, |group| {
        let [mut first, mut second] =
            ["pipeline", "fsdp"].map(|it| Run::new(&group, it, TrainerOptions::default()));
        let mut checkpoints = Checkpoints::new(directory.path());
        first.trainer.change_model(freeze).unwrap();
        first.steps(2);
        checkpoints.save(&mut first.trainer).unwrap();

        assert_says(
            checkpoints.resume_without_batches(&mut second.trainer),
            &["`layers.3.", "was frozen after `change_model`"],
        );
        assert_eq!(newest(&directory).unwrap(), Some(2));
        second.trainer.change_model(freeze).unwrap();
        checkpoints.resume_without_batches(&mut second.trainer).unwrap();
        assert_close(&history(&second.steps(2)), &history(&first.steps(2)), 1e-5);
    });
}

#[test]
fn a_change_that_is_refused_leaves_the_trainer_as_it_was() {
    on_threads(3, |group| {
        let [mut run, mut plain] =
            [(); 2].map(|()| Run::new(&group, "fsdp", TrainerOptions::default()));
        let mut steps = run.steps(1);
        let own = ParamGroup::from_predicate(format!("layers.{}.up", group.rank() / 2));
        assert_says(
            run.trainer.change_model(|model| model.freeze_group(own)),
            &["`layers.0.up.weight` is frozen", "rank 2"],
        );
        assert_says(
            run.trainer.change_model(Module::freeze),
            &["no parameter of the model requires a gradient"],
        );
        steps.extend(run.steps(2));
        assert_eq!(history(&steps), history(&plain.steps(3)));
    });
}

#[test]
fn a_change_on_one_rank_alone_is_a_mismatch() {
    on_threads(3, |group| {
        let mut run = Run::new(&group, "ddp", TrainerOptions::default());
        let outcome = match group.rank() {
            0 => run.trainer.change_model(|model| model),
            _ => run.try_step().map(drop),
        };
        assert_says(outcome, &["change_model", "differs between ranks"]);
    });
}
