use std::task::{Context, Waker};
use std::time::Duration;

use burnring_router::burn::backend::distributed::ReduceOperation::{Mean, Sum};
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::{DType, TensorData};
use burnring_router::{DeviceLoss, RouterDevice};
use burnring_testkit::Ranks;

use crate::support::*;

/// Member `i` contributes `[10^i, 1]`.
fn inputs(members: &[RouterDevice]) -> Vec<Tensor> {
    (0..).zip(members).map(|(power, device)| floats(&[10f32.powi(power), 1.0], *device)).collect()
}

#[test]
fn any_set_of_devices_gets_the_sum_and_the_mean() {
    everywhere(|devices| {
        for set in 1..1u32 << devices.len() {
            let chosen = devices.iter().enumerate().filter(|(place, _)| set >> place & 1 == 1);
            let members: Vec<_> = chosen.map(|(_, device)| *device).collect();
            let (count, total) = (members.len() as f32, (10u32.pow(set.count_ones()) / 9) as f32);
            for (op, expected) in [(Sum, [total, count]), (Mean, [total / count, 1.0])] {
                let calls =
                    inputs(&members).into_iter().map(|input| all_reduce(input, op, &members));
                for output in calls.collect::<Vec<_>>() {
                    assert_eq!(values(output), expected, "{op:?} on {members:?}");
                }
            }
        }
    });
}

#[test]
fn calls_from_a_thread_for_each_device_match_in_order() {
    everywhere(|devices| {
        std::thread::scope(|scope| {
            for (place, device) in devices.into_iter().enumerate() {
                scope.spawn(move || {
                    let mut listed = devices;
                    listed.rotate_left(place);
                    let call = |step| {
                        all_reduce(floats(&[step as f32, place as f32], device), Sum, &listed)
                    };
                    let sums: Vec<_> = (0..50).map(call).collect();
                    for (step, sum) in sums.into_iter().enumerate() {
                        assert_eq!(values(sum), [5.0 * step as f32, 10.0]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_mean_of_halves_does_not_overflow() {
    everywhere(|devices| {
        let data = TensorData::from([60_000f32]).convert_dtype(DType::F16);
        let means =
            devices.map(|it| all_reduce(B::float_from_data(data.clone(), &it), Mean, &devices));

        means.into_iter().for_each(|mean| assert_eq!(mean.into_data().unwrap(), data));
    });
}

#[test]
fn an_errored_input_errors_all_outputs_and_the_next_call_works() {
    everywhere(|devices| {
        let mut spoiled = inputs(&devices);
        spoiled[3] = spoiled[3].clone().fail("bad batch");
        let calls = spoiled.into_iter().chain(inputs(&devices));
        let mut failed: Vec<_> = calls.map(|input| all_reduce(input, Sum, &devices)).collect();

        failed.split_off(5).into_iter().for_each(|sum| assert_eq!(values(sum), [11111.0, 5.0]));
        for output in failed {
            let error = output.into_data().unwrap_err();
            assert_eq!((error.root_cause(), error.device()), ("bad batch", Some("a2")));
            assert_eq!((error.rank(), error.skipped()), (devices[3].rank(), 1));
        }
    });
}

#[test]
fn members_that_differ_get_an_error_that_shows_both_calls() {
    everywhere(|[home, a1, _, a2, _]| {
        let members = [home, a1, a2];
        let inputs = [floats(&[1.0], home), floats(&[1.0, 2.0], a1), floats(&[1.0], a2)];

        for output in inputs.map(|input| all_reduce(input, Sum, &members)) {
            let expected = format!(
                "all_reduce differs between devices: home passed the sum of f32 [1], {a1} the sum of f32 [2]"
            );
            assert_eq!(cause(output), expected);
        }
        assert!(
            cause(all_reduce(floats(&[1.0], a1), Sum, &[a2])).contains("the caller's among them")
        );
    });
}

#[test]
fn a_member_that_never_calls_is_named_and_a_late_call_matches_no_other() {
    everywhere(|[_, a1, _, a2, _]| {
        let call = |value, device| all_reduce(floats(&[value], device), Sum, &[a1, a2]);
        a1.set_timeout(Duration::from_millis(50));
        let lonely = call(1.0, a1);
        a1.set_timeout(PATIENCE);

        let missed = cause(lonely);
        let (next, late, other) = (call(10.0, a1), call(2.0, a2), call(20.0, a2));

        assert!(missed.contains(&format!("was not called for {a2};")), "{missed}");
        assert_eq!(cause(late), missed);
        assert_eq!([values(next), values(other)], [[30.0], [30.0]]);
    });
}

/// With a thread for each device, that of the lost one meets an error and calls no more.
#[test]
fn the_loss_of_a_member_ends_the_wait_for_it() {
    let fragile = || {
        let loss = DeviceLoss::default();
        with_effect(flex("gpu").lost_on(loss.clone()), "trap", move || loss.report("a trap"))
    };
    let check = |members: &[RouterDevice]| {
        let call = |member: usize| all_reduce(floats(&[1.0], members[member]), Sum, members);
        let before = [0, 1].map(call);
        let loss = cause(custom("trap", floats(&[1.0], members[2])));

        assert_eq!(loss, "the device was lost: a trap");
        assert_eq!(before.map(cause), [&*loss; 2]);
        assert_eq!([0, 1].map(call).map(cause), [&*loss; 2]);
        members.iter().for_each(|member| assert_eq!(member.sync().is_ok(), *member != members[2]));
    };
    check(&[(); 3].map(|()| local(fragile())));
    Ranks::new(3).on_threads(|group| drive(&group, vec![fragile()], check));
}

#[test]
fn closing_a_member_ends_the_wait_for_it() {
    let members = [local(flex("waiting")), local(flex("closing"))];
    let lonely = all_reduce(floats(&[1.0], members[0]), Sum, &members);

    members[1].close();

    let assert_closed = |sum: Tensor| {
        assert_eq!(sum.into_data().unwrap_err().to_string(), "the device was closed (on closing)");
    };
    assert_closed(lonely);
    assert_closed(all_reduce(floats(&[1.0], members[0]), Sum, &members));
}

#[test]
fn one_teams_input_may_come_from_another_that_is_complete_later() {
    everywhere(|[_, a1, _, a2, b2]| {
        let (first, second) = ([a1, a2], [a1, b2]);
        let early = all_reduce(floats(&[1.0], a1), Sum, &first);
        let sums = [early, floats(&[100.0], b2)].map(|input| all_reduce(input, Sum, &second));

        let late = all_reduce(floats(&[10.0], a2), Sum, &first);

        assert_eq!(sums.map(values), [[111.0], [111.0]]);
        assert_eq!(values(late), [11.0]);
    });
}

#[test]
fn results_that_are_dropped_unread_do_not_pile_up() {
    everywhere(|[_, a1, _, a2, _]| {
        let call = |device| drop(all_reduce(floats(&[1.0], device), Sum, &[a1, a2]));
        (0..17).for_each(|_| call(a1));
        let mut later = floats(&[5.0], a1).into_data_async();
        std::thread::sleep(Duration::from_millis(200));

        assert!(later.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        (0..17).for_each(|_| call(a2));
        assert_eq!(burn_std::future::block_on(later), Ok(TensorData::from([5f32])));
    });
}
