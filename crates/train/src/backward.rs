//! A backward pass that hands over each gradient as it lands.
//!
//! Burn has no gradient hook, and an identity operation on a parameter runs only at the very end
//! of the pass. So one operation goes on the loss. It runs first, and swaps the pass's container of
//! gradients for one that reports every registration. That constructor is public but meant for
//! Burn's own use, so this is the only module that knows of it.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use burn::Tensor;
use burn::backend::{
    AutodiffBackend, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor,
    TensorPrimitive,
};
use burn::tensor::container::TensorContainer;
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn_autodiff::grads::{DistributedRegistration, GradID, Gradients};
use burn_autodiff::ops::{Backward, Ops, OpsKind};
use burn_autodiff::{Autodiff, NodeId};

use crate::parameters::flattened;

/// Runs backward from `loss`, and gives `receive` each contribution to the gradient of a leaf,
/// flattened, with the leaf's key. A leaf that was used twice gets two contributions.
pub(crate) fn backward(
    loss: Tensor<1>,
    leaves: &[Leaf],
    receive: impl Fn(usize, Tensor<1>) + Send + Sync + 'static,
) {
    if !loss.is_tracked() {
        return;
    }
    let receive: Receiver = Arc::new(receive);
    let loss = loss.into_dispatch();
    let hooked = with_hook(&loss, leaves, &receive);
    let mut gradients = Dispatch::backward(hooked.unwrap_or(loss));

    // The hook leaves behind the gradients on another backend than the loss's.
    for (key, leaf) in leaves {
        if let Some(gradient) = Dispatch::grad_remove(leaf, &mut gradients) {
            receive(*key, flattened(gradient));
        }
    }
}

/// A tensor that requires a gradient, and the key under which the gradient is reported.
pub(crate) type Leaf = (usize, DispatchTensor);

type Receiver = Arc<dyn Fn(usize, Tensor<1>) + Send + Sync>;

/// Returns `loss` with the hook on it, whichever backend it is on.
///
/// Burn exports a backend's type only if the program enabled it, which this crate's features
/// cannot tell. An inner glob import shadows an outer one, so each name below is Burn's backend
/// where that exists and [`Absent`] where it does not.
#[allow(unused_imports, deprecated)]
fn with_hook(loss: &DispatchTensor, leaves: &[Leaf], receive: &Receiver) -> Option<DispatchTensor> {
    use absent::*;
    {
        use burn::backend::*;
        let hooks = [Flex::hook, Cube::hook, LibTorch::hook, NdArray::hook, Remote::hook];
        hooks.into_iter().find_map(|hook| hook(loss, leaves, receive))
    }
}

#[allow(unused_imports)]
mod absent {
    pub(super) use super::{
        Absent as Cube, Absent as Flex, Absent as LibTorch, Absent as NdArray, Absent as Remote,
    };
}

#[allow(dead_code)]
struct Absent;

trait Hookable {
    /// Returns `loss` with the hook on it, or `None` if it is on another backend.
    fn hook(loss: &DispatchTensor, leaves: &[Leaf], receive: &Receiver) -> Option<DispatchTensor>;
}

impl Hookable for Absent {
    fn hook(_: &DispatchTensor, _: &[Leaf], _: &Receiver) -> Option<DispatchTensor> {
        None
    }
}

impl<B: Backend> Hookable for B
where
    DispatchTensor: DispatchKindConversion<B>
        + DispatchKindConversion<Autodiff<B, NoCheckpointing>>
        + DispatchKindConversion<Autodiff<B, BalancedCheckpointing>>,
{
    fn hook(loss: &DispatchTensor, leaves: &[Leaf], receive: &Receiver) -> Option<DispatchTensor> {
        Hook::<B>::attach::<NoCheckpointing>(loss, leaves, receive)
            .or_else(|| Hook::<B>::attach::<BalancedCheckpointing>(loss, leaves, receive))
    }
}

