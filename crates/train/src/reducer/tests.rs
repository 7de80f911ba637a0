use std::sync::Arc;

use burn::backend::Flex;
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::Device;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::NoCheckpointing;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};
use burnring_testkit::on_threads;
use parking_lot::Mutex;

use super::*;
use crate::backward::backward;
use crate::parameters::Parameters;

/// Backward reaches `middle` last, which neither the order of declaration nor its reverse expects.
#[derive(Module, Debug)]
struct Stack {
    second: Linear,
    middle: Linear,
    third: Linear,
}

#[test]
fn buckets_are_summed_while_backward_still_runs() {
    let seen = on_threads(3, |group| {
        let device = Device::flex().autodiff();
        let layer = || LinearConfig::new(4, 4).init(&device);
        let model = Stack { second: layer(), middle: layer(), third: layer() };
        let parameters = Parameters::of(&model);
        let reducer = Arc::new(Mutex::new(Reducer::new(group, parameters.slots.clone(), Some(1))));
        let seen = Arc::new(Mutex::new(Vec::new()));

        for _ in 0..3 {
            let hidden = model.middle.forward(Tensor::<2>::ones([2, 4], &device));
            let hidden = Pause { reducer: reducer.clone(), seen: seen.clone() }.after(hidden);
            let loss = model.third.forward(model.second.forward(hidden)).sum();
            reducer.lock().begin_step();
            reducer.lock().begin_final_pass();
            let shared = reducer.clone();
            backward(loss, &parameters.leaves(&model), move |slot, gradient| {
                shared.lock().add(slot, gradient, 1.0);
            });
            reducer
                .lock()
                .finish(Ok(Tally::default()), Wishes::default(), &mut Duration::default())
                .unwrap()
                .unwrap();
        }
        seen.lock().clone()
    });

    // The first step only learns the order. Then the weights of two layers are summed on all ranks
    // before backward reaches the last. Burn reshapes a bias, which makes its gradient land late.
    assert_eq!(seen, [[0, 2, 2]; 3]);
}

/// An operation that holds backward up until the buckets in flight are done, and counts them.
struct Pause {
    reducer: Arc<Mutex<Reducer>>,
    seen: Arc<Mutex<Vec<usize>>>,
}

impl Pause {
    fn after(self, tensor: Tensor<2>) -> Tensor<2> {
        let (value, node) = tensor.try_into_primitive::<Autodiff<Flex>>().unwrap().into_parts();
        let output = self.prepare::<NoCheckpointing>([node]).compute_bound().stateless(value);
        Tensor::from_primitive::<Autodiff<Flex>>(output)
    }
}

impl Backward<Flex, 1> for Pause {
    type State = ();

    fn backward(self, operation: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let reducer = self.reducer.lock();
        for bucket in &reducer.round.in_flight {
            while !bucket.as_ref().unwrap().is_done() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.seen.lock().push(reducer.round.in_flight.len());
        unary::<Flex, _>(operation.parents, operation.node, gradients, |gradient| gradient);
    }
}

impl std::fmt::Debug for Pause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Pause")
    }
}
