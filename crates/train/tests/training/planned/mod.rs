//! One model under every plan.

mod batch_norm;
mod layers;
pub(crate) mod model;
mod refusals;

use burn::module::Module;
use burnring_testkit::card::SimulatedCard;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::{DistributedSampler, Precision, TrainerOptions};

use crate::fixture::{Numbers, assert_close, device, values};
use model::{Model, Run, Texts, alone, history, init};

/// Each strategy on three ranks.
pub(crate) const PLANS: [&str; 9] = [
    "ddp",
    "ddp,recompute",
    "zero",
    "fsdp",
    "fsdp,recompute=false",
    "tensor",
    "ring",
    "pipeline",
    "pipeline,chunks=2",
];

fn outcome(mut run: Run, steps: usize) -> Vec<f64> {
    println!("{:?}", run.plan);
    [history(&run.steps(steps)), run.logits()].concat()
}

#[test]
fn every_strategy_follows_plain_burn_in_training_and_evaluation() {
    on_processes(3, |group| {
        let expected = alone(3);
        for plan in PLANS {
            assert_close(
                &outcome(Run::new(&group, plan, TrainerOptions::default()), 3),
                &expected,
                2e-5,
            );
        }
    });
}

#[test]
fn strategies_combine_in_one_plan() {
    let expected = alone(2);
    for (plan, ranks) in [
        ("tensor=2,ring=2,recompute", 4),
        ("pipeline=2,tensor=2,recompute", 4),
        ("pipeline=2,fsdp=2,recompute=false", 4),
        ("data=2,fsdp=2,recompute=false", 4),
        ("ring=2,fsdp=2,recompute=false", 4),
        ("zero=2,ring=2,pipeline=2", 8),
        ("fsdp,tensor=2,pipeline=2", 8),
        ("pipeline,tensor=2", 10),
    ] {
        for own in
            on_threads(ranks, |group| outcome(Run::new(&group, plan, TrainerOptions::default()), 2))
        {
            assert_close(&own, &expected, 2e-5);
        }
    }
}

#[test]
fn on_one_rank_every_plan_is_the_same_computation_with_no_more_rounds() {
    on_threads(1, |group| {
        let [plain, planned] = ["ddp", "fsdp,tensor=1,ring=1,pipeline=1"].map(|plan| {
            let mut run = Run::new(&group, plan, TrainerOptions::default());
            assert!(run.plan.mesh().is_none());
            let steps = run.steps(3);
            (
                history(&steps),
                Vec::from_iter(steps.iter().map(|it| it.counters)),
                values(run.trainer.model()),
            )
        });
        assert_eq!(plain, planned);
        assert_close(&plain.0, &alone(3)[..9], 1e-6);
    });
}

#[test]
fn micro_batches_leave_the_data_as_it_is_so_that_each_plan_resumes_the_last() {
    let directory = tempfile::tempdir().unwrap();
    let train = |ranks, plan, steps, is_saved: bool| {
        on_threads(ranks, |group| {
            let mut trainer = Run::new(&group, plan, TrainerOptions::default()).trainer;
            let sampler = DistributedSampler::new(Numbers(23), Texts, &device(), 7).workers(2);
            let (mut batches, mut checkpoints) =
                (sampler.training(5).steps(steps), Checkpoints::new(directory.path()));
            is_saved.then(|| checkpoints.resume(&mut trainer, &mut batches).unwrap());
            while trainer.step_planned(&mut batches, Model::forward, Model::loss).unwrap().is_some()
            {
            }
            is_saved.then(|| checkpoints.save(&mut trainer).unwrap());
            trainer.losses().to_vec()
        })
    };
    let expected = &train(1, "ddp", 4, false)[0];
    let plans =
        [(3, "pipeline"), (2, "fsdp,micro_batches=3"), (3, "tensor,micro_batches=9"), (2, "ring")];
    for ((ranks, plan), steps) in plans.into_iter().zip(1..) {
        assert_close(&train(ranks, plan, steps, true)[0], &expected[..steps as usize], 1e-5);
    }
}

#[test]
fn a_model_counts_and_shows_its_parameters_as_burn_would() {
    on_threads(3, |group| {
        let [whole, split] = ["ddp", "tensor"].map(|plan| Model::new(&init(&group, plan)).unwrap());
        assert_eq!([whole.num_params(), split.num_params()], [42 + 4 * 302; 2]);
        assert!(whole.to_string().contains("d_input: 6"), "{whole}");
    });
}

#[test]
fn mixed_precision_and_metrics_keep_to_the_card() {
    SimulatedCard::ranks(3).on_processes(|group| {
        let expected = alone(2);
        SimulatedCard::new().stand_in_for_flex();
        for plan in ["ddp,recompute", "fsdp,recompute=false", "tensor", "pipeline"] {
            let steps =
                Run::new(&group, plan, TrainerOptions::default().precision(Precision::Bf16))
                    .steps(2);
            assert_close(&history(&steps), &expected[..6], 0.03);
            let counters = steps[1].counters;
            assert!(
                counters.host_bytes <= 64 && counters.blocking_reads <= 2,
                "{plan}: {counters:?}"
            );
        }
    });
}
