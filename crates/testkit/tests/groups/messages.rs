use std::net::TcpListener;

use burn_std::TensorData;
use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::{Communicator, Settings, TcpComm};
use burnring_testkit::on_threads;

use crate::{TRANSPORTS, over};

fn pass_a_quarter_gibibyte(ring: &dyn Communicator) {
    let (rank, size) = (ring.rank(), ring.world_size());
    let tensor = |rank: usize| {
        let page: Vec<u8> = (0..4099).map(|index| (index * (2 * rank + 1)) as u8).collect();
        let mut bytes = page.repeat((256 << 20) / page.len() + 1);
        bytes.truncate(256 << 20);
        TensorData::new(bytes, [256, 1 << 20])
    };
    assert!(ring.send_recv(&tensor(rank)).unwrap() == tensor((rank + size - 1) % size));
}

#[test]
fn every_rank_passes_256_mebibytes_at_once() {
    let _turn = crate::data::MEMORY.lock();
    for (transport, size) in TRANSPORTS.iter().flat_map(|name| [1, 2, 3].map(|size| (name, size))) {
        over(transport, size).on_threads(|group| pass_a_quarter_gibibyte(&group));
    }
}

#[test]
fn a_ring_forms_from_a_list_of_addresses() {
    for size in [1, 2, 3] {
        // Each loopback address has ports of its own, and no other test uses these.
        let host = |rank: usize| {
            if cfg!(target_os = "linux") {
                format!("127.0.77.{}", rank + 1)
            } else {
                "127.0.0.1".into()
            }
        };
        let free =
            |rank| TcpListener::bind((host(rank), 0)).unwrap().local_addr().unwrap().to_string();
        let addresses: Vec<String> = (0..size).map(free).collect();
        std::thread::scope(|scope| {
            for rank in (0..size).rev() {
                let addresses = addresses.clone();
                scope.spawn(move || {
                    let ring = TcpComm::with_settings(
                        addresses,
                        rank,
                        &Settings::new().ignore_environment(),
                    )
                    .unwrap();
                    let tensor =
                        |rank: usize| TensorData::new(vec![rank as i16; rank * 2], [rank, 2]);
                    ring.send(&tensor(rank)).unwrap();
                    assert_eq!(ring.recv().unwrap(), tensor((rank + size - 1) % size));
                    assert_eq!(
                        ring.send_recv(&tensor(rank)).unwrap(),
                        tensor((rank + size - 1) % size)
                    );
                    ring.barrier().unwrap();
                    assert_eq!(
                        ring.group().all_reduce(vec![1_u8], ReduceOp::Sum).unwrap(),
                        [size as u8]
                    );
                });
            }
        });
    }
}

#[test]
fn a_ring_refuses_a_rank_or_an_address_that_cannot_be() {
    let cases: [(&[&str], usize); 3] =
        [(&[], 0), (&["127.0.0.1:1"], 1), (&["127.0.0.1", "127.0.0.1:2"], 1)];
    for (addresses, rank) in cases {
        let error = TcpComm::connect(addresses.iter().map(|text| text.to_string()).collect(), rank)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting, "{error}");
    }
}

#[test]
fn a_message_that_does_not_fit_stays_for_the_next_receive() {
    on_threads(2, |group| {
        for len in [3, 300_000] {
            if group.rank() == 0 {
                group.send_to(vec![7_i32; len], 1, 5).unwrap();
                continue;
            }
            let error = group.recv_into(&mut vec![0.0_f32; len], 0, 5).unwrap_err();
            assert!(
                error.to_string().contains(&format!("has i32 [{len}], and the slice f32 [{len}]")),
                "{error}"
            );
            assert!(group.recv_from::<Vec<i32>>(0, 5).unwrap() == vec![7; len]);
        }
        assert_eq!(group.send_to(vec![1_u8], 2, 0).unwrap_err().kind(), ErrorKind::InvalidCall);
    });
}

#[test]
fn what_a_rank_sent_before_it_left_still_arrives() {
    for transport in TRANSPORTS {
        over(transport, 2).on_threads(|group| {
            if group.rank() == 0 {
                return group.send_to(vec![4_u8; 1000], 1, 9).unwrap();
            }
            std::thread::sleep(std::time::Duration::from_millis(300));
            assert_eq!(group.recv_from::<Vec<u8>>(0, 9).unwrap(), [4; 1000]);
            assert_eq!(group.recv_from::<Vec<u8>>(0, 9).unwrap_err().kind(), ErrorKind::RankLost);
        });
    }
}

#[test]
fn a_flood_of_messages_that_nobody_receives_is_refused() {
    on_threads(2, |group| {
        let error = match group.rank() {
            0 => (0..10_000).find_map(|_| group.send_slice(&[0_u8; 60_000], 1, 1).err()).unwrap(),
            _ => group.recv_from::<Vec<u8>>(0, 2).unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
        assert!(error.to_string().contains("more than 32 MiB"), "{error}");
    });
}
