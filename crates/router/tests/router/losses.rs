//! Real processes that are killed or frozen.
#![cfg(unix)]

use std::time::Duration;

use burnring_core::ErrorKind;
use burnring_router::burn::backend::distributed::ReduceOperation::Sum;
use burnring_router::{RouterDevice, Workers, serve};
use burnring_testkit::Ranks;
use rustix::process::{Signal, getpid, kill_process};

use crate::support::*;

fn strike(signal: Signal) {
    kill_process(getpid(), signal).unwrap();
    // The signal may be handled by another thread, a moment later.
    std::thread::sleep(PATIENCE);
}

fn ranks(count: usize) -> Ranks {
    Ranks::new(count).configure(|_, settings| settings.heartbeat_timeout(Duration::from_secs(4)))
}

/// Rank 2 is struck in the middle of an operation, with work and moves queued behind it.
fn lose_a_worker(signal: Signal, words: &'static str) {
    ranks(4).expect_loss_of(2).on_processes(|group| {
        let runner = with_effect(flex("cpu"), "strike", move || strike(signal));
        drive(&group, vec![runner], |devices| {
            let [home, first, doomed, last]: [RouterDevice; 4] = devices.try_into().unwrap();
            let held = floats(&[1.0], doomed);
            let rescued = moved(held.clone(), first);
            first.sync().unwrap();
            let reduce = |members: &[RouterDevice]| -> Vec<_> {
                members.iter().map(|it| all_reduce(floats(&[1.0], *it), Sum, members)).collect()
            };
            reduce(devices).into_iter().for_each(|sum| assert_eq!(values(sum), [4.0]));

            let struck = custom("strike", held.clone());
            let mut spoiled = [home, first, last].map(|to| moved(struck.clone(), to)).to_vec();
            spoiled.extend([reduce(devices), reduce(&[first, doomed])].concat());
            spoiled.push(moved(floats(&vec![0.0; 1 << 20], last), doomed));
            let independent = plus(moved(rescued.clone(), last), 1.0);
            spoiled.push((0..10_000).fold(struck, |sum, _| plus(sum, 1.0)));

            let loss = doomed.sync().unwrap_err();
            assert!(loss.root_cause().starts_with(words), "{loss}");
            spoiled.extend([moved(held, last), moved(rescued, doomed)]);
            for tensor in spoiled.into_iter().chain(reduce(devices)) {
                let error = tensor.into_data().unwrap_err();
                assert_eq!((error.root_cause(), error.rank()), (loss.root_cause(), Some(2)));
            }
            assert_eq!(values(moved(independent, first)), [2.0]);
            reduce(&[home, first, last]).into_iter().for_each(|sum| assert_eq!(values(sum), [3.0]));
            assert_eq!([home, first, last].map(|it| it.live_handles().unwrap()), [0; 3]);
        });
    });
}

#[test]
fn a_killed_worker_errors_its_tensors_with_one_cause_and_the_others_go_on() {
    lose_a_worker(Signal::KILL, "the worker was lost: rank 2 died");
}

#[test]
fn so_does_a_frozen_one() {
    lose_a_worker(Signal::STOP, "the worker was lost: rank 2 was silent for 4s");
}

/// With a thread for each device, that of the lost one meets an error and calls no more.
#[test]
fn an_all_reduce_does_not_wait_for_the_call_of_a_lost_worker() {
    ranks(3).expect_loss_of(2).on_processes(|group| {
        let runner = with_effect(flex("cpu"), "strike", || strike(Signal::KILL));
        drive(&group, vec![runner], |devices| {
            let assert_lost = |sum: Tensor| {
                let cause = cause(sum);
                assert!(cause.starts_with("the worker was lost: rank 2 died"), "{cause}");
            };
            let call = |member: usize| all_reduce(floats(&[1.0], devices[member]), Sum, devices);
            let before = [0, 1].map(call);
            assert_lost(custom("strike", floats(&[1.0], devices[2])));

            before.into_iter().for_each(assert_lost);
            [0, 1].map(call).into_iter().for_each(assert_lost);
            assert_eq!([0, 1].map(|member| devices[member].live_handles()), [Ok(0), Ok(0)]);
        });
    });
}

fn lose_the_driver(end: fn(), kind: ErrorKind, words: &'static str) {
    ranks(3).expect_loss_of(0).on_processes(|group| {
        if group.rank() == 0 {
            let workers = Workers::connect(&group).unwrap();
            values(moved(floats(&[1.0], workers.devices()[0]), workers.devices()[1]));
            return end();
        }
        let error = serve(&group, [flex("cpu")]).unwrap_err();

        assert_eq!((error.kind(), error.ranks()), (kind, &[0][..]));
        assert!(error.to_string().contains(words), "{error}");
    });
}

#[test]
fn workers_end_with_the_cause_when_the_driver_is_lost() {
    lose_the_driver(|| strike(Signal::KILL), ErrorKind::RankLost, "rank 0 died");
    lose_the_driver(|| strike(Signal::STOP), ErrorKind::RankLost, "rank 0 was silent");
    lose_the_driver(|| panic!("a bug"), ErrorKind::Aborted, "the driver panicked");
}

#[test]
#[cfg(target_os = "linux")]
fn a_worker_with_no_memory_for_a_tensor_loses_only_that_tensor() {
    use rustix::process::{Resource, Rlimit, setrlimit};

    const LEN: usize = 256 << 20;
    let starve = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let used = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
        let used: u64 = used.trim_end_matches("kB").trim().parse().unwrap();
        let limit = Some((used << 10) + LEN as u64 / 2);
        setrlimit(Resource::Data, Rlimit { current: limit, maximum: limit }).unwrap();
    };
    Ranks::new(3).on_processes(|group| {
        drive(&group, vec![with_effect(flex("cpu"), "starve", starve)], |devices| {
            let [_, roomy, starved]: [RouterDevice; 3] = devices.try_into().unwrap();
            let held = custom("starve", floats(&[1.0], starved));
            starved.sync().unwrap();

            let large = vec![0.0; LEN / 4];
            for tensor in [floats(&large, starved), moved(floats(&large, roomy), starved)] {
                let error = tensor.into_data().unwrap_err();
                assert!(error.root_cause().starts_with("there is no memory"), "{error}");
                assert_eq!(error.rank(), Some(2));
            }
            assert_eq!(values(moved(plus(held, 1.0), roomy)), [2.0]);
            assert_eq!(values(moved(floats(&[3.0; 100_000], roomy), starved)), [3.0; 100_000]);
        });
    });
}
