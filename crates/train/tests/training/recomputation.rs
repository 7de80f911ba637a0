//! Blocks that backward runs again, and sharded ones that it does not.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::nn::{BatchNormConfig, DropoutConfig, Linear};
use burn::prelude::*;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::Trainer;
use burnring_train::sharding::{Sharded, recompute};

use crate::fixture::*;
use crate::planned::model::{Model, Run, init};

#[test]
fn a_block_runs_twice_and_gathers_twice_only_if_it_is_recomputed() {
    on_threads(3, |group| {
        let costs = [("ddp", false), ("ddp", true), ("fsdp", false), ("fsdp", true)].map(
            |(plan, is_on)| {
                let (plan, calls) = (init(&group, plan), Arc::new(AtomicUsize::new(0)));
                let mut trainer =
                    trainer(&group, plan.block(layer(0)).unwrap().recompute(is_on), sgd());
                let steps = [(); 2].map(|()| {
                    step(&mut trainer, Some(0..2), |block, own| {
                        let calls = calls.clone();
                        let run = move |layer: &Linear, input| {
                            (calls.fetch_add(1, Relaxed), layer.forward(input)).1
                        };
                        squared_errors(block.forward(rows(own.clone()), run), own)
                    })
                });
                (calls.load(Relaxed) / 2, steps[1].as_ref().unwrap().counters.gathered_bytes)
            },
        );
        assert_eq!(costs, [(1, 0), (2, 0), (1, 32), (2, 64)]);
    });
}

#[test]
fn each_block_may_choose_for_itself() {
    on_threads(3, |group| {
        let expected = Run::new(&group, "ddp", Default::default()).steps(3)[2].loss;
        for plan in ["ddp", "fsdp"] {
            let mut run = Run::new(&group, plan, Default::default());
            let choose = |mut model: Model| {
                model.layers = model.layers.recompute(|index| index % 2 == 0);
                model
            };
            run.trainer.change_model(choose).unwrap();
            assert_close(&[run.steps(3)[2].loss], &[expected], 1e-5);
        }
    });
}

#[test]
fn blocks_that_keep_their_weights_allow_other_branches_and_batch_counts_on_each_rank() {
    let batches = |rank: usize, step: usize| {
        let batch = |index| Batch {
            tied_uses: (rank + step) % 3,
            branch: rank == step % 4,
            ..Batch::for_ranks(3 * step + index)[rank].clone()
        };
        Vec::from_iter((0..(rank + 2 * step) % 3).map(batch))
    };
    on_processes(3, |group| {
        let Net { input, tied, branch, output } = Net::new(0);
        let blocks = [input, tied, branch, output]
            .map(|it| Sharded::new(&group, it).unwrap().recompute(false));
        let optimizer = || burn::optim::AdamWConfig::new().with_weight_decay(0.1).init();
        let (mut trainer, mut reference) = (
            trainer(&group, blocks, optimizer()),
            Reference { model: Net::new(0), optimizer: optimizer() },
        );
        for number in 0..6 {
            step(
                &mut trainer,
                batches(group.rank(), number),
                |[input, tied, branch, output], batch| {
                    let run = |block: &Sharded<Linear>, hidden| {
                        block.forward(hidden, Linear::forward).unwrap()
                    };
                    let mut hidden = run(input, rows(batch.samples.clone())).tanh();
                    hidden =
                        (0..batch.tied_uses).fold(hidden, |hidden, _| run(tied, hidden).tanh());
                    let branched = run(branch, hidden.clone());
                    squared_errors(
                        run(output, if batch.branch { hidden + branched } else { hidden }),
                        batch.samples,
                    )
                },
            );
            reference.step((0..3).flat_map(|rank| batches(rank, number)), Net::terms);
        }
        let whole = trainer.model().each_ref().map(|block| block.gather().unwrap());
        assert_close(&values(&whole), &values(&reference.model), 2e-5);
    });
}

#[test]
fn dropout_is_repeated_and_statistics_are_updated_once_also_in_nested_calls() {
    on_processes(3, |group| {
        let model =
            (layer(0), BatchNormConfig::new(WIDTH).init(&device()), DropoutConfig::new(0.5).init());
        let mut trainer = Trainer::new(&group, model, sgd(), 1.0).unwrap();
        step(&mut trainer, Some(8 * group.rank()..8 * group.rank() + 8), |model, own| {
            let dropped = recompute(model, rows(own), |(layer, norm, dropout), input| {
                norm.forward(input.clone());
                let bias =
                    recompute(layer, (), |layer, ()| layer.bias.as_ref().unwrap().val()).unwrap();
                dropout.forward(input.ones_like()) * bias.unsqueeze()
            });
            dropped.unwrap().mean().repeat_dim(0, 8)
        });

        let (layer_now, norm, _) = trainer.model();
        let moved = layer(0).bias.unwrap().val() - layer_now.bias.as_ref().unwrap().val();
        let from_gradients = (moved * layer(0).bias.unwrap().val()).sum().into_scalar::<f64>();
        // The loss is linear in the bias, so its gradient gives it back only with the same masks.
        assert_close(&[from_gradients], trainer.losses(), 1e-6);
        assert_close(
            &values(&norm.running_mean),
            &Vec::from_iter((rows(0..24).mean_dim(0) * 0.1).into_data().iter()),
            1e-6,
        );
    });
}

#[test]
fn recomputation_needs_no_trainer() {
    let (layer, input) = (layer(0), rows(0..4).require_grad());
    let run = |layer: &Linear, input: Tensor<2>| layer.forward(input).tanh();
    let [plain, again] =
        [run(&layer, input.clone()), recompute(&layer, input.clone(), run).unwrap()].map(
            |output| {
                let gradients = output.square().sum().backward();
                [layer.weight.grad(&gradients), input.grad(&gradients)]
                    .map(|it| it.unwrap().into_data())
            },
        );
    assert_eq!(plain, again);
}

#[test]
fn a_closure_that_hides_a_tracked_tensor_or_changes_is_refused() {
    on_threads(1, |group| {
        let hidden = rows(0..2).require_grad();
        let outcome = recompute(&layer(0), (), move |layer, ()| layer.forward(hidden.clone()));
        assert_says(outcome, &["the recomputed block at", "Pass it as one of the inputs"]);

        let outcome =
            trainer(&group, layer(0), sgd()).step_on([Handle::Existing(())], |layer, ()| {
                let calls = AtomicUsize::new(1);
                let run = move |layer: &Linear, input| {
                    layer.forward(input) * calls.fetch_add(1, Relaxed) as f64
                };
                recompute(layer, rows(0..2), run).map(|output| loss(output.flatten(0, 1)))
            });
        assert_says(outcome, &["computed something else when backward repeated it"]);
    });
}
