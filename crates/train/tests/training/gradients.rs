//! Each step follows the gradient of the global mean, however the samples are spread.

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::module::Param;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::{Loss, Trainer, TrainerOptions};

use crate::fixture::*;

/// It moves a weight whose gradient is zero, and so tells zero from absent.
fn restless() -> ModuleOptimizer {
    let config = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    config.with_weight_decay(Some(WeightDecayConfig::new(0.1))).init()
}

/// Trains on `plan[step][rank]`, a list of batches, and compares every step with one process.
fn follow(group: &ProcessGroup, plan: impl IntoIterator<Item = [Vec<Batch>; 3]>) -> Trainer<Net> {
    let mut trainer = trainer(group, Net::new(group.rank()), restless());
    let mut reference = Reference { model: Net::new(0), optimizer: restless() };
    for batches in plan {
        let step = step(&mut trainer, batches[group.rank()].clone(), Net::terms).unwrap();
        let samples: usize = batches.concat().iter().map(|batch| batch.samples.len()).sum();

        assert_eq!(step.samples, samples as u64);
        assert_close(&[step.loss], &[reference.step(batches.concat(), Net::terms)], 1e-5);
        assert_matches(group, &trainer, &reference.model);
    }
    trainer
}

/// The gradient of the mean loss over the first 8 samples, from plain Burn.
fn whole_gradient() -> Vec<f64> {
    let net = Net::new(0);
    let gradients = net.terms(Batch::of(0..8)).mean().backward();
    let layers = [net.input, net.tied, net.branch, net.output].map(|layer| {
        let weight = layer.weight.grad(&gradients).unwrap().into_data();
        let bias = layer.bias.unwrap().grad(&gradients).unwrap().into_data();
        weight.iter::<f64>().chain(bias.iter()).collect::<Vec<_>>()
    });
    layers.concat()
}

/// One step of plain descent at rate 1, so that the change in the weights is the gradient.
fn applied_gradient(group: &ProcessGroup, options: TrainerOptions) -> (Vec<f64>, Option<f64>) {
    let model = Net::new(group.rank());
    let mut trainer = Trainer::with_options(group, model, sgd(), 1.0, options).unwrap();
    let batch = Batch::for_ranks(0)[group.rank()].clone();
    let step = step(&mut trainer, [batch], Net::terms).unwrap();
    assert_same_bits(group, &trainer);
    let change = values(&Net::new(0)).into_iter().zip(values(trainer.model()));
    (change.map(|(before, after)| before - after).collect(), step.gradient_norm)
}

#[test]
fn one_steps_gradients_match_a_single_process_with_unequal_batches() {
    on_processes(3, |group| {
        let (gradient, norm) = applied_gradient(&group, TrainerOptions::default());
        assert_close(&gradient, &whole_gradient(), 1e-6);
        assert_eq!(norm, None);
    });
}

#[test]
fn gradients_sent_as_bf16_are_rounded_and_converge_as_the_exact_ones_do() {
    on_processes(3, |group| {
        let options = |is_bf16| TrainerOptions::default().bucket_bytes(1).bf16_gradients(is_bf16);
        let ((rounded, _), whole) = (applied_gradient(&group, options(true)), whole_gradient());
        let largest = whole.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert_close(&rounded, &whole, largest / 100.0);
        assert!(rounded.iter().zip(&whole).any(|(rounded, whole)| (rounded - whole).abs() > 1e-4));

        let [exact, rounded] = [false, true].map(|is_bf16| {
            let (model, adam) = (Net::new(0), AdamConfig::new().init());
            let mut trainer =
                Trainer::with_options(&group, model, adam, 0.02, options(is_bf16)).unwrap();
            for number in 0..150 {
                // The second use is late the first time that it comes.
                let tied_uses = 1 + usize::from(number >= 3);
                let batch = Batch { tied_uses, ..Batch::for_ranks(0)[group.rank()].clone() };
                step(&mut trainer, [batch], Net::terms);
            }
            assert_same_bits(&group, &trainer);
            trainer.losses().to_vec()
        });
        assert!(rounded[149] < rounded[0] / 20.0, "{rounded:?}");
        for (exact, rounded) in exact.iter().zip(&rounded) {
            assert!((rounded / exact - 1.0).abs() < 0.02, "{rounded} against {exact}");
        }
    });
}

#[test]
fn large_buckets_are_right_when_their_memory_is_used_again() {
    on_processes(3, |group| {
        let weight = || Param::from_tensor(Tensor::<1>::zeros([20_000], &device()));
        let mut trainer = trainer(&group, [weight(), weight()], sgd());
        let slope = Tensor::arange(0..20_000, &device()).float() / 20_000.0;
        // In the last step, rank 0's memory still holds a gradient of the second weight.
        for users in [0..3, 0..3, 0..3, 1..3] {
            step(&mut trainer, [group.rank()], |[first, second], rank| {
                let second = users.contains(&rank).then(|| second.val());
                let both = second.into_iter().fold(first.val(), Tensor::add);
                (both * slope.clone()).sum() * (rank as f64 + 1.0)
            });
        }

        let line = |scale: f64| (0..20_000).map(move |at| -RATE * scale * at as f64 / 20_000.0);
        let expected = Vec::from_iter(line(8.0).chain(line(6.0 + 5.0 / 3.0)));
        assert_close(&values(trainer.model()), &expected, 1e-6);
    });
}

