//! A backward pass that hands over each gradient as it lands.
//!
//! Burn has no gradient hook, and an identity operation on a parameter runs only at the very end
//! of the pass. So one operation goes on the loss. It runs first, and swaps the pass's container of
//! gradients for one that reports every registration. That constructor is public but meant for
//! Burn's own use.

use std::cell::Cell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use burn::Tensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    AutodiffBackend, Backend, Dispatch, DispatchKindConversion, DispatchTensor, TensorPrimitive,
};
use burn::tensor::container::TensorContainer;
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::{DistributedRegistration, GradID, Gradients};
use burn_autodiff::ops::{Backward, Ops};
use burn_autodiff::{Autodiff, NodeId};
use parking_lot::Mutex;

use super::backend::{OnBackend, dispatched, primitive, with_backend};
use super::node::guard;
use super::placeholders::Placeholders;
use crate::flat::plus;
use crate::floats::flattened;

thread_local! {
    /// The greatest depth from which a backward pass on this thread has started.
    pub(super) static DEEPEST: Cell<usize> = const { Cell::new(0) };
}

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
    let (receive, placeholders): (Receiver, _) = (Arc::new(receive), Placeholders::default());
    let attach = Attach { leaves, receive: receive.clone(), placeholders: placeholders.clone() };
    let mut gradients = placeholders.during(|| Dispatch::backward(attach.to(loss)));

    // The hook leaves behind the gradients on another backend than the loss's.
    for (key, leaf) in leaves {
        if let Some(gradient) = Dispatch::grad_remove(leaf, &mut gradients)
            && !placeholders.take(guard(leaf).id())
        {
            receive(*key, flattened(gradient));
        }
    }
}

/// Runs backward from `loss`, and returns the flat gradient of each of `leaves`. `others` get theirs as in
/// [`backward`].
pub(crate) fn gradients_of(
    loss: Tensor<1>,
    leaves: Vec<DispatchTensor>,
    others: &[Leaf],
    receive: impl Fn(usize, Tensor<1>) + Send + Sync + 'static,
) -> Vec<Option<Tensor<1>>> {
    let (count, sums) = (leaves.len(), Arc::new(Mutex::new(vec![None; leaves.len()])));
    let others = others.iter().map(|(key, leaf)| (count + key, leaf.clone()));
    let (all, shared) =
        (Vec::from_iter(leaves.into_iter().enumerate().chain(others)), sums.clone());
    backward(loss, &all, move |key, gradient| match key.checked_sub(count) {
        Some(key) => receive(key, gradient),
        None => {
            let sum: &mut Option<_> = &mut shared.lock()[key];
            *sum = plus(sum.take(), Some(gradient));
        }
    });
    std::mem::take(&mut *sums.lock())
}

/// Burn's `backward` from a tracked `loss`, with no gradient for a leaf that got only placeholders.
pub(crate) fn gradients(loss: Tensor<1>) -> burn::tensor::Gradients {
    let (device, placeholders) = (loss.device(), Placeholders::default());
    let receive = Arc::new(|_, _| {});
    let hooked = Attach { leaves: &[], receive, placeholders: placeholders.clone() }.to(loss);
    let mut gradients = placeholders.during(|| Tensor::<1>::from_dispatch(hooked).backward());
    if placeholders.end() {
        // Only the hook can reach into the container, and only a registration calls the hook.
        let leaf = Tensor::<1>::zeros([1], &device).require_grad();
        leaf.grad_replace(&mut gradients, leaf.clone().inner());
        leaf.grad_remove(&mut gradients);
    }
    gradients
}

/// A tensor that requires a gradient, and the key under which the gradient is reported.
pub(crate) type Leaf = (usize, DispatchTensor);

type Receiver = Arc<dyn Fn(usize, Tensor<1>) + Send + Sync>;

/// Puts the hook on the loss.
struct Attach<'a> {
    leaves: &'a [Leaf],
    receive: Receiver,
    placeholders: Placeholders,
}

impl Attach<'_> {
    fn to(self, loss: Tensor<1>) -> DispatchTensor {
        let loss = loss.into_dispatch();
        with_backend(&loss, self).unwrap_or(loss)
    }
}

impl OnBackend for Attach<'_> {
    type Output = DispatchTensor;

    fn run<B: Backend, C: CheckpointStrategy>(
        self,
        loss: FloatTensor<Autodiff<B, C>>,
    ) -> DispatchTensor
    where
        DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B, C>>,
    {
        let key =
            |(key, leaf): &Leaf| Some((primitive::<Autodiff<B, C>>(leaf.clone())?.id(), *key));
        let keys = self.leaves.iter().filter_map(key).collect();
        let Self { receive, placeholders, .. } = self;
        let hook = Hook::<B> { keys, receive, placeholders, backend: PhantomData };
        let (value, node) = loss.into_parts();
        dispatched::<Autodiff<B, C>>(hook.prepare::<C>([node]).compute_bound().stateless(value))
    }
}

/// The operation on the loss, which then stays in the container to hear of registrations.
struct Hook<B> {
    keys: HashMap<NodeId, usize>,
    receive: Receiver,
    placeholders: Placeholders,
    backend: PhantomData<B>,
}

impl<B: Backend> Backward<B, 1> for Hook<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, operation: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        DEEPEST.set(DEEPEST.get().max(operation.node.order));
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
        self.placeholders.registered(*node, container);
        // Backward never reads a leaf's gradient. Taking it away spares a copy, and makes the next
        // registration hold only what is new.
        if let Some(&key) = self.keys.get(node)
            && let Some(gradient) = container.remove::<TensorPrimitive<B>>(&node.value)
            && !self.placeholders.take(*node)
        {
            (self.receive)(key, flattened(dispatched::<B>(gradient.tensor())));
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
