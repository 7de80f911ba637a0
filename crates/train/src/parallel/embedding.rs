//! An embedding that is split by vocabulary.

use std::ops::Range;

use burn::module::Module;
use burn::nn::{Embedding, EmbeddingConfig};
use burn::tensor::module::{embedding, linear};
use burn::tensor::{Bool, DType, Device, IndexingUpdateOp, Int, IntDType, Tensor};
use burnring_core::CommResult;
use burnring_group::{Payload, ProcessGroup};

use super::collectives::{shared_input, sum_of_shares};
use super::invalid;
use super::shares::{Origin, own_share, unadapted};
use crate::autograd;
use crate::checks::Check;
use crate::floats::{is_half, widened};
use crate::placement::{Piece, Region, shape_of};

/// An [`Embedding`] of which each rank holds some words. All ranks pass the same tokens and get the
/// same vectors.
///
/// ```
/// # use burn::{nn::{EmbeddingConfig, loss::CrossEntropyLossConfig}, prelude::*};
/// # use burnring_train::parallel::{ParallelCrossEntropy, ParallelEmbedding};
/// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
/// let words = ParallelEmbedding::init(&EmbeddingConfig::new(101, 8), &group, &device)?;
/// let hidden = words.forward(Tensor::from_data([[7, 100, 3]], &device))?;
///
/// let own_logits = words.logits(hidden.reshape([3, 8]))?;
/// let cross_entropy = ParallelCrossEntropy::new(&CrossEntropyLossConfig::new(), &group)?;
/// let loss = cross_entropy.forward(own_logits, Tensor::from_data([100, 3, 0], &device))?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[derive(Module, Debug)]
pub struct ParallelEmbedding {
    /// This rank's rows of the `[n_embedding, d_model]` table.
    pub weight: Piece<2>,
    #[module(skip)]
    pub(crate) group: ProcessGroup,
}

impl ParallelEmbedding {
    /// Like [`ColumnParallelLinear::init`](super::ColumnParallelLinear::init).
    ///
    /// # Errors
    ///
    /// If there are more ranks than words.
    pub fn init(
        config: &EmbeddingConfig,
        group: &ProcessGroup,
        device: &Device,
    ) -> CommResult<Self> {
        Self::cut(config.init(device), Origin::Drawn(&config.initializer), group)
    }

    /// Keeps this rank's words of `whole`, which is the same on all ranks.
    pub fn from_whole(whole: Embedding, group: &ProcessGroup) -> CommResult<Self> {
        Self::cut(whole, Origin::Whole, group)
    }

    /// Maps `[batch, tokens]` to `[batch, tokens, d_model]`. Every rank must call it.
    ///
    /// # Errors
    ///
    /// Also if a token is not in the vocabulary. On a GPU in a trainer's step, that step has the error.
    #[track_caller]
    pub fn forward(&self, tokens: Tensor<2, Int>) -> CommResult<Tensor<3>> {
        let _line = crate::user_line::here().enter();
        let region = self.weight.region();
        let own = require_known(&tokens, region.whole()[0]).and_then(|()| {
            let (rows, elsewhere) = locate(tokens, region.ranges().remove(0));
            Ok(look_up(unadapted(&self.weight)?, rows).mask_fill(elsewhere.unsqueeze_dim(2), 0.0))
        });
        sum_of_shares(&self.group, own)
    }

    /// The output layer that is tied to the embedding. It maps `[.., d_model]`, which all ranks hold
    /// alike, to the logits of this rank's words.
    #[track_caller]
    pub fn logits<const D: usize>(&self, hidden: Tensor<D>) -> CommResult<Tensor<D>> {
        let _line = crate::user_line::here().enter();
        let (shape, width) = (hidden.dims(), self.weight.region().whole()[1]);
        if shape.last() != Some(&width) {
            return Err(invalid(format_args!(
                "an embedding of width {width} cannot take {shape:?}"
            )));
        }
        Ok(linear(shared_input(&self.group, hidden), unadapted(&self.weight)?.transpose(), None))
    }

    fn cut(whole: Embedding, origin: Origin, group: &ProcessGroup) -> CommResult<Self> {
        let shape = shape_of(&whole.weight);
        let region = Region::all(&shape).narrow(0, own_share(group, shape[0], "words")?);
        Ok(Self { weight: origin.piece(whole.weight, region), group: group.clone() })
    }
}

/// Burn's `embedding`, whose backward would add up the gradients of a word's uses in the table's type.
pub(crate) fn look_up(table: Tensor<2>, tokens: Tensor<2, Int>) -> Tensor<3> {
    let (shape, dtype) = (table.shape(), table.dtype());
    if !is_half(dtype) || !table.is_tracked() {
        return embedding(table, tokens);
    }
    let tokens = tokens.without_autodiff();
    let vectors = embedding(table.clone().without_autodiff(), tokens.clone());
    autograd::unary(table, vectors, move |gradient| {
        let sums = Tensor::<2>::zeros(shape, (&gradient.device(), DType::F32));
        let (words, terms) = (tokens.flatten(0, 1), widened(gradient).flatten(0, 1));
        Ok(sums.select_assign(0, words, terms, IndexingUpdateOp::Add).cast(dtype))
    })
}

/// Refuses a token that no rank holds, which would otherwise pass for zeros.
pub(super) fn require_known(tokens: &Tensor<2, Int>, words: usize) -> CommResult<()> {
    let (tokens, (_, unknown)) = (tokens.clone(), locate(tokens.clone(), 0..words));
    let explain = move || {
        let first =
            tokens.into_host()?.0.iter::<i64>().find(|token| !(0..words as i64).contains(token));
        Ok(invalid(format_args!("token {} is not among the {words} words", first.unwrap_or(-1))))
    };
    Check::none_of(unknown, explain).require()
}

/// Returns each token's index among the `own` words, and whether it is another rank's instead.
pub(super) fn locate(
    tokens: Tensor<2, Int>,
    own: Range<usize>,
) -> (Tensor<2, Int>, Tensor<2, Bool>) {
    let tokens = signed(tokens);
    let nearest = tokens.clone().clamp(own.start as i64, own.end as i64 - 1);
    (nearest.clone() - own.start as i64, nearest.not_equal(tokens))
}

/// `tokens` in a type that can hold the number of any word.
pub(super) fn signed(tokens: Tensor<2, Int>) -> Tensor<2, Int> {
    match tokens.dtype() {
        DType::I64 | DType::I32 => tokens,
        _ => tokens.cast(IntDType::I32),
    }
}
