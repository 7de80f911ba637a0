use std::borrow::Cow;

use burn_std::DType;
use burnring_core::{Rank, ReduceOp};
use burnring_ir::TensorError;
use burnring_trace::Arguments;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::hash::hash;
use crate::payload::{Input, Layout};

/// What the ranks must agree on in one round of a call, beside the call's name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Signature<'a> {
    pub(crate) op: Option<ReduceOp>,
    pub(crate) root: Option<Rank>,
    /// Any other arguments, as a message shows them.
    pub(crate) detail: Cow<'a, str>,
    pub(crate) offer: Offer<'a>,
    pub(crate) rows_may_differ: bool,
    /// Whether the payload is to stay on a card.
    pub(super) is_on_card: bool,
}

/// What a rank brings to a round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) enum Offer<'a> {
    #[default]
    Nothing,
    Tensor(Layout<'a>),
    /// It matches any tensor.
    Errored(TensorError),
    Refused(String),
}

impl<'a> Offer<'a> {
    /// It does not borrow `input`, whose bytes the round may write.
    pub(crate) fn of(input: &Input) -> Self {
        match input {
            Ok(tensor) => Self::Tensor(tensor.layout.clone()),
            Err(error) => Self::Errored(error.clone()),
        }
    }

    pub(super) fn is_unsound(&self) -> bool {
        matches!(self, Self::Errored(_) | Self::Refused(_))
    }
}

impl<'a> Signature<'a> {
    #[inline]
    pub(crate) fn new(offer: Offer<'a>) -> Self {
        Self { offer, ..Self::default() }
    }

    #[inline]
    pub(crate) fn of(layout: Layout<'a>) -> Self {
        Self::new(Offer::Tensor(layout))
    }

    #[inline]
    pub(crate) fn op(self, op: ReduceOp) -> Self {
        Self { op: Some(op), ..self }
    }

    #[inline]
    pub(crate) fn root(self, root: impl Into<Option<Rank>>) -> Self {
        Self { root: root.into(), ..self }
    }

    pub(crate) fn detail(self, detail: String) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub(crate) fn any_rows(self) -> Self {
        Self { rows_may_differ: true, ..self }
    }

    pub(crate) fn on_card(self, api: &'static str) -> Self {
        Self { is_on_card: true, detail: api.into(), ..self }
    }

    #[inline(always)]
    pub(super) fn recorded(&self) -> Arguments<'_> {
        let tensor = match &self.offer {
            Offer::Tensor(layout) => Some(layout.recorded()),
            _ => None,
        };
        Arguments { tensor, op: self.op, root: self.root }
    }

    /// A hash of what [`fixed_layout`](Self::fixed_layout) and the other arguments hold. Each step is
    /// one to one, so calls that differ in one number never collide.
    #[inline(always)]
    pub(super) fn fingerprint(&self, name: &str) -> u64 {
        let mix = |hash: u64, word: u64| {
            let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ product >> 32
        };
        let text = |text: &str| if text.is_empty() { 0 } else { xxh3_64(text.as_bytes()) };
        let op = self.op.map_or(0, |op| 1 + op as u64);
        let root = self.root.map_or(0, |root| 1 + root as u64);
        let call = mix(mix(text(name), text(&self.detail)), root << 8 | op);
        let Some((dtype, dimensions, shape, byte_len)) = self.fixed_layout() else { return call };
        let dtype = match dtype {
            DType::QFloat(scheme) => hash(&scheme),
            plain => text(plain.name()),
        };
        let sizes = [dimensions, byte_len].into_iter().chain(shape.iter().copied());
        sizes.fold(mix(call, dtype), |hash, size| mix(hash, size as u64))
    }

    /// The part of the offered tensor's layout that must be the same everywhere.
    #[inline(always)]
    pub(super) fn fixed_layout(&self) -> Option<(DType, usize, &[usize], usize)> {
        let Offer::Tensor(Layout { dtype, shape, byte_len }) = &self.offer else { return None };
        let free = usize::from(self.rows_may_differ).min(shape.len());
        Some((
            *dtype,
            shape.len(),
            &shape[free..],
            if self.rows_may_differ { 0 } else { *byte_len },
        ))
    }
}
