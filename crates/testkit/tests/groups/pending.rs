use std::task::{Context, Poll, Waker};
use std::time::Duration;

use burn_std::TensorData;
use burnring_core::{CommResult, ErrorKind, ReduceOp};
use burnring_group::Payload;
use burnring_ir::{Handle, TensorError};
use burnring_testkit::on_threads;

#[test]
fn a_pending_value_shows_its_state_and_finishes_by_itself() {
    on_threads(3, |group| {
        let side = group.duplicate().unwrap();
        let start = || group.all_reduce_async(vec![group.rank() as u32], ReduceOp::Sum);
        let early = (group.rank() == 0).then(start);
        assert!(early.iter().all(|early| early.state() == Handle::NotInit && !early.is_done()));
        side.barrier().unwrap();

        let sum = early.unwrap_or_else(start);
        while !sum.is_done() {
            std::thread::yield_now();
        }
        assert_eq!(sum.state(), Handle::Existing(&vec![3]));
        assert_eq!(sum.wait().unwrap(), [3]);

        let refused = group.all_reduce_async(vec![1.0_f32], ReduceOp::BitOr);
        group.barrier().unwrap();
        assert!(
            refused.state().error().unwrap().root_cause().contains("cannot take the bitor of f32")
        );
    });
}

#[test]
fn every_collective_can_be_awaited_beside_blocking_calls() {
    on_threads(3, |group| {
        let (rank, runtime) =
            (group.rank(), tokio::runtime::Builder::new_current_thread().build().unwrap());
        let own = || vec![rank as u8 + 1; 3];
        runtime.block_on(async {
            let received = tokio::spawn(group.recv_from_async::<Vec<u8>>((rank + 1) % 3, 0));
            let reduced = group.reduce_async(own(), ReduceOp::Product, 1);
            let share = group.reduce_scatter_async(own(), ReduceOp::Max);
            let swapped = group.all_to_all_async(vec![own(); 3]);
            let all = group.all_gather(own()).unwrap();

            assert_eq!(swapped.await.unwrap(), all);
            assert_eq!(share.await.unwrap(), [3]);
            assert_eq!(reduced.await.unwrap(), (rank == 1).then(|| vec![6; 3]));
            assert_eq!(group.broadcast_async(own(), 2).await.unwrap(), all[2]);
            assert_eq!(group.all_gather_async(own()).await.unwrap(), all);
            let gathered = group.gather_async(own(), 0).await.unwrap();
            assert_eq!(group.scatter_async(gathered, 0).await.unwrap(), own());
            assert_eq!(group.broadcast_object_async(Some(&rank), 1).await.unwrap(), 1);
            assert_eq!(
                group.gather_object_async(&rank, 2).await.unwrap(),
                (rank == 2).then(|| vec![0, 1, 2])
            );
            group.send_to_async(own(), (rank + 2) % 3, 0).await.unwrap();
            assert_eq!(received.await.unwrap().unwrap(), all[(rank + 1) % 3]);
        });
    });
}

#[test]
fn a_dropped_call_still_serves_the_other_ranks() {
    burnring_testkit::on_processes(3, |group| {
        let sum = group.all_reduce_async(vec![1_u8; 5 << 20], ReduceOp::Sum);
        if group.rank() == 0 {
            drop(group.send_to_async(vec![9_u8; 1 << 20], 1, 0));
            return;
        }
        assert!(sum.wait().unwrap() == vec![3; 5 << 20]);
        if group.rank() == 1 {
            assert!(group.recv_from::<Vec<u8>>(0, 0).unwrap() == vec![9; 1 << 20]);
        }
    });
}

#[test]
fn a_dropped_receive_takes_no_message() {
    on_threads(2, |group| {
        let peer = 1 - group.rank();
        drop(group.recv_from_async::<Vec<u8>>(peer, 0));
        group.barrier().unwrap();

        group.send_to(vec![group.rank() as u8], peer, 0).unwrap();
        assert_eq!(group.recv_from::<Vec<u8>>(peer, 0).unwrap(), [peer as u8]);
    });
}

#[test]
fn hundreds_of_long_messages_can_be_received_in_any_order() {
    on_threads(2, |group| {
        let (peer, message) = (1 - group.rank(), |tag: u64| vec![tag; 40_000]);
        let sends: Vec<_> =
            (0..300).map(|tag| group.send_to_async(message(tag), peer, tag)).collect();
        for tag in (0..300).rev() {
            assert!(group.recv_from::<Vec<u64>>(peer, tag).unwrap() == message(tag));
        }
        sends.into_iter().for_each(|send| send.wait().unwrap());
    });
}

#[derive(Debug)]
struct Explosive(bool);

impl Payload for Explosive {
    type Placement = ();

    fn into_host(self) -> Result<(TensorData, ()), TensorError> {
        assert!(!self.0, "the fuse was lit");
        vec![0_u8].into_host()
    }

    fn from_host(_: TensorData, (): ()) -> CommResult<Self> {
        Ok(Self(false))
    }
}

#[test]
fn a_panic_in_the_background_becomes_every_ranks_error() {
    on_threads(3, |group| {
        let error = group.broadcast_async(Explosive(group.rank() == 1), 0).wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Aborted && error.to_string().contains("the fuse was lit"),
            "{error}"
        );
    });
}

#[test]
fn after_a_caught_panic_no_call_is_taken_for_the_one_that_was_missed() {
    on_threads(3, |group| {
        let call = |lit| group.all_reduce(Explosive(lit), ReduceOp::Sum);
        if group.rank() == 1 {
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| call(true))).is_err());
        }
        let error = call(false).unwrap_err();
        assert!(
            error.to_string().contains("rank 1 aborted the group: it panicked in all_reduce"),
            "{error}"
        );
    });
}

#[test]
fn a_result_that_was_awaited_is_not_waited_for_again() {
    on_threads(2, |group| {
        let mut pending = group.barrier_async();
        assert!(pending.wait_for(Duration::from_secs(100)));
        let polled = std::pin::Pin::new(&mut pending).poll(&mut Context::from_waker(Waker::noop()));
        assert_eq!(polled, Poll::Ready(Ok(())));
        assert_eq!(pending.wait().unwrap_err().kind(), ErrorKind::InvalidCall);
    });
}
