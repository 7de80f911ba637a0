use burnring_group::{Communicator, ProcessGroup, TensorData};

use super::collectives::assert_same;
use super::reference::distinct;

/// Each rank sends to every rank, itself too, and receives the tags in the opposite order.
pub(super) fn any_order(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let lens = [0, 3, 16_000, 2_000_003 / size / size];
    let message = |from, to: usize, tag: usize, turn: usize| {
        distinct(to * 100 + tag * 10 + turn, from, lens[tag])
    };
    let each = || (0..size).flat_map(|peer| (0..lens.len()).map(move |tag| (peer, tag)));

    let mut sends = Vec::new();
    for turn in 0..2 {
        sends
            .extend(each().map(|(to, tag)| {
                group.send_to_async(message(rank, to, tag, turn), to, tag as u64)
            }));
    }
    group.barrier().unwrap();
    for (from, tag) in each().rev() {
        let what = format!("the message of rank {from} to rank {rank} with tag {tag}");
        assert_same(
            &group.recv_from::<Vec<u32>>(from, tag as u64).unwrap(),
            &message(from, rank, tag, 0),
            &what,
        );
        let mut second = vec![0_u32; lens[tag]];
        group.recv_slice(&mut second, from, tag as u64).unwrap();
        assert_same(&second, &message(from, rank, tag, 1), &what);
    }
    sends.into_iter().for_each(|send| send.wait().unwrap());
}

pub(super) fn ring(ring: &dyn Communicator) {
    let (rank, size) = (ring.rank(), ring.world_size());
    for rows in [0, 2, 700_001 / size] {
        let tensor =
            |rank: usize| TensorData::new(distinct(1, rank, (rows + rank) * 3), [rows + rank, 3]);
        let received = ring.send_recv(&tensor(rank)).unwrap();
        assert!(received == tensor((rank + size - 1) % size), "send_recv of about {rows} rows");
    }
    ring.barrier().unwrap();
}