/// The operation on the loss, which then stays in the container to hear of registrations.
struct Hook<B> {
    keys: HashMap<NodeId, usize>,
    receive: Receiver,
    backend: PhantomData<B>,
}

impl<B: Backend> Hook<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn attach<C: CheckpointStrategy>(
        loss: &DispatchTensor,
        leaves: &[Leaf],
        receive: &Receiver,
    ) -> Option<DispatchTensor>
    where
        DispatchTensor: DispatchKindConversion<Autodiff<B, C>>,
    {
        let tracked = |tensor: &DispatchTensor| {
            let tensor = DispatchTensor::try_into_backend(tensor.clone());
            tensor.ok().map(BackendTensor::<Autodiff<B, C>>::float)
        };
        let (value, node) = tracked(loss)?.into_parts();
        let keys = leaves.iter().filter_map(|(key, leaf)| Some((tracked(leaf)?.id(), *key)));
        let hook = Self { keys: keys.collect(), receive: receive.clone(), backend: PhantomData };
        let hooked = match hook.prepare::<C>([node]).compute_bound().stateful() {
            OpsKind::Tracked(operation) => operation.finish((), value),
            OpsKind::UnTracked(operation) => operation.finish(value),
        };
        Some(DispatchTensor::from_backend(BackendTensor::<Autodiff<B, C>>::Float(hooked)))
    }
}

impl<B: Backend> Backward<B, 1> for Hook<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, operation: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let seed = gradients.consume::<B>(&operation.node);
        if let [Some(loss)] = operation.parents {
            // Nothing is lost: the old container held only the seed, and the new one seeds itself.
            *gradients = Gradients::new_distributed::<B>(loss, seed, Box::new(self));
        }
    }
}

impl<B: Backend> DistributedRegistration for Hook<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn on_register(&mut self, node: &NodeId, container: &mut TensorContainer<GradID>) {
        // Backward never reads a leaf's gradient. Taking it away spares a copy, and makes the next
        // registration hold only what is new.
        if let Some(&key) = self.keys.get(node)
            && let Some(gradient) = container.remove::<TensorPrimitive<B>>(&node.value)
        {
            let gradient = BackendTensor::<B>::Float(gradient.tensor());
            (self.receive)(key, flattened(DispatchTensor::from_backend(gradient)));
        }
    }
}

impl<B> std::fmt::Debug for Hook<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use parking_lot::Mutex;

    use super::*;

    /// The contributions of `loss = ((x * a) * b * a).sum()` with x = 5, a = 2 and b = 3.
    fn contributions(device: &Device) -> Vec<(usize, f32)> {
        let value = |value: f32| Tensor::<2>::from_data([[value]], device);
        let [a, b, unused] = [2.0, 3.0, 7.0].map(|leaf| value(leaf).require_grad());
        let loss = (value(5.0) * a.clone() * b.clone() * a.clone()).sum();
        let leaves: Vec<Leaf> =
            [a, b, unused].map(Tensor::into_dispatch).into_iter().enumerate().collect();

        let landed = Arc::new(Mutex::new(Vec::new()));
        let log = landed.clone();
        backward(loss, &leaves, move |key, gradient| {
            log.lock().push((key, gradient.into_scalar()))
        });
        landed.lock().clone()
    }

    #[test]
    fn each_use_of_a_leaf_is_reported_in_the_order_of_the_pass() {
        let device = Device::flex().autodiff();
        let expected = [(0, 30.0), (1, 20.0), (0, 30.0)];

        assert_eq!(contributions(&device), expected);
        assert_eq!(contributions(&device.gradient_checkpointing()), expected);
    }

    #[test]
    fn a_loss_that_reads_no_leaf_has_no_gradients() {
        let device = Device::flex().autodiff();
        let leaf = Tensor::<1>::ones([1], &device).require_grad().into_dispatch();

        backward(Tensor::ones([1], &device), &[(0, leaf)], |key, _| panic!("{key} landed"));
    }
}
