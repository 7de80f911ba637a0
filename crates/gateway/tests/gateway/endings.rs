//! What happens when the gateway or a worker goes.

use burn::prelude::*;
use burn::tensor::distributed::{ReduceOperation, all_reduce};

use crate::support::{error_of, local, open, wait_until, within_deadline};

#[test]
fn a_dropped_gateway_fails_what_waits_and_frees_its_tensors() {
    within_deadline(|| {
        let routed = local::<2>();
        let gateway = open(&routed);
        let devices = gateway.devices().to_vec();
        let kept = Tensor::<1>::ones([4], &devices[1]);
        devices[1].sync().unwrap();
        assert_eq!(routed[1].live_handles(), Ok(1));

        // The other device never gives its part.
        let part = Tensor::<1>::from_floats([1.0], &devices[0]);
        let stuck = all_reduce(part, ReduceOperation::Sum, devices.clone()).resolve();
        let reader = std::thread::spawn(move || stuck.try_into_data());
        wait_until("the read is sent", || gateway.bytes_passed() > 0);
        drop(gateway);

        assert!(reader.join().unwrap().is_err());
        assert!(kept.clone().try_into_data().is_err() && devices[1].sync().is_err());
        let later = (0..1000).fold(kept, |tensor, _| tensor + 1.0);
        assert!(!error_of(later).is_empty());
        wait_until("the tensor is freed", || routed[1].live_handles() == Ok(0));
    });
}

#[cfg(unix)]
#[test]
fn a_killed_worker_is_named_on_its_dependants_and_the_rest_goes_on() {
    use rustix::process::{Pid, Signal, kill_process};

    burnring_testkit::Ranks::new(3).expect_loss_of(2).on_processes(|group| {
        let victim = group.all_gather(vec![std::process::id() as i32]).unwrap()[2][0];
        let signal = |signal| kill_process(Pid::from_raw(victim).unwrap(), signal).unwrap();
        crate::support::drive(&group, |gateway| {
            let [here, survivor, doomed] = gateway.devices() else { unreachable!() };
            let held = Tensor::<1>::from_floats([1.0, 2.0], doomed);
            let saved = held.clone().to_device(survivor);
            survivor.sync().unwrap();

            // Frozen first, so that it dies with a move and a read under way.
            signal(Signal::STOP);
            let moving = (held.clone() + 1.0).to_device(survivor);
            let reader = std::thread::spawn(move || error_of(moving));
            std::thread::sleep(std::time::Duration::from_millis(200));
            signal(Signal::KILL);

            let parts = [Tensor::ones([2], here), saved.clone(), held.clone()];
            let all = gateway.devices().to_vec();
            let sums = parts.map(|part| all_reduce(part, ReduceOperation::Sum, all.clone()));
            let mut errors = vec![reader.join().unwrap(), error_of(held.to_device(here))];
            errors.extend(sums.map(|sum| error_of(sum.resolve())));
            errors.push(doomed.sync().unwrap_err().to_string());
            assert!(errors.iter().all(|error| error.contains("rank 2 died")), "{errors:#?}");
            assert_eq!((saved * 3.0).to_device(here).into_data(), TensorData::from([3.0_f32, 6.0]));
        });
    });
}
