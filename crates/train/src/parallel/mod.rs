//! Collectives and layers for a model that is split over ranks.
//!
//! - Collectives that Burn can differentiate: [`all_reduce`], [`all_gather`], [`reduce_scatter`],
//!   [`all_to_all`], [`ring_shift`], [`fan_out`] and [`split`].
//! - Tensor parallelism, where every rank runs the same batch through its share of each layer:
//!   [`ColumnParallelLinear`], [`RowParallelLinear`], [`ParallelAttention`], [`ParallelEmbedding`]
//!   and [`ParallelCrossEntropy`]. A layer of your own holds its share in a [`Piece`].
//! - Sequence parallelism, where every rank runs its share of the tokens: [`RingAttention`].
//!
//! Backward through any of them communicates. Run it in a [`Trainer`](crate::Trainer) or in
//! [`differentiate()`], which keep the ranks in step and return its failures.
//!
//! Results and gradients match one process up to float rounding, on any backend and for sizes that
//! do not divide evenly. Every rank of a group must make the same calls. In an elastic job, only a
//! model that [`Trainer::build`](crate::Trainer::build) makes may communicate.
//!
//! # Collectives
//!
//! | Function | Result on each rank | Backward |
//! |---|---|---|
//! | `all_reduce` | The sum | The sum, or nothing for a repeated loss |
//! | `all_gather` | All tensors, joined | Reduce-scatter, or the rank's own part for a repeated loss |
//! | `reduce_scatter` | Its share of the sum | All-gather |
//! | `all_to_all`, `all_to_all_sized` | Its share of each rank's tensor, joined | The reverse exchange |
//! | `ring_shift` | The tensor of an earlier rank | The reverse shift |
//! | `fan_out` | The input, which all ranks hold alike | The sum |
//! | `split` | Its share of an input that all ranks hold alike | All-gather |
//!
//! Each call starts with a small exchange of shapes and arguments. If they do not fit, all ranks
//! get an error, which itself leaves the group usable. If any rank's input needs a gradient, all
//! ranks take part in backward. Under a [repeated](Losses::Repeated) loss, a tensor that all ranks
//! hold must pass through `fan_out` or `split` before any work that differs by rank.
//!
//! # Tensor-parallel layers
//!
//! A "whole" tensor is the same on all ranks. The first `len % ranks` ranks get one more output,
//! head or word than the others.
//!
//! | Layer | Input | Output | All-reduces, forward + backward |
//! |---|---|---|---|
//! | `ColumnParallelLinear` | whole | share | 0 + 1 |
//! | `RowParallelLinear` | share | whole | 1 + 0 |
//! | `ParallelAttention` | whole | whole | 1 + 1, or 1 + 3 with separate keys and values |
//! | `ParallelEmbedding` | whole | whole | 1 + 0 |
//! | `ParallelEmbedding::logits` | whole | share | 0 + 1 |
//! | `ParallelCrossEntropy` | share | whole | 1 + 0, and an all-gather, each of a few numbers per target |
//!
//! To get whole logits, as for generating text, call `all_gather` with `Losses::Repeated`.
//!
//! A layer's `init` draws its weights a few rows at a time, so no rank holds the whole matrix,
//! except with an orthogonal initializer or `LinearLayout::Col`. Ranks with one seed get the shares
//! of one model. On Flex it is the model that Burn's own layers draw from that seed. Parameters
//! keep the names of Burn's layers, so a checkpoint loads with any number of ranks, or into the
//! unsplit model.
//!
//! ## Weights that are not split
//!
//! Every rank computes the whole gradient of a weight that is not split, such as a `LayerNorm`'s.
//! The trainer gives all of them the first rank's gradient, so that rounding cannot make the copies
//! differ.
//!
//! If such a weight works on a share, as a norm of each head does between a column and a row layer,
//! each rank finds only a part of its gradient. In forward, pass the weight's value through
//! [`fan_out`], and run a copy of the layer whose parameter is `Param::initialized(id, value)`,
//! with the original's `id`.
//!
//! Without that, the step ends with an error that names the weight. The trainer reports a gradient
//! that differs from the first rank's by more than a sixteenth of its norm, plus an allowance for
//! gradients that are all rounding. The allowance is 0.001% of the norm of all such gradients, or
//! 1% for half floats on unlike devices.
//!
//! ## Limits
//!
//! - A layer needs at least one output, head or word for each rank.
//! - The optimizer of a split weight must be element-wise, as SGD, Adam, AdamW, AdaGrad, Adan,
//!   Lion, RMSprop and clipping by value are. Muon, LAMB, Adafactor and clipping by each tensor's
//!   norm are refused.
//! - Dropout on a whole tensor needs the same mask on all ranks. A trainer seeds them alike, and
//!   without one you must do so. Put no dropout on a share, since shares of unequal size leave the
//!   generators in different states. `ParallelAttention`'s own dropout is safe.
//! - A split layer refuses a LoRA adapter. `from_whole` merges one that the whole layer has.
//! - `ParallelAttention` has no key-value cache, and does not return its attention weights.
//! - Burn's `save_file`, `into_record` and stores panic on a split layer, before they write
//!   anything.

mod attention;
mod collectives;
mod common;
mod cross_entropy;
mod differentiate;
mod embedding;
mod heads;
mod linear;
mod ring;
mod shares;

pub(crate) use collectives::shared_input;
pub(crate) use common::invalid;
pub(crate) use embedding::look_up;
pub(crate) use heads::{attention_weights, by_head, by_token};
pub(crate) use shares::{Origin, own_share};

pub use crate::placement::{Piece, Region};
pub use attention::{AttentionInput, ParallelAttention};
pub use collectives::{
    Losses, all_gather, all_reduce, all_to_all, all_to_all_sized, fan_out, reduce_scatter,
    ring_shift, split,
};
pub use cross_entropy::ParallelCrossEntropy;
pub use differentiate::differentiate;
pub use embedding::ParallelEmbedding;
pub use linear::{ColumnParallelLinear, RowParallelLinear};
pub use ring::RingAttention;
pub(crate) use ring::attend_in_tiles;