#[test]
fn clipping_uses_one_norm_over_all_averaged_gradients() {
    on_threads(3, |group| {
        let whole = whole_gradient();
        let norm = whole.iter().map(|value| value * value).sum::<f64>().sqrt();
        for (limit, scale) in [(norm / 4.0, 0.25), (norm * 2.0, 1.0)] {
            let options = TrainerOptions::default().clip_norm(limit);
            let (gradient, reported) = applied_gradient(&group, options);

            let expected: Vec<f64> = whole.iter().map(|value| value * scale).collect();
            assert_close(&gradient, &expected, 1e-6);
            assert_close(&[reported.unwrap()], &[norm], 1e-5);
        }
    });
}

#[test]
fn ranks_with_three_five_and_no_batches_finish_with_equal_weights() {
    on_processes(3, |group| {
        let batches = |rank: usize| {
            (0..[3, 5, 0][rank]).map(move |step| Batch::for_ranks(step)[rank].clone())
        };
        let plan = (0..5).map(|step| [0, 1, 2].map(|rank| Vec::from_iter(batches(rank).nth(step))));
        let expected = follow(&group, plan).into_model();

        let mut trainer = trainer(&group, Net::new(0), restless());
        let mut own = batches(group.rank());
        while step(&mut trainer, own.next(), Net::terms).is_some() {}

        assert_eq!(trainer.updates(), 5);
        assert_matches(&group, &trainer, &expected);
        // The next epoch starts in line.
        assert_eq!(step(&mut trainer, [Batch::of(0..2)], Net::terms).unwrap().samples, 6);
    });
}

#[test]
fn a_branch_counts_as_zero_where_unused_and_stays_absent_when_no_rank_uses_it() {
    let users: [&[usize]; 7] = [&[], &[1], &[], &[0, 1, 2], &[2], &[0], &[]];
    on_threads(3, |group| {
        let plan = users.iter().enumerate().map(|(step, users)| {
            let batch = |rank: usize| Batch::for_ranks(step)[rank].clone();
            [0, 1, 2].map(|rank| vec![Batch { branch: users.contains(&rank), ..batch(rank) }])
        });
        follow(&group, plan);
    });
}

#[test]
fn a_tied_weight_may_be_used_any_number_of_times() {
    let uses = [[1, 1, 1], [2, 2, 2], [1, 1, 1], [1, 3, 1], [0, 1, 2], [2, 0, 0]];
    on_processes(3, |group| {
        let plan = uses.iter().enumerate().map(|(step, uses)| {
            let batch = |rank: usize| Batch::for_ranks(step)[rank].clone();
            [0, 1, 2].map(|rank| vec![Batch { tied_uses: uses[rank], ..batch(rank) }])
        });
        follow(&group, plan);
    });
}

#[test]
fn accumulated_batches_make_one_step() {
    on_threads(3, |group| {
        let plan = (0..3).map(|step| {
            // Only an early batch takes the branch, so its gradient is complete before the last.
            let last = Batch { branch: false, ..Batch::of(30..32 + step) };
            [Batch::for_ranks(step).to_vec(), vec![], vec![Batch::of(20..21), last]]
        });
        assert_eq!(follow(&group, plan).updates(), 3);
    });
}

#[test]
fn unpadded_tokens_are_what_counts() {
    on_threads(4, |group| {
        let mut trainer = trainer(&group, Net::new(0), sgd());
        let mut reference = Reference { model: Net::new(0), optimizer: sgd() };
        // Each rank has 6 tokens, of which the first few are real. Rank 2's mean is 0/0.
        let real = [6, 1, 0, 3];
        let masked_mean = |net: &Net, rank: usize| {
            let mask = Tensor::arange(0..6, &device()).lower_elem(real[rank] as i32).float();
            let terms = net.terms(Batch::of(6 * rank..6 * rank + 6)) * mask.clone();
            Loss::mean(terms.sum() / mask.sum(), real[rank])
        };
        for _ in 0..2 {
            let step = trainer.step_on([Handle::Existing(group.rank())], masked_mean);
            reference.step([0..6, 6..7, 18..21].map(Batch::of), Net::terms);

            assert_eq!(step.unwrap().unwrap().samples, 10);
            assert_matches(&group, &trainer, &reference.model);
        }
    });
}

#[test]
fn the_schedule_advances_with_each_update_and_only_then() {
    on_threads(3, |group| {
        let schedule = LinearLrSchedulerConfig::new(0.5, 0.1, 4).init().unwrap();
        let weight = Param::from_tensor(Tensor::<1>::zeros([1], &device()));
        let mut trainer = Trainer::new(&group, weight, sgd(), schedule).unwrap();
        for samples in [Some(1), None, Some(0), Some(1)] {
            let batch = samples.map(Handle::Existing);
            trainer.step_on(batch, |weight, samples| Loss::mean(weight.val(), samples)).unwrap();
        }

        assert_eq!(trainer.updates(), 2);
        assert_close(&values(trainer.model()), &[-0.5 - 0.4], 1e-6);
    });
}
