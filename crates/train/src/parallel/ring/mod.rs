//! Exact attention over a sequence that is spread over a ring of ranks.
//!
//! Queries stay where they are. Each rank's keys and values go round the ring as one *block*, in
//! forward and again in backward, where the block's gradient follows one step behind. A rank holds
//! every n-th token, so that a causal mask hides about half of every block from every rank.

mod neighbours;
mod rotation;
mod signature;
mod tiles;

use std::sync::Arc;

use burn::module::Module;
use burn::nn::attention::MultiHeadAttention;
use burn::tensor::{Int, Tensor};
use burnring_core::{CommError, CommResult};
use burnring_group::Communicator;

use super::heads::{NOT_FOR_RING, by_head, by_token, drops_out};
use super::invalid;
use crate::autograd::{self, pass};
use neighbours::Ring;
use rotation::Rotation;
use signature::Signature;

/// Attention whose queries, keys and values are spread over the ranks by token.
///
/// The result is that of dense attention. A rank's memory grows with its own tokens, and not with
/// their square. Gradients are those of the [sum](super::Losses::Summed) of the ranks' losses.
///
/// ```
/// # use burn::{nn::attention::MultiHeadAttentionConfig, prelude::*};
/// # use burnring_train::parallel::RingAttention;
/// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
/// # let sequence = Tensor::<3>::ones([2, 10, 8], &device);
/// let layer = MultiHeadAttentionConfig::new(8, 2).with_dropout(0.0).init(&device);
/// let ring = RingAttention::new(group.clone()).causal(true);
///
/// let positions = Tensor::from_data(&ring.positions(10)[..], &device);
/// let context = ring.attend(&layer, sequence.select(1, positions))?;
/// # burnring_core::CommResult::Ok(())
/// ```
///
/// A rank keeps its own queries, keys, values and outputs for backward, which computes the scores
/// again. Beyond that it holds a few blocks of keys and values, and a few [tiles](Self::tile) of
/// scores. Half floats are summed in `f32`.
///
/// To split heads as well, pass [`forward`](Self::forward) the outputs of a `ParallelAttention`'s
/// `query`, `key` and `value` layers, and give the result to its `output` layer.
///
/// The ranks of a ring need the same batch, which the ring cannot check. A trainer's `step` gives
/// them the same batch only along a mesh's `"sequence"` axis. There, return the `Loss` of the
/// rank's own tokens with their count, which may be 0. The only mask is the causal one, which also
/// hides padding at the end of a sequence.
#[derive(Module, Debug)]
pub struct RingAttention {
    #[module(skip)]
    ring: Ring,
    is_causal: bool,
    tile: usize,
}

impl RingAttention {
    /// Attention in which every query sees every key. Nothing else may use the ring of
    /// `communicator` while forward or backward runs.
    ///
    /// A `ProcessGroup` or a `TcpComm` will do, but only a group can keep the blocks on the GPU.
    pub fn new(communicator: impl Communicator + 'static) -> Self {
        Self {
            ring: Ring(Some(Arc::new(communicator))),
            is_causal: false,
            tile: tiles::DEFAULT_TILE,
        }
    }

    /// Whether a query sees only the keys at and before its position. The ranks must then hold the
    /// tokens that [`positions`](Self::positions) gives them.
    #[must_use]
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// How many queries meet how many keys at once, 256 by default. Scratch memory is a few tensors
    /// of `[batch, heads, tokens, tokens]`.
    #[must_use]
    pub fn tile(self, tokens: usize) -> Self {
        Self { tile: tokens, ..self }
    }

    /// The positions that this rank holds of a sequence of `len` tokens: its rank, and every
    /// `world_size`-th after. Use them to pick inputs, targets and position embeddings.
    pub fn positions(&self, len: usize) -> Vec<usize> {
        (self.ring.rank()..len).step_by(self.ring.size()).collect()
    }

