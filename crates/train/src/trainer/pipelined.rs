//! Steps of a model whose layers are divided among the stages of a pipeline.

use burn::Tensor;
use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, RankList};
use burnring_ir::Handle;

use super::{Trainer, only};
use crate::pipeline::{Interleaved, Pipeline};
use crate::{Batches, Loss, Step};

impl<M: Module> Trainer<M> {
    /// Like [`step`](Self::step), for a trainer [on a mesh](Self::on_mesh) whose `"pipeline"` axis
    /// is `pipeline`. Every stage loads each batch, and gets the same [`Step`].
    ///
    /// - `split` cuts a batch into micro-batches, alike on all stages. They may differ in size.
    /// - `stage` runs this stage's layers. It gets `None` on the first stage, and the previous
    ///   stage's output on the others.
    /// - `loss` runs only on the last stage, on that stage's output.
    ///
    /// Stages alternate between one forward and one backward pass, so stage `i` of `n` holds the
    /// activations of at most `n - i` micro-batches. A weight that several stages hold under one
    /// name is tied, and so are its clones under other names. The batcher and `split` draw the same
    /// random numbers from the device on every stage, and `stage` and `loss` different ones.
    ///
    /// ```
    /// # use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
    /// # use burn::{nn::{Linear, LinearConfig}, optim::SgdConfig, prelude::*};
    /// # use burnring_train::{DistributedSampler, Loss, Trainer, TrainerOptions, pipeline::Pipeline};
    /// # struct Column;
    /// # impl Batcher<f32, Tensor<2>> for Column {
    /// #     fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
    /// #         Tensor::<1>::from_data(&items[..], device).unsqueeze_dim(1)
    /// #     }
    /// # }
    /// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default().autodiff());
    /// # let dataset = InMemDataset::new((0..16).map(|i| i as f32 / 16.0).collect());
    /// # let mut batches = DistributedSampler::new(dataset, Column, &device, 8).training(42);
    /// # let (optimizer, options) = (SgdConfig::new().init(), TrainerOptions::default());
    /// let mesh = group.mesh(&[("pipeline", group.world_size())])?;
    /// let pipeline = Pipeline::new(mesh.group("pipeline")?, &device)?;
    /// let own = pipeline.layers(6);
    /// let layers: Vec<Option<Linear>> =
    ///     (0..6).map(|i| own.contains(&i).then(|| LinearConfig::new(1, 1).init(&device))).collect();
    /// let mut trainer = Trainer::on_mesh(&mesh, layers, optimizer, 0.01, options)?;
    ///
    /// while let Some(step) = trainer.step_pipelined(
    ///     &pipeline,
    ///     &mut batches,
    ///     |batch| batch.split(2, 0),
    ///     |layers, x, input| {
    ///         let input = input.unwrap_or_else(|| x.clone());
    ///         Ok(layers.iter().flatten().fold(input, |hidden, layer| layer.forward(hidden)))
    ///     },
    ///     |_, x, output| Ok(Loss::mean((output - x.clone()).square().mean(), x.dims()[0])),
    /// )? {
    ///     println!("loss {}", step.loss);
    /// }
    /// # burnring_core::CommResult::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// Also if the stages differ in their number of micro-batches. If a closure returns the error
    /// of a tensor, all ranks skip the step, unless the mesh also has a `"tensor"` or `"sequence"`
    /// axis. Any other error ends training on all of them.
    #[track_caller]
    pub fn step_pipelined<B: Send + 'static, Micro, const D: usize>(
        &mut self,
        pipeline: &Pipeline,
        batches: &mut Batches<B>,
        mut split: impl FnMut(B) -> Vec<Micro>,
        mut stage: impl FnMut(&M, &Micro, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        mut loss: impl FnMut(&M, Micro, Tensor<D>) -> CommResult<Loss>,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.check_pipeline(pipeline)?;
        self.step_with(
            batches,
            1,
            |batch| split(only(batch)),
            |model, micro_batches, accumulator| {
                let stage = |model: &M, _, batch: &Micro, input| stage(model, batch, input);
                pipeline.learn(1, model, micro_batches, accumulator, stage, &mut loss)
            },
        )
    }

    /// Like [`step_pipelined`](Self::step_pipelined), for data that the caller divides as for
    /// [`step_on`](Self::step_on). All stages of one pipeline must have the same batches.
    #[track_caller]
    pub fn step_pipelined_on<B, Micro, const D: usize>(
        &mut self,
        pipeline: &Pipeline,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut split: impl FnMut(B) -> Vec<Micro>,
        mut stage: impl FnMut(&M, &Micro, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        mut loss: impl FnMut(&M, Micro, Tensor<D>) -> CommResult<Loss>,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.check_pipeline(pipeline)?;
        let batches = batches.into_iter().map(|batch| batch.into().map(&mut split));
        self.step_on_with(batches, |model, micro_batches, accumulator| {
            let stage = |model: &M, _, batch: &Micro, input| stage(model, batch, input);
            pipeline.learn(1, model, micro_batches, accumulator, stage, &mut loss)
        })
    }

    /// Like [`step_pipelined`](Self::step_pipelined), for stages that each hold several chunks of layers.
    /// `stage` also gets the number of the chunk to run. See [`Interleaved`].
    #[track_caller]
    pub fn step_interleaved<B: Send + 'static, Micro, const D: usize>(
        &mut self,
        pipeline: &Interleaved,
        batches: &mut Batches<B>,
        mut split: impl FnMut(B) -> Vec<Micro>,
        mut stage: impl FnMut(&M, usize, &Micro, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        mut loss: impl FnMut(&M, Micro, Tensor<D>) -> CommResult<Loss>,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.check_pipeline(&pipeline.stages)?;
        self.step_with(
            batches,
            1,
            |batch| split(only(batch)),
            |model, micro_batches, accumulator| {
                pipeline.stages.learn(
                    pipeline.chunks,
                    model,
                    micro_batches,
                    accumulator,
                    &mut stage,
                    &mut loss,
                )
            },
        )
    }

    /// Like [`step_interleaved`](Self::step_interleaved), for data that the caller divides.
    #[track_caller]
    pub fn step_interleaved_on<B, Micro, const D: usize>(
        &mut self,
        pipeline: &Interleaved,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut split: impl FnMut(B) -> Vec<Micro>,
        mut stage: impl FnMut(&M, usize, &Micro, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        mut loss: impl FnMut(&M, Micro, Tensor<D>) -> CommResult<Loss>,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.check_pipeline(&pipeline.stages)?;
        let batches = batches.into_iter().map(|batch| batch.into().map(&mut split));
        self.step_on_with(batches, |model, micro_batches, accumulator| {
            pipeline.stages.learn(
                pipeline.chunks,
                model,
                micro_batches,
                accumulator,
                &mut stage,
                &mut loss,
            )
        })
    }

    fn check_pipeline(&self, pipeline: &Pipeline) -> CommResult<()> {
        // Along any other axis, the stages would get different batches or average their gradients.
        let alone = [self.group().job_ranks()[self.group().rank()]];
        let axis =
            self.parallelism.groups.pipeline.as_ref().map_or(&alone[..], |axis| axis.job_ranks());
        if axis == pipeline.job_ranks() {
            return Ok(());
        }
        let message = format!(
            "the pipeline has {}, but the trainer's \"pipeline\" axis has {}. Make both from one \
             mesh, with `Pipeline::new` and `Trainer::on_mesh`",
            RankList(pipeline.job_ranks()),
            RankList(axis)
        );
        Err(CommError::new(ErrorKind::InvalidCall, message))
    }
}
