//! A resumed run goes on as if it had never stopped.

use burn::module::{Lora, QLora, Quantizer};
use burn::optim::{AdafactorConfig, AdamConfig, ModuleOptimizer, RmsPropConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantStore};
use burnring_testkit::{on_processes, on_threads};
use burnring_train::Trainer;
use burnring_train::checkpoint::Checkpoints;
use tempfile::tempdir;

use super::run::*;
use crate::fixture::*;

#[test]
fn at_the_same_size_the_bits_are_the_same() {
    let directory = saved();
    on_threads(2, |group| {
        let resumed = train(&group, Checkpoints::new(directory.path()), 1, 6).unwrap();
        let expected = uninterrupted(&group, 6);

        assert_eq!(resumed.losses(), expected.losses());
        assert_eq!(record_of(resumed.into_model()), record_of(expected.into_model()));
    });
}

#[test]
fn saved_on_two_ranks_it_goes_on_on_three_and_four() {
    let directory = saved();
    let expected =
        on_threads(1, |group| [5, 7].map(|steps| uninterrupted(&group, steps))).remove(0);
    for (ranks, expected) in [3, 4].into_iter().zip(expected) {
        let steps = expected.updates();
        let run = |group| train(&group, Checkpoints::new(directory.path()), 1, steps).unwrap();
        on_threads(ranks, run).iter().for_each(|trainer| assert_follows(trainer, &expected));
    }
}

#[test]
fn ranks_with_disks_of_their_own_save_and_resume_through_one() {
    let disks = [(); 3].map(|()| tempdir().unwrap());
    let checkpoints = |disk: usize| Checkpoints::new(disks[disk].path()).gathered(true).every(1);
    on_threads(2, |group| {
        train(&group, checkpoints(group.rank()).in_background(true), 0, 2).unwrap();
    });
    assert_eq!(names_in(disks[0].path()), ["step-00000001", "step-00000002"]);
    assert_eq!(names_in(disks[1].path()), [""; 0]);
    assert_resumes_at(&step_folder(disks[0].path(), 1), 1);

    // The host that has the files is now that of the last rank.
    on_threads(3, |group| drop(train(&group, checkpoints(2 - group.rank()), 1, 3).unwrap()));
    assert_eq!(names_in(disks[2].path()), ["step-00000003"]);
    assert_resumes_at(disks[2].path(), 3);
}

#[test]
fn the_users_state_comes_back_on_every_rank() {
    type State = (f64, Vec<String>, Option<u64>);
    let state: State = (f64::INFINITY, vec!["best".into()], Some(u64::MAX));
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        let mut checkpoints = Checkpoints::new(directory.path());
        checkpoints.set_state(&state).unwrap();
        checkpoints.save(&mut start(&group, 0)).unwrap();
    });
    on_threads(3, |group| {
        let mut checkpoints = Checkpoints::new(directory.path());
        assert_eq!(checkpoints.state::<State>().unwrap(), None);
        let resumed = checkpoints.resume(&mut start(&group, 1), &mut batches(1));

        assert_eq!(resumed.unwrap(), Some(0));
        assert_eq!(checkpoints.state().unwrap(), Some(state.clone()));
        assert_says(checkpoints.state::<bool>(), &["state is no bool"]);
    });
}

#[test]
fn skipped_steps_count_in_the_position_and_not_in_the_period() {
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        let data = || numbers(30, 6).training(3).steps(5);
        let (mut trainer, mut batches) = (start(&group, 0), data());
        let (mut checkpoints, mut saves) = (Checkpoints::new(directory.path()).every(1), 0);
        while trainer.step(&mut batches, Model::loss).unwrap().is_some() {
            saves += u64::from(checkpoints.save_if_due(&mut trainer).unwrap());
        }
        checkpoints.save(&mut trainer).unwrap();
        assert_eq!(saves, 4);

        let (mut trainer, mut batches) = (start(&group, 1), data());
        assert_eq!(checkpoints.resume(&mut trainer, &mut batches).unwrap(), Some(5));
        assert_eq!((trainer.updates(), batches.position()), (4, 5));
    });
}

/// Checks two steps, a resume into `model(1)` and two more against four steps, on batches of the
/// caller's own.
fn assert_goes_on(model: impl Fn(usize) -> Net + Sync, optimizer: fn() -> ModuleOptimizer) {
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        let mut checkpoints = Checkpoints::new(directory.path());
        let go_on = |trainer: &mut Trainer<Net>, steps: [usize; 2]| {
            for number in steps {
                // One layer gets its first gradient only after the save.
                let own = Batch::for_ranks(number)[group.rank()].clone();
                step(trainer, [Batch { branch: number > 1, ..own }], Net::terms);
            }
        };
        let mut first = trainer(&group, model(0), optimizer());
        go_on(&mut first, [0, 1]);
        checkpoints.save(&mut first).unwrap();
        go_on(&mut first, [2, 3]);

        let mut second = trainer(&group, model(1), optimizer());
        assert_eq!(checkpoints.resume_without_batches(&mut second).unwrap(), Some(2));
        go_on(&mut second, [2, 3]);
        assert_eq!(values(second.model()), values(first.model()));
    });
}

#[test]
fn tied_and_frozen_weights_stay_so_under_any_optimizer() {
    let model = |seed| {
        let net = Net::new(seed);
        Net { tied: net.input.clone(), output: net.output.clone().no_grad(), ..net }
    };
    assert_goes_on(model, sgd);
    assert_goes_on(model, || RmsPropConfig::new().with_centered(true).init());
    assert_goes_on(model, || AdafactorConfig::new().init());
}

fn quantized(seed: usize) -> Net {
    let scheme = QuantScheme::default().with_store(QuantStore::Native);
    let adapters = QLora::new(Lora::new(2, 1.0), Quantizer::new(Calibration::MinMax, scheme));
    Net::new(seed).apply_qlora(adapters)
}

#[test]
fn adapters_resume_on_the_same_quantized_weights_only() {
    assert_goes_on(|_| quantized(0), || AdamConfig::new().init());

    let directory = tempdir().unwrap();
    on_threads(1, |group| {
        let mut checkpoints = Checkpoints::new(directory.path());
        checkpoints.save(&mut trainer(&group, quantized(0), sgd())).unwrap();
        let resumed = checkpoints.resume_without_batches(&mut trainer(&group, quantized(1), sgd()));
        assert_says(resumed, &["`input.weight` is quantized", "same weights"]);
    });
}

/// In a process of its own, since threads share Burn's generator.
#[test]
fn a_resumed_run_does_not_draw_the_first_masks_again() {
    on_processes(1, |group| {
        let directory = tempdir().unwrap();
        train(&group, Checkpoints::new(directory.path()), 0, 1).unwrap();
        let draw = |directory: &std::path::Path| {
            device().seed(42);
            let mut trainer = start(&group, 0);
            Checkpoints::new(directory).resume(&mut trainer, &mut batches(2)).unwrap();
            Tensor::<1>::random([4], Distribution::Default, &device()).into_data()
        };
        let [fresh, resumed, again] = ["none", "", ""].map(|it| draw(&directory.path().join(it)));
        assert_ne!(resumed, fresh);
        assert_eq!(resumed, again);
    });
}
