use burn_flex::{Flex, FlexDevice};
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::quantization::QuantScheme;
use burnring_router::burn::backend::{
    Backend, BoolStore, DType, FloatDType, Shape, TensorData, TensorMetadata,
};
use burnring_router::{Channel, RunnerChannel, client};

use crate::support::*;

#[test]
fn every_dtype_survives_every_kind_of_move() {
    use DType::*;
    let numbers = [F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
    let bools = [BoolStore::Native, BoolStore::U8, BoolStore::U32].map(Bool);
    everywhere(|[home, a1, b1, a2, _]| {
        let source = TensorData::from([[0u8, 1, 2], [30, 0, 50]]);
        let truth = source.clone().convert::<bool>();
        let samples = numbers.map(|dtype| source.clone().convert_dtype(dtype)).into_iter();
        let samples = samples.chain(bools.map(|dtype| truth.clone().convert_dtype(dtype)));
        for data in samples.chain([TensorData::zeros::<f32, _>([0, 3])]) {
            let mut tensor = Tensor::from_data(data.clone(), &client::<Channel>(&home));
            for device in [a1, b1, a2, a1, home] {
                tensor = moved(tensor, device);
                assert_eq!(tensor.device(), device);
                assert_eq!(tensor.clone().into_data().unwrap(), data, "on {device}");
            }
        }
    });
}

#[test]
fn quantized_tensors_move_and_compute_as_on_flex() {
    fn run<X: Backend>(devices: [X::Device; 3]) -> [TensorData; 2] {
        let data = TensorData::from([[0.5f32, -1.0, 2.0, 3.5], [4.0, -6.0, 7.0, 0.25]]);
        let tensor = X::float_from_data(data, &devices[0]);
        let tensor = X::quantize_dynamic(tensor, &QuantScheme::default());
        let stored = burn_std::future::block_on(X::q_into_data(tensor)).unwrap();
        let tensor = X::q_to_device(X::q_from_data(stored.clone(), &devices[0]), &devices[1]);
        let tensor = X::q_to_device(X::q_flip(tensor, &[1]), &devices[2]);
        let tensor = X::q_permute(X::q_swap_dims(tensor, 0, 1), &[1, 0]);
        let tensor = X::dequantize(X::q_reshape(tensor, Shape::new([8])), FloatDType::F32);
        [stored, burn_std::future::block_on(X::float_into_data(tensor)).unwrap()]
    }
    let expected = run::<Flex>([FlexDevice; 3]);

    everywhere(|[home, a1, _, a2, _]| assert_eq!(run::<B>([home, a1, a2]), expected));
}

#[test]
fn a_moved_clone_and_its_source_are_independent() {
    everywhere(|[home, a1, _, a2, _]| {
        for (from, to) in [(home, a1), (a1, a2), (a2, home)] {
            let source = floats(&[1.0, 2.0], from);
            let copy = plus(moved(source.clone(), to), 10.0);

            assert_eq!(values(plus(source, 100.0)), [101.0, 102.0]);
            assert_eq!(values(copy), [11.0, 12.0]);
        }
    });
}

#[test]
fn large_tensors_cross_in_both_directions_at_once() {
    everywhere(|[_, a1, _, a2, _]| {
        let ramp =
            |start: usize| (start..start + (1 << 20)).map(|it| it as f32).collect::<Vec<_>>();
        let (mut left, mut right) = (floats(&ramp(0), a1), floats(&ramp(7), a2));
        for _ in 0..5 {
            (left, right) = (moved(right, a1), moved(left, a2));
        }
        assert!(values(left) == ramp(7) && values(right) == ramp(0));
    });
}

#[test]
fn a_tensor_that_is_dropped_on_its_way_leaves_nothing() {
    everywhere(|[home, a1, _, a2, _]| {
        drop(moved(moved(moved(floats(&[1.0], home), a1), a2), home));
        floats(&[1.0], a1)
            .with_ir(|tensor, client| drop(Channel::get_tensor_handle(&tensor, client)));
    });
}

#[test]
fn a_move_blocks_neither_the_caller_nor_the_targets_other_work() {
    let gate = Gate::default();
    let (source, target) = (local(gate.before(flex("source"))), local(flex("target")));

    let held_up = moved(custom("wait", floats(&[1.0], source)), target);

    assert_eq!(values(plus(floats(&[5.0], target), 1.0)), [6.0]);
    gate.open();
    assert_eq!(values(B::float_neg(held_up)), [-1.0]);
}
