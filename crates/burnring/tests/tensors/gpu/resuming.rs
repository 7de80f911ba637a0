//! A resumed optimizer's state finds its way to a GPU that is not Burn's default device.

use burn::nn::{Initializer, Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burnring::CommResult;
use burnring::checkpoint::Checkpoints;
use burnring::device::Options;
use burnring::testkit::on_threads;
use burnring::train::{Loss, Trainer};

use super::{adapter, again_with};

#[test]
fn a_run_on_a_picked_gpu_resumes_with_the_same_bits() {
    let Some(adapter) = adapter() else { return };
    if again_with(&[("BURN_DEVICE", "wgpu")]).is_some() {
        return;
    }
    let folder = format!("{}/resuming-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    on_threads(1, |group| {
        let device = Options::new().open(&adapter).unwrap().autodiff();
        assert_ne!(device, Device::default());
        let start = || {
            let model = LinearConfig::new(2, 2).with_initializer(Initializer::Ones).init(&device);
            Trainer::new(&group, model, AdamConfig::new().init(), 0.1).unwrap()
        };
        let step = |trainer: &mut Trainer<Linear>, x: f32| {
            let loss = |model: &Linear, x| Loss::mean(model.forward(x).square().mean(), 1);
            let batch = Tensor::<2>::from_data([[x, 1.0]], &device);
            trainer.step_on([CommResult::Ok(batch)], loss).unwrap();
        };
        let (mut whole, mut resumed) = (start(), start());
        step(&mut whole, 3.0);
        Checkpoints::new(&folder).save(&mut whole).unwrap();
        Checkpoints::new(&folder).resume_without_batches(&mut resumed).unwrap();
        let [whole, resumed] = [whole, resumed].map(|mut trainer| {
            step(&mut trainer, -0.5);
            trainer.into_model().weight.val()
        });
        assert_eq!(resumed.device(), device);
        assert_eq!(resumed.into_data(), whole.into_data());
    });
    std::fs::remove_dir_all(folder).unwrap();
}
