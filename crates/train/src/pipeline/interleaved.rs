use std::ops::Range;

use burn::Tensor;
use burn::tensor::Device;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{Channel, Message, Receiving, Sending};
use super::{Pipeline, schedule};
use crate::agreement::{Fact, agree};

/// A [`Pipeline`] whose stages each hold several *chunks* of layers, known as virtual stages in Megatron.
///
/// A micro-batch goes through the first chunk of all stages, then through the second of all, and so on. With
/// `n` chunks a stage is idle for `1/n` of the time that it would be with one, and sends `n` times as much.
/// Train with [`Trainer::step_interleaved`](crate::Trainer::step_interleaved).
///
/// ```
/// # use burn::nn::{Linear, LinearConfig};
/// # use burn::prelude::*;
/// # use burnring_train::pipeline::Interleaved;
/// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
/// let pipeline = Interleaved::new(&group, &device, 2)?;
/// let chunks = pipeline.layers(8);
/// let is_own = |layer| chunks.iter().any(|chunk| chunk.contains(&layer));
/// let layers: Vec<Option<Linear>> =
///     (0..8).map(|i| is_own(i).then(|| LinearConfig::new(4, 4).init(&device))).collect();
///
/// let sum: f32 = pipeline.forward(
///     |chunk, input| {
///         let input = input.unwrap_or_else(|| Tensor::<2>::ones([1, 4], &device));
///         Ok(layers[chunks[chunk].clone()].iter().flatten().fold(input, |x, layer| layer.forward(x)))
///     },
///     |output| Ok(output.sum().into_scalar()),
/// )?;
/// # burnring_core::CommResult::Ok(())
/// ```
///
/// The idle time shrinks that much if the number of micro-batches is a multiple of the number of
/// stages. Stage `i` of `s` holds the activations of up to `s * n - i` chunks. Only the first
/// stage's first chunk gets `None` as its input. There is no `evaluate`, so call
/// [`forward`](Self::forward) for each batch.
#[derive(Debug)]
#[doc(alias = "virtual_pipeline")]
pub struct Interleaved {
    pub(crate) stages: Pipeline,
    pub(crate) chunks: usize,
}

impl Interleaved {
    /// Like [`Pipeline::new`], with this many `chunks` on every stage.
    ///
    /// # Errors
    ///
    /// Also if `chunks` is 0, or differs between the stages.
    #[track_caller]
    pub fn new(group: &ProcessGroup, device: &Device, chunks: usize) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let stages = Pipeline::new(group, device)?;
        agree(&stages.group, &vec![Fact::new("the number of chunks", chunks)])?;
        match chunks {
            0 => Err(CommError::new(ErrorKind::InvalidCall, "a stage needs at least one chunk")),
            _ => Ok(Self { stages, chunks }),
        }
    }

    /// Whether this stage starts from the batch, in its first chunk.
    pub fn is_first(&self) -> bool {
        self.stages.is_first()
    }

    /// Whether this stage computes the loss, after its last chunk.
    pub fn is_last(&self) -> bool {
        self.stages.is_last()
    }

    /// By chunk, this stage's part of `count` layers.
    pub fn layers(&self, count: usize) -> Vec<Range<usize>> {
        let (own, stages) = (self.stages.stage(), self.stages.stages());
        let of_chunk = |chunk| schedule::layers(chunk * stages + own, stages * self.chunks, count);
        (0..self.chunks).map(of_chunk).collect()
    }

    /// Like [`Pipeline::forward`], where `stage` also gets the number of the chunk to run.
    ///
    /// # Errors
    ///
    /// As [`Pipeline::forward`].
    #[track_caller]
    pub fn forward<T: Serialize + DeserializeOwned, const D: usize>(
        &self,
        mut stage: impl FnMut(usize, Option<Tensor<D>>) -> CommResult<Tensor<D>>,
        finish: impl FnOnce(Tensor<D>) -> CommResult<T>,
    ) -> CommResult<T> {
        let _line = crate::user_line::here().enter();
        let (pipeline, group) = (&self.stages, &self.stages.group);
        let mut carried = Ok(None);
        for chunk in 0..self.chunks - 1 {
            let (mut sent, last) = (None, pipeline.stages() - 1);
            let send = |output| {
                let message = Message { flag: false, content: Ok(Some(output)) };
                sent = Some(Sending::start((group, 0), Channel::NextChunk, message));
                Ok(())
            };
            pipeline.forward(|input| stage(chunk, input.or(carried.clone()?)), send)?;
            if pipeline.is_first() {
                let device = pipeline.device().without_autodiff();
                carried =
                    Receiving::start((group, last), Channel::NextChunk, &device).wait()?.content;
            }
            sent.map_or(Ok(()), Sending::wait)?;
        }
        pipeline.forward(|input| stage(self.chunks - 1, input.or(carried?)), finish)
    }
}
