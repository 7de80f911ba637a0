use burnring_ir::{Handle, TensorError};
use burnring_router::burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burnring_router::burn::backend::{Backend, DType, FloatDType, Shape, TensorData};
use burnring_router::{Channel, DeviceLoss, RouterDevice, Runner, client};

use crate::support::*;

#[test]
fn a_panic_in_a_kernel_errors_exactly_its_dependants_on_any_device() {
    everywhere(|[home, a1, _, a2, _]| {
        let input = floats(&[1.0, 2.0], a1);
        let outside = B::int_from_data(TensorData::from([9i32]), &a1);
        let failed = B::float_select(input.clone(), 0, outside);
        let far = plus(moved(plus(moved(failed.clone(), a2), 1.0), home), 1.0);

        let (root, passed_on) = (failed.into_data().unwrap_err(), far.into_data().unwrap_err());

        assert!(root.root_cause().contains("out of bounds"), "{root}");
        assert_eq!((root.operation(), root.device()), (Some("select"), Some("a1")));
        assert_eq!(root.rank(), a1.rank());
        assert_eq!(passed_on, root.passed_on().passed_on());
        assert_eq!(values(plus(input, 1.0)), [2.0, 3.0]);
        assert_eq!(a1.sync(), Ok(()));
    });
}

#[test]
fn an_error_is_read_as_often_as_asked_and_reaches_burn_whole() {
    everywhere(|[_, a1, ..]| {
        let failed = floats(&[1.0], a1).fail("bad kernel");
        let error = failed.clone().into_data().unwrap_err();

        let for_burn = burn_std::future::block_on(B::float_into_data(failed)).unwrap_err();

        assert_eq!(error.root_cause(), "bad kernel");
        assert_eq!(for_burn.reason(), error.to_string());
    });
}

#[test]
fn all_outputs_of_a_failed_operation_are_errored_and_its_inputs_are_freed() {
    everywhere(|[_, a1, ..]| {
        let (good, bad) = (floats(&[1.0], a1), floats(&[2.0], a1).fail("first"));
        let sum = B::float_cat(vec![good.clone(), bad, good], 0);
        let (max, place) = B::float_max_dim_with_indices(sum, 0, DType::I32.into());

        assert_eq!(a1.live_handles(), Ok(2));
        assert_eq!([cause(max), cause(place)], ["first", "first"]);
    });
}

#[test]
fn a_refused_allocation_errors_its_tensor_and_not_the_process() {
    everywhere(|[_, a1, ..]| {
        let huge = Shape::new([1 << 30, 1 << 30]);
        let refused = B::float_zeros(huge.clone(), &a1, FloatDType::F32).into_data().unwrap_err();
        let view = B::float_expand(floats(&[3.0], a1), huge);
        let corner = B::float_slice(view.clone(), &[(0..1).into(), (0..2).into()]);

        assert_eq!(refused.root_cause(), format!("cannot allocate {} bytes", 1u64 << 62));
        assert_eq!(refused.operation(), Some("zeros"));
        assert_eq!(cause(view), refused.root_cause());
        assert_eq!(values(corner), [3.0, 3.0]);
    });
}

#[test]
fn misuse_is_an_error_that_says_what_to_do() {
    everywhere(|[home, a1, ..]| {
        let mixed = B::float_add(floats(&[1.0], home), floats(&[1.0], a1));

        assert!(cause(mixed).contains("move it here first"));
        assert!(cause(custom("blur", floats(&[1.0], a1))).contains("no custom operation blur"));
    });
}

#[test]
fn an_error_can_be_uploaded_in_place_of_data() {
    everywhere(|[_, a1, ..]| {
        let error = TensorError::new("disk full").in_operation("load");
        let handle = Handle::Errored(error.clone());
        let batch = Tensor::from_handle(handle, [2], DType::F32, &client::<Channel>(&a1));

        assert_eq!(plus(batch, 1.0).into_data(), Err(error.passed_on()));
    });
}

#[test]
fn a_lost_device_errors_what_it_held_and_what_it_was_to_write() {
    let loss = DeviceLoss::default();
    let (gpu, other) = (local(flex("gpu").lost_on(loss.clone())), local(flex("other")));
    let (held, earlier) = (floats(&[1.0], gpu), floats(&[1.0], gpu).fail("earlier"));
    let rescued = moved(held.clone(), other);
    other.sync().unwrap();

    loss.report("it fell off the bus");

    let error = gpu.sync().unwrap_err();
    assert_eq!(error.to_string(), "the device was lost: it fell off the bus (on gpu)");
    assert_eq!(moved(held, other).into_data(), Err(error.clone()));
    assert_eq!(moved(rescued.clone(), gpu).into_data(), Err(error));
    assert_eq!(cause(earlier), "earlier");
    assert_eq!(values(rescued), [1.0]);
}

/// A router is a backend too, and like a GPU's it reports a failure only when the tensor is read.
#[test]
fn an_error_that_a_backend_reports_late_travels_like_any_other() {
    let inner = local(flex("inner"));
    let runner =
        Runner::new::<B>(inner).named("gpu").with_custom_op::<B>("late", |handles, call, _| {
            let tensor = handles.get_float_tensor::<B>(&call.inputs[0]).fail("no shader");
            handles.register_float_tensor::<B>(&call.outputs[0].id, tensor);
        });
    let (gpu, other) = (local(runner), local(flex("other")));
    let input = floats(&[1.0], gpu);

    let error = plus(moved(custom("late", input.clone()), other), 1.0).into_data().unwrap_err();

    assert!(error.root_cause().starts_with("no shader"), "{error}");
    assert_eq!((error.device(), error.skipped()), (Some("gpu"), 1));
    assert_eq!(values(input), [1.0]);
    inner.close();
    assert!(gpu.sync().unwrap_err().root_cause().contains("closed"));
}

#[test]
fn a_closed_device_finishes_its_work_and_then_errors_its_tensors() {
    let (closing, other) = (local(flex("closing")), local(flex("other")));
    let stays = plus(moved(floats(&[1.0], other), closing), 1.0);
    let leaves = moved(stays.clone(), other);

    closing.close();

    assert_eq!(values(leaves), [2.0]);
    assert_eq!(cause(moved(stays, other)), "the device was closed");
    assert_eq!(cause(moved(floats(&[1.0], other), closing)), "the device was closed");
    assert_eq!(other.live_handles(), Ok(0));
}

#[test]
fn a_device_that_was_never_registered_is_an_error() {
    use burnring_router::burn::backend::{Device, DeviceId};
    let unknown = RouterDevice::from_id(DeviceId::new(u16::MAX, 7));

    assert!(cause(floats(&[1.0], unknown)).contains("no such device"));
    assert!(B::sync(&unknown).is_err());
}
