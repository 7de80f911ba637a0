use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use burnring_router::RouterDevice;
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::{FloatDType, Shape};
use burnring_testkit::Ranks;

use crate::support::*;

/// Calls `step` `steps` times on a thread while the device is held up, and returns how many times
/// that returned before the thread was seen to stand still.
fn steps_before_blocking(gate: &Gate, steps: usize, mut step: impl FnMut() + Send) -> usize {
    let count = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..steps).for_each(|_| (step(), count.fetch_add(1, Ordering::Relaxed)).0));
        let mut seen = 0;
        loop {
            std::thread::sleep(Duration::from_millis(200));
            let now = count.load(Ordering::Relaxed);
            if now > 0 && now == std::mem::replace(&mut seen, now) {
                gate.open();
                return now;
            }
        }
    })
}

fn a_fast_producer_waits(gate: &Gate, device: RouterDevice) {
    let mut sum = custom("wait", floats(&[0.0], device));

    let ahead = steps_before_blocking(gate, 10_000, || sum = plus(sum.clone(), 1.0));

    assert!(ahead <= 4096, "{ahead} operations were queued");
    assert_eq!(values(sum), [10_000.0]);
}

#[test]
fn a_full_queue_holds_the_producer_back() {
    let gate = Gate::default();
    a_fast_producer_waits(&gate, local(gate.before(flex("slow"))));

    let gate = Gate::default();
    Ranks::new(2).on_threads(|group| {
        drive(&group, vec![gate.before(flex("slow"))], |all| a_fast_producer_waits(&gate, all[1]));
    });
}

#[test]
fn queued_data_is_bounded_too() {
    let gate = Gate::default();
    let (source, slow) = (local(flex("source")), local(gate.before(flex("slow"))));
    let held_up = custom("wait", floats(&[0.0], slow));
    let zeros = || B::float_zeros(Shape::new([16 << 20]), &source, FloatDType::F32);

    let ahead = steps_before_blocking(&gate, 8, || drop(moved(zeros(), slow)));

    assert!(ahead <= 4, "{ahead} tensors of 64 MiB were queued");
    assert_eq!(values(held_up), [0.0]);
}

#[test]
fn a_busy_device_does_not_hold_up_its_neighbour_in_a_worker() {
    let gate = Gate::default();
    Ranks::new(2).on_threads(|group| {
        drive(&group, vec![gate.before(flex("busy")), flex("free")], |all| {
            let count = |start| (0..3000).fold(start, |sum, _| plus(sum, 1.0));
            let held_up = count(custom("wait", floats(&[0.0], all[1])));

            assert_eq!(values(count(count(floats(&[0.0], all[2])))), [6000.0]);
            gate.open();
            assert_eq!(values(held_up), [3000.0]);
        });
    });
}

#[test]
fn a_device_that_hangs_times_out() {
    let gate = Gate::default();
    let device = local(gate.before(flex("hung")));
    device.set_timeout(Duration::from_millis(100));
    let held_up = custom("wait", floats(&[0.0], device));

    let unanswered = cause(held_up.clone());
    let refused = cause((0..5000).fold(held_up, |sum, _| plus(sum, 1.0)));

    gate.open();
    assert!(unanswered.contains("did not answer in 100ms"), "{unanswered}");
    assert!(refused.contains("did not work off its queue in 100ms"), "{refused}");
}

#[test]
fn threads_that_move_in_opposite_directions_through_full_queues_all_finish() {
    everywhere(|[home, a1, _, a2, _]| {
        std::thread::scope(|scope| {
            for route in [[home, a1, a2], [a2, a1, home]] {
                scope.spawn(move || {
                    let hops = route.into_iter().cycle().take(2500);
                    let end = hops.fold(floats(&[0.0], home), |sum, to| plus(moved(sum, to), 1.0));
                    assert_eq!(values(end), [2500.0]);
                });
            }
            scope.spawn(|| (0..50).for_each(|_| [home, a1, a2].map(|it| it.sync().unwrap())[0]));
        });
    });
}

/// One thread uses a clone as the second operand while the other drops or uses up the last one.
#[test]
fn a_drop_on_one_thread_never_overtakes_a_use_on_another() {
    let device = local(flex("shared"));
    let (tensors, barrier) = ((0..20_000).map(|_| floats(&[1.0], device)), Barrier::new(2));
    let (mine, theirs): (Vec<_>, Vec<_>) = tensors.map(|it| (it.clone(), it)).unzip();
    let in_step = |(index, tensor): (usize, Tensor)| {
        if index % 20 == 0 {
            barrier.wait();
        }
        tensor
    };
    let total = |tensors: Vec<Tensor>, uses: fn(&(usize, Tensor)) -> bool| {
        let used = tensors.into_iter().enumerate().map(in_step).enumerate().filter(uses);
        values(used.fold(floats(&[0.0], device), |sum, (_, it)| B::float_add(sum, it)))
    };

    let sums = std::thread::scope(|scope| {
        let other = scope.spawn(|| total(theirs, |(index, _)| index % 2 == 0));
        [total(mine, |_| true), other.join().unwrap()]
    });

    assert_eq!(sums, [[20_000.0], [10_000.0]]);
    assert_eq!(device.live_handles(), Ok(0));
}
