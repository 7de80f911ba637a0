//! What holds for plain data parallelism holds for ZeRO 1, ZeRO 2 and sharded blocks.

use burn::grad_clipping::GradientClipping;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::optim::{AdamConfig, AdamWConfig, SgdConfig};
use burnring_testkit::{on_processes, on_threads};
use burnring_train::sharding::Zero;
use burnring_train::{Trainer, TrainerOptions};

use super::strategies::*;
use crate::fixture::*;

fn unequal(step: usize, rank: usize) -> Vec<Batch> {
    let start = 20 * step + 5 * rank;
    vec![Batch::of(start..start + [1, 5, 2, 3][rank])]
}

#[test]
fn unequal_batches_give_the_gradient_of_the_global_mean() {
    for ranks in 1..=4 {
        on_threads(ranks, |group| Run::of(3, unequal).check(&group));
    }
}

#[test]
fn adam_follows_one_process_on_real_processes() {
    on_processes(3, |group| {
        let (optimizer, options) = (AdamWConfig::new().init(), TrainerOptions::default());
        Run { optimizer, options, ..Run::of(3, unequal) }.check(&group);
    });
}

#[test]
fn clipping_uses_one_norm_also_with_fewer_rows_than_ranks() {
    for ranks in 2..=4 {
        on_threads(ranks, |group| {
            Run { clip_norm: Some(0.05), ..Run::of(2, unequal) }.check(&group)
        });
    }
}

#[test]
fn ranks_with_3_5_and_0_batches_all_finish() {
    let batches =
        |step, rank: usize| if step < [3, 5, 0][rank] { unequal(step, rank) } else { vec![] };
    on_threads(3, |group| Run::of(5, batches).check(&group));
}

#[test]
fn ranks_accumulate_unequal_numbers_of_batches() {
    let batches = |step: usize, rank: usize| {
        (0..(step + rank) % 4).flat_map(|index| unequal(4 * step + index, rank)).collect()
    };
    on_threads(3, |group| Run::of(3, batches).check(&group));
}

/// With momentum, a weight that got a zero gradient in place of none would go on moving.
#[test]
fn branches_and_uses_of_a_tied_layer_vary_by_rank_and_step() {
    let batches = |step: usize, rank: usize| {
        let tied_uses = [[1, 1, 1], [2, 0, 1], [0, 0, 0], [1, 3, 2]][step][rank];
        let branch = [rank == 1, false, rank != 1, false][step];
        unequal(step, rank).into_iter().map(|batch| Batch { tied_uses, branch, ..batch }).collect()
    };
    on_threads(3, |group| Run::of(4, batches).check(&group));
}

#[test]
fn parameter_groups_keep_their_optimizers_and_learning_rates() {
    on_threads(2, |group| {
        let (sgd, clipping) = (SgdConfig::new().build(), Some(GradientClipping::Value(0.01)));
        let optimizer = AdamConfig::new().init();
        let optimizer = optimizer.with_group(ParamGroup::from_path("tied.weight"), sgd, clipping);
        let schedule =
            ModuleLrScheduler::from(RATE).with_group(ParamGroup::from_path("input.bias"), 0.01);
        Run { optimizer, schedule, ..Run::of(2, unequal) }.check(&group);
    });
}

#[test]
fn updates_can_be_shared_and_gradients_sent_as_bf16() {
    on_threads(2, |group| {
        let options = TrainerOptions::default;
        Run { options: options().share_updates(true), ..Run::of(2, unequal) }.check(&group);
        // Two ranks add in only one order, so all round as plain data parallelism does.
        let run = Run { options: options().bf16_gradients(true), ..Run::of(1, unequal) };
        run.check_against(&group, &run.on(&group, Net::new(0), None));
    });
}

#[test]
fn each_rank_keeps_the_optimizer_state_of_its_own_rows_only() {
    fn kept(mut trainer: Trainer<impl Model>) -> usize {
        try_step(&mut trainer, [Batch::of(0..2)]).unwrap();
        let record = burn_pack::Reader::from_bytes(trainer.optimizer().into_bytes().unwrap());
        record.unwrap().into_tensors().unwrap().iter().map(|it| it.shape.num_elements()).sum()
    }

    let kept = on_threads(4, |group| {
        let zero = |stage| {
            let options = TrainerOptions::default().zero(stage);
            kept(Trainer::with_options(&group, Net::new(0), momentum(), RATE, options).unwrap())
        };
        let sharded = trainer(&group, ShardedNet::new(&group, Net::new(0)), momentum());
        [zero(Zero::OptimizerState), zero(Zero::Gradients), kept(sharded)]
    });

    // A row of a weight and its bias are 4 values. The sharded network has one whole layer.
    assert_eq!(kept, [[16, 16, 24], [16, 16, 24], [16, 16, 24], [0, 0, 12]]);
}
