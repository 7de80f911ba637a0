use std::net::TcpListener;
use std::time::Duration;

use burn_std::TensorData;
use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::{Communicator, Settings, TcpComm};
use burnring_testkit::{Ranks, on_threads};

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
            let error = group.recv_slice(&mut vec![0.0_f32; len], 0, 5).unwrap_err();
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
            std::thread::sleep(Duration::from_millis(300));
            assert_eq!(group.recv_from::<Vec<u8>>(0, 9).unwrap(), [4; 1000]);
            assert_eq!(group.recv_from::<Vec<u8>>(0, 9).unwrap_err().kind(), ErrorKind::RankLost);
        });
    }
}

#[test]
fn a_sender_that_runs_far_ahead_waits_and_harms_no_other_call() {
    on_threads(2, |group| {
        let side = group.duplicate().unwrap();
        if group.rank() == 0 {
            (0..1500).for_each(|index| group.send_slice(&[index; 15_000], 1, 1).unwrap());
            return side.send_to(vec![1_u8], 1, 0).unwrap();
        }
        let last = side.recv_from_async::<Vec<u8>>(0, 0);
        assert!(!last.wait_for(Duration::from_secs(1)), "60 MB were sent with nobody receiving");
        for index in 0..1500 {
            assert!(group.recv_from::<Vec<i32>>(0, 1).unwrap() == [index; 15_000]);
        }
        assert!(last.wait_for(Duration::MAX));
    });
}

#[test]
fn short_sends_never_wait_while_the_receiver_keeps_up_or_drops_their_group() {
    on_threads(2, |group| {
        for tag in 0..1200 {
            let passing = group.duplicate().unwrap();
            if group.rank() == 0 {
                passing.send_slice(&[7_u8; 60_000], 1, tag).unwrap();
            }
            group.barrier().unwrap();
            if group.rank() == 1 && tag % 4 == 0 {
                passing.recv_slice(&mut [0_u8; 60_000], 0, tag).unwrap();
            }
        }
    });
}

#[test]
fn receives_that_wait_in_line_do_not_time_out_while_the_line_flows() {
    Ranks::new(2).configure(|_, settings| settings.timeout(Duration::from_secs(3))).on_threads(
        |group| {
            if group.rank() == 0 {
                for index in 0..14 {
                    std::thread::sleep(Duration::from_millis(300));
                    group.send_object(&index, 1, 0).unwrap();
                }
                return;
            }
            let receives: Vec<_> =
                (0..13).map(|_| group.recv_from_async::<Vec<u8>>(0, 0)).collect();
            assert_eq!(group.recv_object::<u8>(0, 0).unwrap(), 13);
            receives.into_iter().for_each(|receive| drop(receive.wait().unwrap()));
        },
    );
}

#[test]
fn a_message_is_taken_from_whichever_rank_sends_one() {
    on_threads(4, |group| {
        let message = |rank: usize| vec![rank as u8; rank * 50_000];
        if group.rank() != 0 {
            // Rank 1 leaves at once, which is no reason to stop listening to the others.
            std::thread::sleep(Duration::from_millis(100 * (group.rank() as u64 - 1)));
            return (1..group.rank())
                .for_each(|_| group.send_to(message(group.rank()), 0, 4).unwrap());
        }
        let mut received = [(); 3].map(|()| group.recv_from_any::<Vec<u8>>(4).unwrap());
        received.sort();
        assert!(received == [2, 3, 3].map(|rank| (rank, message(rank))));
        assert_eq!(group.recv_from_any::<Vec<u8>>(4).unwrap_err().kind(), ErrorKind::RankLost);
    });
}

#[test]
fn a_discarded_message_makes_way_for_the_next() {
    for transport in crate::TRANSPORTS {
        crate::over(transport, 3).on_threads(|group| {
            for len in [3, 1 << 20] {
                if group.rank() > 0 {
                    group.send_to(vec![0_u8; len], 0, 7).unwrap();
                    group.send_to(vec![group.rank() as u8; len], 0, 7).unwrap();
                    continue;
                }
                for from in [1, 2] {
                    group.discard_from(from, 7).unwrap();
                    assert_eq!(group.recv_from::<Vec<u8>>(from, 7).unwrap(), vec![from as u8; len]);
                }
            }
        });
    }
}

#[test]
fn a_tensor_of_too_many_dimensions_does_not_block_the_ring() {
    on_threads(2, |group| {
        let error = group.send_recv(&TensorData::new(vec![7_u8], vec![1; 65])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ErroredInput, "{error}");
        let sound = TensorData::new(vec![7_u8], vec![1; 64]);
        assert!(group.send_recv(&sound).unwrap() == sound);
    });
}

#[test]
fn a_ring_inside_an_elastic_job_is_not_elastic() {
    let elastic = |name: &str| (name == "BURNRING_MIN_RANKS").then(|| "3".to_owned());
    let settings = Settings::new().environment(elastic);
    let ring = TcpComm::with_settings(vec!["127.0.0.1:7000".into()], 0, &settings).unwrap();
    assert_eq!(ring.group().min_ranks(), None);
}
