//! What happens when the gateway or a worker goes.

use std::time::Duration;

use burn::prelude::*;
use burn::remote::RemoteHost;
use burn::tensor::distributed::{ReduceOperation, all_reduce};
use burnring_gateway::{GatewayOptions, GatewayServer};
use burnring_router::Channel;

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
        wait_until("all is freed", || routed.iter().all(|device| device.live_handles() == Ok(0)));

        assert_sums_are_their_own(open(&routed).devices());
    });
}

/// Fails if an all-reduce is matched with a part that an earlier client left.
fn assert_sums_are_their_own(devices: &[Device]) {
    for step in [10.0, 100.0] {
        let part = |device| Tensor::<1>::full([1], step, device);
        let sum =
            |device| all_reduce(part(device), ReduceOperation::Sum, devices.to_vec()).resolve();
        let sums: Vec<_> = devices.iter().map(sum).collect();
        devices.iter().for_each(|device| device.flush().unwrap());
        sums.into_iter().for_each(|sum| assert_eq!(sum.into_scalar::<f32>(), 2.0 * step));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_client_that_exits_in_an_all_reduce_leaves_nothing_to_the_next() {
    burnring_testkit::on_processes(2, |group| {
        let options = GatewayOptions::new().token("sesame");
        let routed = local::<2>();
        let server = GatewayServer::start::<Channel>(routed, &options).unwrap();
        let url: String = group.broadcast_object(Some(&server.url()), 0).unwrap();
        let connect = || RemoteHost::websocket(&url).with_credential("sesame").devices().unwrap();
        let client = group.all_gather(vec![std::process::id()]).unwrap()[1][0];
        if group.rank() == 1 {
            // Its session is left waiting in the sync, and so does not see the process end.
            let devices = connect().into_vec();
            std::thread::spawn(move || {
                let part = Tensor::<1>::from_floats([1.0], &devices[0]);
                let _sum = all_reduce(part, ReduceOperation::Sum, devices.clone()).resolve();
                devices[0].sync()
            });
            return group.barrier().unwrap();
        }
        wait_until("the part has come", || server.bytes_passed() > 0);
        std::thread::sleep(Duration::from_millis(200));
        group.barrier().unwrap();
        let threads =
            || std::fs::read_dir(format!("/proc/{client}/task")).map_or(0, Iterator::count);
        let files = || std::fs::read_dir(format!("/proc/{client}/fd")).map_or(0, Iterator::count);
        wait_until("the client has exited", || threads() <= 1 && files() == 0);

        assert_sums_are_their_own(&connect().into_vec());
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
            std::thread::sleep(Duration::from_millis(200));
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
