//! What a program sees of a step just before its update.

use std::collections::HashSet;
use std::fmt;

use burn::Tensor;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};

use crate::copies::Copies;
use crate::flat::read_together;
use crate::parameters::{Parameters, Role};
use crate::placement::Region;

pub(crate) type Hook = Box<dyn FnMut(&mut Update) -> CommResult<()> + Send>;

/// An update that is about to be made: see [`Trainer::before_update`](crate::Trainer::before_update).
///
/// Its gradients are those of the mean loss over all ranks. They are finite, and not clipped yet.
pub struct Update<'a> {
    pub(crate) number: u64,
    pub(crate) loss: f64,
    pub(crate) norm: f64,
    pub(crate) means: &'a mut [Option<Tensor<1>>],
    pub(crate) parameters: &'a Parameters,
    pub(crate) copies: &'a Copies,
    pub(crate) whole: &'a ProcessGroup,
    pub(crate) is_changed: bool,
    pub(crate) veto: Option<String>,
    /// That of a collective, after which the ranks are out of step whatever the hook returns.
    pub(crate) failure: Option<CommError>,
}

impl Update<'_> {
    /// The step's [number](crate::Step::number).
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The mean loss over all ranks.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// The L2 norm of the whole model's gradients, before the hook has changed any.
    pub fn gradient_norm(&self) -> f64 {
        self.norm
    }

    /// The name of each weight that has a gradient, the region of it that this rank updates, and the flat
    /// gradient of that. Under ZeRO, FSDP and tensor parallelism a region is a part of the weight.
    pub fn gradients(&self) -> impl Iterator<Item = (&str, &Region, &Tensor<1>)> {
        self.by_slot().map(|(slot, gradient)| {
            let holding = &self.parameters.stepped[slot];
            (holding.name.as_str(), &holding.region, gradient)
        })
    }

    /// Replaces each of the [`gradients`](Self::gradients) with what `change` makes of it. Clipping then
    /// works on the new ones. Every rank must call it, and it costs one more read of the device.
    ///
    /// # Errors
    ///
    /// If `change` returns another number of values. If ranks that have the same gradient change it
    /// differently, the step has the error.
    pub fn map_gradients(
        &mut self,
        mut change: impl FnMut(&str, &Region, Tensor<1>) -> Tensor<1>,
    ) -> CommResult<()> {
        self.is_changed = true;
        let Parameters { slots, stepped, .. } = self.parameters;
        for ((mean, slot), holding) in self.means.iter_mut().zip(slots).zip(stepped) {
            let Some(old) = mean.clone().filter(|_| slot.role == Role::Weight) else { continue };
            let ([len], new) = (old.dims(), change(&holding.name, &holding.region, old));
            if new.dims() != [len] {
                let (name, [new]) = (&holding.name, new.dims());
                let message = format!("the gradient of `{name}` has {len} values, and not {new}");
                return Err(CommError::new(ErrorKind::InvalidCall, message));
            }
            *mean = Some(new.without_autodiff().to_device(&slot.device).cast(slot.dtype));
        }
        Ok(())
    }

    /// The L2 norm of the present gradients of the weights whose names are `chosen`, wherever their parts
    /// are. Every rank must call it, and it reads the device.
    #[track_caller]
    pub fn norm_of(&mut self, chosen: impl Fn(&str) -> bool) -> CommResult<f64> {
        let _line = crate::user_line::here().enter();
        let norm = self.global_norm(&self.squares(chosen));
        Ok(norm.inspect_err(|error| self.failure = Some(error.clone()))??)
    }

    /// Has all ranks skip the step, even if only this one calls it.
    /// [`Step::skipped`](crate::Step::skipped) then names the rank and the `reason`.
    #[doc(alias = "veto")]
    pub fn skip(&mut self, reason: impl fmt::Display) {
        self.veto = Some(reason.to_string());
    }

    /// By slot, the sum of the squares of this rank's values.
    pub(crate) fn squares(
        &self,
        chosen: impl Fn(&str) -> bool,
    ) -> Result<Vec<(usize, f64)>, TensorError> {
        let own = self.by_slot().filter(|(slot, _)| chosen(&self.parameters.stepped[*slot].name));
        let (slots, means): (Vec<_>, Vec<_>) = own.unzip();
        let [sums] =
            read_together(|| [means.into_iter().map(|it| it.clone().square().sum()).collect()])?;
        Ok(slots.into_iter().zip(sums).collect())
    }

    /// Counts each value of the model once. The inner error is that of any rank's device.
    pub(crate) fn global_norm(
        &self,
        squares: &Result<Vec<(usize, f64)>, TensorError>,
    ) -> CommResult<Result<f64, TensorError>> {
        let repeated: HashSet<_> = self.copies.repeated().collect();
        let own = squares.as_ref().map_err(Clone::clone).map(|squares| {
            vec![squares.iter().filter(|it| !repeated.contains(&it.0)).map(|it| it.1).sum::<f64>()]
        });
        let sum = self.whole.all_reduce(Handle::from(own), ReduceOp::Sum)?;
        Ok(sum.into_result().map(|sum| sum[0].sqrt()))
    }

    fn by_slot(&self) -> impl Iterator<Item = (usize, &Tensor<1>)> {
        let means = self.means.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)));
        means.filter(|(slot, _)| self.parameters.slots[*slot].role == Role::Weight)
    }
}

impl fmt::Debug for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update")
            .field("number", &self.number)
            .field("loss", &self.loss)
            .field("gradient_norm", &self.norm)
            .finish_non_exhaustive()
    }
}
