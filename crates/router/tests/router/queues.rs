use std::convert::identity;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use burnring_router::RouterDevice;
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::{FloatDType, Shape, TensorMetadata};
use burnring_testkit::Ranks;

use crate::support::*;

/// Calls `step` `steps` times on a thread while the device is held up. Once that thread stands still,
/// tells `look` how many calls have returned, and lets the device go on.
fn when_blocked<T>(
    gate: &Gate,
    steps: usize,
    mut step: impl FnMut() + Send,
    look: impl FnOnce(usize) -> T,
) -> T {
    let count = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..steps {
                step();
                count.fetch_add(1, Ordering::Relaxed);
            }
        });
        let mut seen = 0;
        while seen == 0 || seen != count.load(Ordering::Relaxed) {
            seen = count.load(Ordering::Relaxed);
            sleep(Duration::from_millis(200));
        }
        let sight = look(seen);
        gate.open();
        sight
    })
}

fn a_fast_producer_waits(gate: &Gate, device: RouterDevice) {
    let mut sum = custom("wait", floats(&[0.0], device));

    let ahead = when_blocked(gate, 10_000, || sum = plus(sum.clone(), 1.0), identity);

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

    let ahead = when_blocked(&gate, 8, || drop(moved(zeros(), slow)), identity);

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
fn a_slow_device_with_a_full_queue_is_not_taken_for_hung() {
    let slow = || with_effect(flex("slow"), "nap", || sleep(Duration::from_millis(100)));
    let fill = |device: RouterDevice| {
        let start = floats(&[0.0], device);
        device.sync().unwrap();
        device.set_timeout(Duration::from_secs(4));
        let rested = (0..60).fold(start, |tensor, _| custom("nap", tensor));
        let sum = (0..5000).fold(rested, |sum, _| plus(sum, 1.0));
        device.set_timeout(PATIENCE);
        assert_eq!(values(sum), [5000.0]);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| fill(local(slow())));
        Ranks::new(2).on_threads(|group| drive(&group, vec![slow()], |all| fill(all[1])));
    });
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

/// A full queue stops one thread between describing an operation and queueing it. If another thread
/// then had the last clone of an operand, its drop could reach the device first.
#[test]
fn a_drop_on_one_thread_never_overtakes_a_use_on_another() {
    let gate = Gate::default();
    let device = local(gate.before(flex("shared")));
    let mine: Vec<_> = (0..5000).map(|_| floats(&[1.0], device)).collect();
    let mut theirs = mine.clone().into_iter();
    device.sync().unwrap();
    let mut sum = Some(custom("wait", floats(&[0.0], device)));
    let add = || sum = sum.take().zip(theirs.next()).map(|(sum, it)| B::float_add(sum, it));

    let let_go = when_blocked(&gate, 5000, add, |_| mine.iter().filter(|it| it.can_mut()).count());

    assert!(let_go <= 4095, "{let_go} operands were let go of, and 4095 additions fit the queue");
    assert_eq!(sum.map(values), Some(vec![5000.0]));
    drop(mine);
    assert_eq!(device.live_handles(), Ok(0));
}