    /// Returns `softmax(query · keyᵀ / √width) · value` for this rank's queries and all ranks' keys.
    /// Each tensor is `[batch, heads, own tokens, width]`. Keys and values may have fewer heads, each for
    /// a run of the queries' heads. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If communication fails. If any rank has no tokens or tensors that do not fit, all ranks get
    /// an error and the ring stays usable.
    #[track_caller]
    pub fn forward(
        &self,
        query: Tensor<4>,
        key: Tensor<4>,
        value: Tensor<4>,
    ) -> CommResult<Tensor<4>> {
        let _line = crate::user_line::here().enter();
        self.run(Ok([query, key, value]), None)
    }

    /// Self-attention with the weights of `layer`, on `[batch, own tokens, d_model]`.
    ///
    /// # Errors
    ///
    /// As [`forward`](Self::forward), and if `layer` has a quiet softmax or would apply dropout.
    #[track_caller]
    pub fn attend(&self, layer: &MultiHeadAttention, tokens: Tensor<3>) -> CommResult<Tensor<3>> {
        let _line = crate::user_line::here().enter();
        let (shape, width) = (tokens.dims(), layer.d_model);
        let inputs = if drops_out(&layer.dropout, &tokens.device()) || layer.quiet_softmax {
            Err(NOT_FOR_RING.to_owned())
        } else if shape.contains(&0) || shape[2] != width || layer.n_heads * layer.d_k != width {
            Err(format!("{} heads of {width} features in all cannot take {shape:?}", layer.n_heads))
        } else {
            Ok([&layer.query, &layer.key, &layer.value]
                .map(|projection| by_head(projection.forward(tokens.clone()), layer.d_k)))
        };
        Ok(layer.output.forward(by_token(self.run(inputs, None)?)))
    }

    /// `starts` has for each of this rank's queries the position of the first key that it sees. A rank
    /// that has no `inputs` still tells the others why.
    pub(crate) fn run(
        &self,
        inputs: Result<[Tensor<4>; 3], String>,
        starts: Option<Tensor<2, Int>>,
    ) -> CommResult<Tensor<4>> {
        pass::communicates();
        let signature = inputs
            .as_ref()
            .map_err(String::clone)
            .and_then(|it| Signature::of(it, self.is_causal, self.tile));
        let key_counts = signature::agree(&self.ring, signature).map_err(explain)?;
        self.rotate(inputs.map_err(invalid)?, key_counts, starts)
    }

    fn rotate(
        &self,
        inputs: [Tensor<4>; 3],
        key_counts: Vec<usize>,
        starts: Option<Tensor<2, Int>>,
    ) -> CommResult<Tensor<4>> {
        let [query, key, value] = inputs.clone().map(Tensor::without_autodiff);
        let rotation = Rotation {
            ring: self.ring.clone(),
            is_causal: self.is_causal,
            tile: self.tile,
            query,
            own: Tensor::cat(vec![key, value], 3),
            key_counts,
            starts: starts.map(Tensor::without_autodiff),
        };
        let attended = rotation.forward().map_err(explain)?;
        let output = attended.output.clone().cast(inputs[0].dtype());
        let (ring, zeros) = (self.ring.clone(), autograd::zeros_for(&output));
        Ok(autograd::operation(
            inputs.map(Tensor::into_dispatch).to_vec(),
            output,
            move |gradient| {
                if !signature::circulate(&ring, gradient.is_some())
                    .map_err(explain)?
                    .contains(&true)
                {
                    return Ok(vec![None; 3]);
                }
                let gradient = gradient.unwrap_or_else(zeros);
                let gradients = rotation.backward(attended, gradient).map_err(explain)?;
                Ok(gradients.map(|gradient| Some(gradient.into_dispatch())).to_vec())
            },
        ))
    }
}

/// The same on one rank with no group, which may thus be elastic.
pub(crate) fn attend_in_tiles(
    inputs: [Tensor<4>; 3],
    is_causal: bool,
    starts: Option<Tensor<2, Int>>,
) -> CommResult<Tensor<4>> {
    let alone = RingAttention { ring: Ring(None), is_causal, tile: tiles::DEFAULT_TILE };
    Signature::of(&inputs, is_causal, alone.tile)
        .map_err(|refusal| invalid(refusal).context("attention"))?;
    let keys = inputs[1].dims()[2];
    alone.rotate(inputs, vec![keys], starts)
}

fn explain(error: CommError) -> CommError {
    error.context("ring attention")
}
