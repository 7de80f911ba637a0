//! The runner suite on the built-in channel, and on channels with one fault each.

mod faulty;

use std::time::Duration;

use burn_flex::{Flex, FlexDevice};
use burnring_router::{Channel, RouterDevice, Runner, Workers, serve};
use burnring_testkit::Ranks;
use burnring_testkit::runners::{self, Options};

fn flex() -> Runner {
    Runner::new::<Flex>(FlexDevice)
}

fn local<const N: usize>() -> [RouterDevice; N] {
    std::array::from_fn(|_| RouterDevice::local(flex()))
}

#[test]
fn local_operations_give_the_bits_of_flex() {
    runners::check_operations::<Channel>(&local::<1>()[0], &Options::new());
}

#[test]
fn every_dtype_moves_between_local_devices() {
    runners::check_moves::<Channel>(&local::<2>(), &Options::new());
}

#[test]
fn random_graphs_with_failures_run_on_local_devices() {
    runners::check_graphs::<Channel>(&local::<3>(), &Options::new());
}

#[test]
fn the_suite_passes_on_worker_processes() {
    Ranks::new(3).deadline(Duration::from_secs(900)).on_processes(|group| {
        if group.rank() > 0 {
            return serve(&group, (0..group.rank()).map(|_| flex())).unwrap();
        }
        let workers = Workers::connect(&group).unwrap();
        let devices = [&local::<1>(), workers.devices()].concat();
        assert_eq!(devices.len(), 4);

        runners::check_operations::<Channel>(&devices[3], &Options::new());
        runners::check_moves::<Channel>(&devices, &Options::new());
        runners::check_graphs::<Channel>(&devices, &Options::new());
    });
}
