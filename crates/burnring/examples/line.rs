//! The smallest whole program: ranks learn together that y = 3x.
//!
//! Copy it to a new project's `src/main.rs`, and start that with `burnring run -n 2 -- PROGRAM`.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burnring::train::{DistributedSampler, Loss, Trainer};
use burnring::{CommResult, ProcessGroup};

struct Column;

impl Batcher<f32, Tensor<2>> for Column {
    fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
        Tensor::<1>::from_data(&items[..], device).unsqueeze_dim(1)
    }
}

fn loss(model: &Linear, x: Tensor<2>) -> Loss {
    let samples = x.dims()[0];
    Loss::mean((model.forward(x.clone()) - x * 3.0).square().mean(), samples)
}

fn main() -> CommResult<()> {
    let group = ProcessGroup::from_env()?;
    let device = burnring::device::pick(&group)?.autodiff();
    let model = LinearConfig::new(1, 1).init(&device);
    let dataset = InMemDataset::new((0..640).map(|i| i as f32 / 160.0 - 2.0).collect());

    let sampler = DistributedSampler::new(dataset, Column, &device, 64);
    let mut batches = sampler.training(42).epochs(10);
    let mut trainer = Trainer::new(&group, model, SgdConfig::new().init(), 0.05)?;
    while let Some(step) = trainer.step(&mut batches, loss)? {
        if group.rank() == 0 && step.number % 25 == 0 {
            println!("step {}: loss {:e}", step.number, step.loss);
        }
    }

    let slope: f32 = trainer.into_model().weight.val().into_scalar();
    println!("rank {} of {} learnt the slope {slope}", group.rank(), group.world_size());
    Ok(())
}
