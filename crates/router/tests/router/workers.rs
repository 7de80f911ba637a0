use std::sync::Arc;
use std::time::Duration;

use burnring_core::{ErrorKind, ReduceOp};
use burnring_router::burn::backend::distributed::ReduceOperation::Sum;
use burnring_router::burn::backend::{Backend, BoolStore, DType, DeviceOps};
use burnring_router::{Workers, serve};
use burnring_testkit::Ranks;

use crate::support::*;

#[test]
fn processes_compute_move_and_reduce_on_each_transport() {
    for transport in ["shm", "tcp"] {
        let ranks = Ranks::new(4).configure(move |_, settings| settings.transport(transport));
        ranks.on_processes(|group| {
            drive(&group, vec![flex("cpu")], |devices| {
                let ranks: Vec<_> = devices.iter().map(|device| device.rank()).collect();
                let mut tensor = floats(&vec![0.0; 100_000], devices[0]);
                let mut sums = Vec::new();
                for device in devices {
                    tensor = plus(moved(tensor, *device), 1.0);
                    sums.push(all_reduce(tensor.clone(), Sum, devices));
                }

                assert_eq!(ranks, [None, Some(1), Some(2), Some(3)]);
                sums.into_iter().for_each(|sum| assert!(values(sum) == [10.0; 100_000]));
            });
        });
    }
}

/// Links always listen, which a trace would report as a deadlock.
#[test]
fn a_trace_has_the_all_reduces_and_none_of_the_links_messages() {
    let dumps = tempfile::tempdir().unwrap();
    let root = dumps.path().to_owned();
    Ranks::new(3).configure(move |_, settings| settings.trace_dir(&root)).on_threads(|group| {
        drive(&group, vec![flex("cpu")], |devices| {
            let call = |device| all_reduce(moved(floats(&[1.0], devices[1]), device), Sum, devices);
            let sums: Vec<_> = devices.iter().copied().map(call).collect();
            sums.into_iter().for_each(|sum| assert_eq!(values(sum), [3.0]));

            let folder = group.dump_trace().unwrap();
            for rank in 0..3 {
                let dump = std::fs::read_to_string(folder.join(format!("rank-{rank}.json")));
                let has = |name: &str| dump.as_ref().unwrap().contains(&format!("{name:?}"));
                assert_eq!(
                    ["all_reduce", "send_slice", "recv_from"].map(has),
                    [true, false, false]
                );
            }
        });
    });
}

#[test]
fn the_driver_knows_what_each_device_can_do() {
    everywhere(|[home, a1, ..]| {
        assert_eq!(a1.defaults(), home.defaults());
        assert!(B::supports_dtype(&a1, DType::BF16));
        assert!(!B::supports_dtype(&a1, DType::Bool(BoolStore::U32)));
    });
}

#[test]
fn closing_finishes_the_work_and_leaves_the_group_usable_for_another_router() {
    Ranks::new(3).on_threads(|group| {
        for _ in 0..2 {
            if group.rank() > 0 {
                serve(&group, [flex("cpu")]).unwrap();
                continue;
            }
            let workers = Workers::connect(&group).unwrap();
            let &[first, second] = workers.devices() else { panic!("{workers:?}") };
            let stays = plus(moved(floats(&[1.0], first), second), 1.0);
            let leaves = moved(stays.clone(), local(flex("home")));
            let lonely = all_reduce(floats(&[1.0], first), Sum, &[first, second]);

            workers.close();

            assert_eq!(values(leaves), [2.0]);
            assert_eq!([cause(stays), cause(lonely)], ["the device was closed"; 2]);
        }
        assert_eq!(group.all_reduce(vec![1u8], ReduceOp::Sum).unwrap(), [3]);
    });
}

#[test]
fn idle_workers_outlast_the_groups_timeout() {
    let timeout = Duration::from_secs(4);
    Ranks::new(3).configure(move |_, settings| settings.timeout(timeout)).on_threads(|group| {
        drive(&group, vec![flex("cpu")], |devices| {
            let tensor = moved(floats(&[1.0], devices[1]), devices[2]);
            std::thread::sleep(timeout + Duration::from_secs(1));

            assert_eq!(values(moved(tensor, devices[1])), [1.0]);
        });
    });
}

#[test]
fn a_rank_in_the_wrong_role_is_named_on_all() {
    let errors = Ranks::new(3).on_threads(|group| match group.rank() {
        1 => serve(&group, []).unwrap_err(),
        _ => Workers::connect(&group).unwrap_err(),
    });

    for error in errors {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::InvalidCall, &[2][..]));
    }
}

#[test]
fn a_group_of_one_has_no_workers() {
    Ranks::new(1).on_threads(|group| assert_eq!(Workers::connect(&group).unwrap().devices(), []));
}

#[test]
fn the_devices_of_two_jobs_mix_through_the_driver() {
    Ranks::new(2).on_threads(|outer| {
        drive(&outer, vec![flex("first")], |devices| {
            let first = devices[1];
            Ranks::new(2).on_threads(|inner| {
                drive(&inner, vec![flex("second")], |devices| {
                    let (members, here) = ([first, devices[1]], floats(&[1.0], first));
                    let there = plus(moved(here.clone(), devices[1]), 1.0);

                    let sums = [here, there].map(|input| all_reduce(input, Sum, &members));

                    assert_eq!(sums.map(values), [[3.0], [3.0]]);
                });
            });
        });
    });
}

#[test]
fn a_runner_is_dropped_before_serve_returns() {
    Ranks::new(2).on_threads(|group| {
        let witness = Arc::new(());
        let held = witness.clone();
        let runner = with_effect(flex("cpu"), "hold", move || _ = held.clone());

        drive(&group, vec![runner], |devices| devices[1].sync().unwrap());

        assert_eq!(Arc::strong_count(&witness), 1);
    });
}

/// Had the tensor passed through the driver, its peak memory would have grown by the tensor's size.
#[test]
#[cfg(target_os = "linux")]
fn a_move_between_workers_bypasses_the_driver() {
    use burnring_router::burn::backend::ops::FloatTensorOps;
    let peak_kib = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    Ranks::new(3).on_processes(|group| {
        drive(&group, vec![flex("cpu")], |devices| {
            let before = peak_kib();
            let tensor = B::float_zeros([16 << 20].into(), &devices[1], DType::F32.into());

            let first = B::float_slice(moved(tensor, devices[2]), &[(0..1).into()]);

            assert_eq!(values(plus(first, 1.0)), [1.0]);
            assert!(peak_kib() < before + (32 << 10));
        });
    });
}
