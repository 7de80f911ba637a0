use burn_std::TensorData;
use burnring_core::{ErrorKind, ReduceOp};
use burnring_ir::{Handle, TensorError};
use burnring_testkit::on_threads;

#[test]
fn a_mismatch_shows_both_calls_and_where_they_are() {
    let line = line!();
    let errors = on_threads(3, |group| match group.rank() {
        2 => group.all_reduce(TensorData::zeros::<f32, _>([3, 2]), ReduceOp::Sum),
        _ => group.all_reduce(TensorData::zeros::<f32, _>([2, 3]), ReduceOp::Sum),
    });

    let expected = format!(
        "all_reduce #1 differs between ranks: ranks 0-1 passed f32 [2, 3] at {file}:{}, \
         rank 2 passed f32 [3, 2] at {file}:{}. The group is still usable.",
        line + 3,
        line + 2,
        file = file!(),
    );
    assert!(errors.into_iter().all(|error| error.unwrap_err().to_string() == expected));
}

#[test]
fn a_refused_call_returns_at_once_and_keeps_the_ranks_in_step() {
    on_threads(3, |group| {
        let side = group.duplicate().unwrap();
        if group.rank() == 1 {
            let error = group.broadcast(vec![1_u8], 7).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidCall);
            side.barrier().unwrap();
        } else {
            side.barrier().unwrap();
            let error = group.broadcast(vec![1_u8], 0).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[1][..]));
            assert!(error.to_string().contains("root 7 is not in this group of 3"), "{error}");
        }
        assert_eq!(group.all_reduce(vec![2_u8], ReduceOp::Sum).unwrap(), [6]);
    });
}

#[test]
fn slices_of_the_wrong_length_are_refused() {
    on_threads(3, |group| {
        let errors = [
            group.all_gather_into(&[1_u8; 2], &mut [0; 5]),
            group.reduce_scatter_into(&[1_u8; 6], &mut [0; 3], ReduceOp::Sum),
            group.all_to_all_into(&[1_u8; 4], &mut [0; 4]),
            group.all_gather_uneven(&[1_u8], &mut [0; 3], &[1, 1]),
            group.all_to_all_uneven(&[1_u8; 3], &[usize::MAX, 3, 1], &mut [0; 3], &[1; 3]),
            group.all_to_all(vec![vec![1_u8]; 2]).map(drop),
        ];
        assert!(
            errors.into_iter().all(|error| error.unwrap_err().kind() == ErrorKind::InvalidCall)
        );

        let expected = if group.rank() == 2 { [2, 0, 1] } else { [1; 3] };
        let error =
            group.all_to_all_uneven(&[1_u8; 3], &[1; 3], &mut [0; 3], &expected).unwrap_err();
        assert!(
            error.to_string().contains("rank 0 sends 1 elements, but output_counts expects 2"),
            "{error}"
        );
        group.barrier().unwrap();
    });
}

#[test]
fn gathered_tensors_may_differ_in_rows_alone() {
    on_threads(3, |group| {
        let columns = if group.rank() == 0 { 3 } else { 2 };
        let error =
            group.all_gather(TensorData::zeros::<f32, _>([group.rank(), columns])).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0][..]), "{error}");
    });
}

fn errored_on(bad_rank: usize, rank: usize) -> Handle<Vec<u32>> {
    match rank == bad_rank {
        true => Handle::Errored(TensorError::new("disk full").in_operation("load")),
        false => Handle::Existing(vec![rank as u32; 2]),
    }
}

fn causes(handles: &[Handle<Vec<u32>>]) -> Vec<Option<&str>> {
    handles.iter().map(|handle| handle.error().map(TensorError::root_cause)).collect()
}

#[test]
fn handles_get_the_error_on_the_tensor_and_plain_values_get_it_at_once() {
    on_threads(3, |group| {
        let error = match group.rank() {
            0 => {
                group.all_reduce(vec![0_u32; 2], ReduceOp::Sum).unwrap_err().tensor_error().cloned()
            }
            rank => group.all_reduce(errored_on(2, rank), ReduceOp::Sum).unwrap().error().cloned(),
        };
        assert_eq!(
            error.unwrap().to_string(),
            "disk full (in load, on rank 2, 1 operation skipped since)"
        );
    });
}

#[test]
fn an_errored_input_spoils_only_what_depends_on_it() {
    on_threads(3, |group| {
        let (rank, only_second) = (group.rank(), [None, Some("disk full"), None]);
        let own = || errored_on(1, rank);

        assert_eq!(group.broadcast(own(), 2).unwrap(), Handle::Existing(vec![2, 2]));
        assert!(group.broadcast(own(), 1).unwrap().error().is_some());
        assert!(group.reduce_scatter(own(), ReduceOp::Sum).unwrap().error().is_some());

        let gathered = group.all_gather(own()).unwrap();
        assert_eq!(
            (causes(&gathered), &gathered[2]),
            (only_second.to_vec(), &Handle::Existing(vec![2, 2]))
        );
        let swapped = group.all_to_all(vec![own(); 3]).unwrap();
        assert_eq!(
            (causes(&swapped), &swapped[2]),
            (only_second.to_vec(), &Handle::Existing(vec![2, 2]))
        );
        let piece = group.scatter(group.gather(own(), 0).unwrap(), 0).unwrap();
        assert_eq!(causes(&[piece]), [only_second[rank]]);

        group.send_to(own(), (rank + 1) % 3, 0).unwrap();
        let received = group.recv_from::<Vec<u32>>((rank + 2) % 3, 0);
        assert_eq!(received.is_err_and(|error| error.kind() == ErrorKind::ErroredInput), rank == 2);
    });
}

#[test]
fn an_errored_input_hides_no_mismatch() {
    on_threads(3, |group| {
        let input = errored_on(1, group.rank()).map(|_| vec![0_u32; group.rank()]);
        assert_eq!(group.all_reduce(input, ReduceOp::Sum).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}
