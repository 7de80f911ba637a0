//! The trainer and the sampler, which train any Burn module on all ranks.
//!
//! The five marked lines make a one-process loop distributed. Start the program with
//! `burnring run -n 4 -- PROGRAM`, or on its own for a group of one. With `--min-ranks` the same
//! program survives the loss of ranks, and takes new ones in.
//!
//! ```
//! use burnring::ProcessGroup;
//! use burnring::train::{DistributedSampler, Loss, Trainer};
//! # use burn::data::dataloader::batcher::Batcher;
//! # use burn::data::dataset::InMemDataset;
//! # use burn::nn::{Linear, LinearConfig};
//! # use burn::optim::SgdConfig;
//! # use burn::prelude::*;
//! # struct Column;
//! # impl Batcher<f32, Tensor<2>> for Column {
//! #     fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
//! #         Tensor::<1>::from_data(&items[..], device).unsqueeze_dim(1)
//! #     }
//! # }
//! # let device = Device::default().autodiff();
//! # let model = LinearConfig::new(1, 1).init(&device);
//! # let optimizer = SgdConfig::new().init();
//! # let dataset = InMemDataset::new((0..640).map(|i| i as f32 / 160.0 - 2.0).collect());
//! # let batcher = Column;
//!
//! let loss = |model: &Linear, x: Tensor<2>| {
//!     let samples = x.dims()[0];
//!     Loss::mean((model.forward(x.clone()) - x * 3.0).square().mean(), samples)
//! };
//!
//! let group = ProcessGroup::from_env()?;                                 // 1
//! let sampler = DistributedSampler::new(dataset, batcher, &device, 64);  // 2
//! let mut batches = sampler.training(42).epochs(10);                     // 3
//! let mut trainer = Trainer::new(&group, model, optimizer, 0.05)?;       // 4
//! while let Some(step) = trainer.step(&mut batches, loss)? {             // 5
//!     println!("loss {}", step.loss);
//! }
//!
//! let slope: f32 = trainer.into_model().weight.val().into_scalar();
//! assert!((slope - 3.0).abs() < 0.01);
//! # Ok::<(), burnring::CommError>(())
//! ```

pub use burnring_train::{
    Batches, DatasetShard, Diloco, DistributedSampler, Logger, Loss, PREEMPTED_EXIT_CODE,
    Precision, Step, StreamSampler, Trainer, TrainerOptions, Update, autocast, in_f32,
};
