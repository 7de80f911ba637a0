//! Collectives on memory that the other ranks read in place.

use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;
use burnring_testkit::{Ranks, on_threads};

use crate::{TRANSPORTS, over};

fn value(rank: usize, round: usize, index: usize) -> u32 {
    (1_000_003 * (rank + 1) + 7919 * round + index) as u32
}

fn fill(values: &mut [u32], rank: usize, round: usize) {
    values.iter_mut().enumerate().for_each(|(index, it)| *it = value(rank, round, index));
}

fn assert_summed(values: &[u32], size: usize, round: usize) {
    let sum = |index| (0..size).map(|rank| value(rank, round, index)).sum::<u32>();
    assert_eq!(values.iter().enumerate().position(|(index, it)| *it != sum(index)), None);
}

/// The buffers of other processes that this one has mapped, which must be for reading only.
fn borrowed_buffers() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:burnring") && line.contains("r--s")).count()
}

/// Each rank overwrites its input the moment that a call returns, which a late reader would see.
fn run_every_collective(group: &ProcessGroup, input: &mut [u32], output: &mut [u32], round: usize) {
    let (rank, size) = (group.rank(), group.world_size());
    let (root, share) = (round % size, input.len() / size);
    let expected = |rank, start| (start..start + share).map(move |index| value(rank, round, index));

    fill(input, rank, round);
    group.all_reduce_in_place(input, ReduceOp::Sum).unwrap();
    assert_summed(input, size, round);

    fill(input, rank, round);
    group.broadcast_in_place(&mut input[..share], root).unwrap();
    assert!(input[..share].iter().copied().eq(expected(root, 0)));

    fill(input, rank, round);
    group.all_to_all_into(input, output).unwrap();
    input.fill(0);
    assert!(output.iter().copied().eq((0..size).flat_map(|from| expected(from, rank * share))));

    fill(input, rank, round);
    group.all_gather_into(&input[..share], output).unwrap();
    input.fill(0);
    assert!(output.iter().copied().eq((0..size).flat_map(|from| expected(from, 0))));

    fill(input, rank, round);
    if rank == root {
        group.send_slice(input, (root + 1) % size, 5).unwrap();
        input.fill(0);
    } else if rank == (root + 1) % size {
        group.recv_slice(output, root, 5).unwrap();
        assert!(output[..share].iter().copied().eq(expected(root, 0)));
    }
}

#[test]
fn shared_and_ordinary_buffers_mix_in_every_collective() {
    for transport in TRANSPORTS {
        over(transport, 3).on_processes(|group| {
            let len = 3 * 50_001;
            let (mut shared, mut ordinary) = (group.alloc(len + 1).unwrap(), vec![0; len]);
            let input = if group.rank() == 2 { &mut ordinary[..] } else { &mut shared[1..] };
            (0..4).for_each(|round| run_every_collective(&group, input, &mut vec![0; len], round));
            if *transport == "shm" {
                assert_eq!(borrowed_buffers(), if group.rank() == 2 { 2 } else { 1 });
            }
        });
    }
}

#[test]
fn a_new_buffer_takes_the_place_of_a_dropped_one() {
    // In a ring, a rank would borrow from only one of the two others.
    let ranks =
        Ranks::new(3).configure(|_, settings| settings.transport("shm").algorithm("direct"));
    ranks.on_processes(|group| {
        for round in 0..20 {
            let mut buffer = group.alloc(30_000 + 9_000 * (round % 3)).unwrap();
            for _ in 0..2 {
                fill(&mut buffer, group.rank(), round);
                group.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap();
                assert_summed(&buffer, 3, round);
            }
        }
        assert_eq!(borrowed_buffers(), 2);
    });
}

#[test]
fn a_rank_that_cannot_take_the_file_gets_copies() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    over("shm", 3).on_processes(|group| {
        let mut buffer = group.alloc(100_000).unwrap();
        let limit = getrlimit(Resource::Nofile);
        // `poll` refuses more descriptors than the limit, so it cannot be zero.
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
        for round in 0..3 {
            fill(&mut buffer, group.rank(), round);
            group.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap();
            assert_summed(&buffer, 3, round);
        }
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!(borrowed_buffers(), 0);
    });
}

#[test]
fn all_ranks_learn_that_one_has_no_memory() {
    on_threads(3, |group| {
        let error = group.alloc::<f32>(if group.rank() == 1 { 1 << 50 } else { 8 }).unwrap_err();
        assert!(error.to_string().contains("there is no memory for"), "{error}");
        group.barrier().unwrap();
    });
}
