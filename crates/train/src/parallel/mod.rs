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
