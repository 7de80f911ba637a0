//! Forward passes alone.
//!
//! A stage sends the next one a message with a tensor for each batch, and then one that is flagged as
//! the end, with any failure. So every failure reaches the last stage, which tells all.

use burn::Tensor;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_ir::{Handle, TensorError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Pipeline;
use super::link::{Channel, Message, Receiving, Sending};
use crate::autograd::pass::Pass;
use crate::outcome::apart;
use crate::random::{Streams, derive_seed, draw_seed};
use crate::sharding::begin_pass;

const NOT_RUN: &str = "cannot run the pipeline forward";

impl Pipeline {
    /// Runs one input through all stages, and gives each the result. Every stage must call it.
    ///
    /// The stages take turns, which saves memory but no time. Their random generators are left
    /// alone.
    ///
    /// `stage` gets `None` on the first stage, and the previous stage's output on the others.
    /// `finish` runs only on the last, and makes the result of that stage's output.
    ///
    /// ```
    /// # use burn::prelude::*;
    /// # use burnring_group::ProcessGroup;
    /// # use burnring_train::pipeline::Pipeline;
    /// # let device = Device::default();
    /// # let pipeline = Pipeline::new(&ProcessGroup::from_env()?, &device)?;
    /// let sum: f32 = pipeline.forward(
    ///     |hidden| Ok(hidden.unwrap_or_else(|| Tensor::<1>::ones([3], &device)) * 2.0),
    ///     |hidden| Ok(hidden.sum().into_scalar()),
    /// )?;
    /// assert_eq!(sum, 3.0 * 2f32.powi(pipeline.stages() as i32));
    /// # burnring_core::CommResult::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`evaluate`](Self::evaluate).
    #[track_caller]
    pub fn forward<T: Serialize + DeserializeOwned, const D: usize>(
        &self,
        stage: impl FnOnce(Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        finish: impl FnOnce(Tensor<D>) -> CommResult<T>,
    ) -> CommResult<T> {
        let _line = crate::user_line::here().enter();
        const ONCE: &str = "one batch gives one call and one result";
        let mut stage = Some(stage);
        let mut results = self.run(
            [Handle::Existing(finish)],
            |_, hidden| stage.take().expect(ONCE)(hidden),
            |finish, hidden| finish(hidden),
        )?;
        Ok(results.pop().expect(ONCE))
    }

    /// Like [`forward`](Self::forward) for each of `batches`, with all stages at work at once.
    /// Every stage must call it with the same batches, and gets all the results.
    ///
    /// An item is a `Result`, as Burn's data loaders yield, or a [`Handle`]. The stages' devices are
    /// seeded anew from the first stage's generator, so a batcher that draws gives all one batch.
    ///
    /// It needs no trainer. But if the stages have sharded blocks, call it inside
    /// [`Trainer::evaluate`](crate::Trainer::evaluate), so that pipelines may have unequal numbers
    /// of batches.
    ///
    /// # Errors
    ///
    /// If a batch fails to load or a device fails on any stage, or if the stages have different
    /// numbers of batches, all get the cause, and the pipeline is still usable. Any other error,
    /// also one that a closure returns, ends the pipeline on all stages. Once a stage has run
    /// [split layers](crate::parallel), every error does, and ends those layers' groups too.
    #[track_caller]
    pub fn evaluate<B, T: Serialize + DeserializeOwned, const D: usize>(
        &self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut stage: impl FnMut(&B, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        finish: impl FnMut(B, Tensor<D>) -> CommResult<T>,
    ) -> CommResult<Vec<T>> {
        let _line = crate::user_line::here().enter();
        let streams = self.or_abort_layers(self.streams());
        let (streams, mut index) = (streams.map_err(|error| error.context(NOT_RUN))?, 0);
        let stage = |batch: &B, input| {
            index += 1;
            streams.running(index - 1, || stage(batch, input))
        };
        let results = self.run(streams.loading(batches.into_iter()), stage, finish);
        streams.seed_between_steps();
        results
    }

    fn streams(&self) -> CommResult<Streams> {
        // A device that cannot be read fails the pass itself.
        let own = self.is_first().then(|| draw_seed(&self.device()).unwrap_or(0));
        let seed = self.group.broadcast_object(own.as_ref(), 0)?;
        let model_seed = derive_seed(seed, [self.stage() as u64]);
        Ok(Streams { devices: vec![self.device()], data_seed: seed, model_seed })
    }

    fn run<B, T: Serialize + DeserializeOwned, const D: usize>(
        &self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        stage: impl FnMut(&B, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        finish: impl FnMut(B, Tensor<D>) -> CommResult<T>,
    ) -> CommResult<Vec<T>> {
        let batches = batches.into_iter().map(|batch| batch.into().into_result());
        let own = self.or_abort(self.pass_on(batches, stage, finish));
        let results =
            own.and_then(|own| self.group.broadcast_object(Some(&own), self.stages() - 1));
        self.or_abort_layers(results)
            .and_then(|results| results.map_err(CommError::from))
            .map_err(|error| error.context(NOT_RUN))
    }

    /// Ranks with other parts of this stage's layers would wait for the passes left out, or take
    /// later ones for them.
    fn or_abort_layers<T>(&self, result: CommResult<T>) -> CommResult<T> {
        result.inspect_err(|error| self.layer_groups.lock().iter().for_each(|it| it.abort(error)))
    }

    /// Does this stage's part. Only the last stage has results.
    fn pass_on<B, T, const D: usize>(
        &self,
        mut batches: impl Iterator<Item = Result<B, TensorError>>,
        mut stage: impl FnMut(&B, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        mut finish: impl FnMut(B, Tensor<D>) -> CommResult<T>,
    ) -> CommResult<Result<Vec<T>, TensorError>> {
        let mut inputs = Inputs::of(self);
        let (mut results, mut last_sent) = (Vec::new(), None::<Sending>);
        let mut number = 0;
        let outcome = loop {
            number += 1;
            begin_pass(number)?;
            let (batch, input) = match (batches.next(), inputs.next()?) {
                (_, Some(Err(cause))) | (Some(Err(cause)), _) => break Err(cause),
                (Some(Ok(batch)), Some(Ok(input))) => (batch, Some(input)),
                (Some(Ok(batch)), None) if self.is_first() => (batch, None),
                (None, None) => break Ok(()),
                (Some(_), None) => break Err(uneven(number, self.stage(), self.stage() - 1)),
                (None, Some(_)) => break Err(uneven(number, self.stage() - 1, self.stage())),
            };
            let pass = &mut Pass::default();
            let Some(next) = self.next_stage() else {
                let layers = || stage(&batch, input).and_then(|output| finish(batch, output));
                match apart(self.run_layers(pass, layers))? {
                    Ok(result) => results.push(result),
                    Err(cause) => break Err(cause),
                }
                continue;
            };
            let message = match apart(self.run_layers(pass, || stage(&batch, input)))? {
                Ok(output) => Message { flag: false, content: Ok(Some(output)) },
                Err(cause) => break Err(cause),
            };
            // A fast stage must not pile its outputs up in memory.
            last_sent.take().map_or(Ok(()), Sending::wait)?;
            last_sent = Some(Sending::start((&self.group, next), Channel::Inference, message));
        };

        let outcome = outcome.map_err(|cause| cause.on_rank(self.job_rank()));
        if let (Err(cause), false) = (&outcome, self.layer_groups.lock().is_empty()) {
            return Err(CommError::new(ErrorKind::Aborted, cause));
        }
        if let Some(next) = self.next_stage() {
            let end = Message::<D> { flag: true, content: outcome.clone().map(|()| None) };
            Sending::start((&self.group, next), Channel::Inference, end).wait()?;
        }
        last_sent.map_or(Ok(()), Sending::wait)?;
        // What the previous stage still sends would be taken for the next pass's.
        while inputs.awaited.is_some() {
            number += 1;
            begin_pass(number)?;
            inputs.next()?;
        }
        begin_pass(usize::MAX)?;
        Ok(outcome.map(|()| results))
    }
}

/// What the previous stage sends. The first stage gets nothing.
struct Inputs<'a, const D: usize> {
    pipeline: &'a Pipeline,
    awaited: Option<Receiving<D>>,
}

impl<'a, const D: usize> Inputs<'a, D> {
    fn of(pipeline: &'a Pipeline) -> Self {
        let device = pipeline.device().without_autodiff();
        let start = |from| Receiving::start((&pipeline.group, from), Channel::Inference, &device);
        Self { pipeline, awaited: pipeline.previous_stage().map(start) }
    }

    fn next(&mut self) -> CommResult<Option<Result<Tensor<D>, TensorError>>> {
        let Some(awaited) = self.awaited.take() else { return Ok(None) };
        let Message { flag: is_end, content } = awaited.wait()?;
        if !is_end {
            *self = Self::of(self.pipeline);
        }
        Ok(content.transpose())
    }
}

fn uneven(number: usize, has: usize, lacks: usize) -> TensorError {
    TensorError::new(format!(
        "stage {has} has a batch {number} and stage {lacks} does not. All stages must have the \
         same batches"
    ))
}
