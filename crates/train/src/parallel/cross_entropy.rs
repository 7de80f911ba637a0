//! Cross-entropy over logits that are split by vocabulary.

use std::ops::Range;

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::tensor::{FloatDType, Int, Tensor};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::{Payload, ProcessGroup};

use super::collectives::sum_of_shares;
use super::embedding::{locate, require_known, signed};
use super::invalid;
use crate::checks::Check;
use crate::floats::widened;

/// Burn's `CrossEntropyLoss` for logits of which each rank has some classes. The ranks exchange a
/// few numbers for each target, and never the logits.
///
/// See [`ParallelEmbedding`](super::ParallelEmbedding) for an example.
#[derive(Module, Debug)]
pub struct ParallelCrossEntropy {
    #[module(skip)]
    config: CrossEntropyLossConfig,
    #[module(skip)]
    group: ProcessGroup,
}

impl ParallelCrossEntropy {
    /// Follows the pad tokens, class weights and label smoothing of `config`.
    ///
    /// # Errors
    ///
    /// If `config` is for probabilities and not logits, or has values that Burn would refuse.
    pub fn new(config: &CrossEntropyLossConfig, group: &ProcessGroup) -> CommResult<Self> {
        if !config.logits {
            return Err(invalid("a split cross-entropy takes logits, not probabilities"));
        }
        if let Some(smoothing) = config.smoothing.filter(|it| !(0.0..=1.0).contains(it)) {
            return Err(invalid(format_args!("a smoothing of {smoothing} is not from 0 to 1")));
        }
        if !config.weights.iter().flatten().all(|&weight| weight > 0.0) {
            return Err(invalid("the weights of a cross-entropy must be positive"));
        }
        Ok(Self { config: config.clone(), group: group.clone() })
    }

    /// Gives every rank the mean loss of the `targets` that are not padding, or 0 if all are.
    ///
    /// `logits` is `[targets, this rank's classes]`, and the classes go in order of rank. Every rank
    /// must call it.
    ///
    /// # Errors
    ///
    /// Also if the ranks' targets differ, or one is neither a class nor padding. On a GPU in a trainer's
    /// step, that step has the error.
    #[track_caller]
    pub fn forward(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> CommResult<Tensor<1>> {
        let _line = crate::user_line::here().enter();
        let (own, classes) = self.agree(logits.dims(), targets.dims()[0])?;
        let (dtype, logits) = (logits.dtype(), widened(logits));
        let (device, wide) = (logits.device(), logits.dtype());
        let targets = signed(targets.to_device(&device).unsqueeze_dim(1));
        let logits = logits.clone() - self.largest(logits, targets.clone())?;

        let pads = self
            .config
            .pad_tokens
            .iter()
            .flatten()
            .map(|&pad| targets.clone().equal_elem(pad as i64));
        let padding = pads.fold(targets.clone().not_equal(targets.clone()), Tensor::bool_or);
        let targets = targets.mask_fill(padding.clone(), 0);
        require_known(&targets, classes)?;
        let class_weights = match &self.config.weights {
            Some(weights) => Tensor::<1>::from_data(&weights[..], (&device, wide)),
            None => Tensor::ones([classes], (&device, wide)),
        };

        let (indices, elsewhere) = locate(targets.clone(), own.clone());
        let of_target = logits.clone().gather(1, indices).mask_fill(elsewhere, 0.0);
        let mut sums = vec![logits.clone().exp().sum_dim(1), of_target];
        if self.config.smoothing.is_some() {
            sums.push((logits * class_weights.clone().slice(own).unsqueeze_dim(0)).sum_dim(1));
        }
        let sums = sum_of_shares(&self.group, Ok(Tensor::cat(sums, 1)))?;
        let sum = |index| sums.clone().narrow(1, index, 1);

        let weights = class_weights.clone().select(0, locate(targets, 0..classes).0.squeeze_dim(1));
        let weights = weights.unsqueeze_dim(1).mask_fill(padding.clone(), 0.0);
        let log_total = sum(0).log();
        let mut terms = (log_total.clone() - sum(1)) * weights.clone();
        if let Some(smoothing) = self.config.smoothing {
            let uniform =
                (log_total * class_weights.sum().unsqueeze_dim(0) - sum(2)) / classes as f64;
            terms = terms * (1.0 - smoothing) + uniform * smoothing;
        }
        let total = weights.sum();
        let mean = terms.mask_fill(padding, 0.0).sum()
            / total.clone().mask_fill(total.equal_elem(0.0), 1.0);
        Ok(mean.cast(dtype))
    }

    /// Checks all ranks' shapes. Returns this rank's classes, and how many there are in all.
    #[track_caller]
    fn agree(&self, shape: [usize; 2], count: usize) -> CommResult<(Range<usize>, usize)> {
        let all = self.group.all_gather_object(&(shape, count))?;
        if let Some(odd) = all.iter().position(|(_, count)| *count != all[0].1) {
            return Err(other_targets(odd));
        }
        if let Some(odd) = all.iter().position(|(shape, _)| shape[0] != count || shape.contains(&0))
        {
            let message = format!("rank {odd} has logits {:?} for {count} targets", all[odd].0);
            return Err(invalid(message).about([odd]));
        }
        let classes_below = |rank| all[..rank].iter().map(|(shape, _)| shape[1]).sum::<usize>();
        let (first, classes) = (classes_below(self.group.rank()), classes_below(all.len()));
        if let Some(weights) = self.config.weights.as_ref().filter(|it| it.len() != classes) {
            return Err(invalid(format_args!("{} weights for {classes} classes", weights.len())));
        }
        Ok((first..first + shape[1], classes))
    }

    /// The largest of all ranks' logits for each target. The same message compares the ranks' `targets`.
    fn largest(&self, logits: Tensor<2>, targets: Tensor<2, Int>) -> CommResult<Tensor<2>> {
        let targets = targets.without_autodiff().cast(FloatDType::from(logits.dtype()));
        let own = Tensor::cat(vec![logits.without_autodiff().max_dim(1), targets], 1);
        let all = Tensor::stack::<3>(self.group.all_gather(own)?, 0);
        let targets = all.clone().narrow(2, 1, 1);
        let differ = (targets.clone() - targets.narrow(0, 0, 1)).not_equal_elem(0.0).any_dim(1);
        let explain = {
            let differ = differ.clone();
            move || {
                Ok(other_targets(differ.into_host()?.0.iter().position(|it: bool| it).unwrap_or(0)))
            }
        };
        Check::none_of(differ, explain).require()?;
        Ok(all.narrow(2, 0, 1).max_dim(0).squeeze_dim(0))
    }
}

fn other_targets(odd: usize) -> CommError {
    let message = format!(
        "ranks 0 and {odd} have different targets, but ranks that split a model must all have the same batch"
    );
    CommError::new(ErrorKind::Mismatch, message).about([0, odd])
}
