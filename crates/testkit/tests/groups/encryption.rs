//! What somebody on the network between the hosts can read, and what comes of a change.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_testkit::Ranks;
use burnring_testkit::conformance::check_group;
use parking_lot::Mutex;
use xtask::Hosts;

use crate::hosts::{OnHosts, THREE_HOSTS};
use crate::shrink::{assert_no_quorum, assert_works, work_until_it_fails};

const WORDS: usize = 20_000;

/// The seeds of what goes through a broadcast, an all-reduce and a message, and through the store.
const TENSORS: [u64; 3] = [1, 2, 3];
const ENTRY: u64 = 4;

fn words(seed: u64) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..WORDS).map(|_| random.u64(..)).collect()
}

fn move_known_bytes(group: ProcessGroup) {
    let [broadcast, reduced, message] = TENSORS.map(words);
    let only_on = |rank, values: &Vec<u64>| match group.rank() == rank {
        true => values.clone(),
        false => vec![0; WORDS],
    };
    assert!(group.broadcast(only_on(0, &broadcast), 0).unwrap() == broadcast);
    assert!(group.all_reduce(only_on(1, &reduced), ReduceOp::Sum).unwrap() == reduced);
    let entry: Vec<u8> = bytemuck::cast_slice(&words(ENTRY)).to_vec();
    match group.rank() {
        0 => assert!(group.recv_from::<Vec<u64>>(2, 0).unwrap() == message),
        1 => group.store().set("entry", &entry).unwrap(),
        _ => group.send_to(message, 0, 0).unwrap(),
    }
    assert!(group.store().get("entry").unwrap() == entry);
    group.barrier().unwrap();
}

/// How many words of each tensor and of the entry are in a capture of the whole job.
fn words_on_the_wire(variables: &str) -> Option<([usize; 3], usize)> {
    let capture = Arc::new(Mutex::new(Vec::new()));
    let frames = Arc::clone(&capture);
    let record = move |frame: &mut [u8]| frames.lock().extend_from_slice(frame);
    let tapped = |count| Hosts::tapped(count, Duration::ZERO, record);
    OnHosts { variables, ..THREE_HOSTS }.run_on(tapped, move_known_bytes).then_some(())?;

    let capture = capture.lock();
    // The name of the backend is in each rank's first message to rank 0.
    assert!(!capture.windows(6).any(|text| text == b"secret" || text == b"native"));
    let known: HashSet<u64> = TENSORS.into_iter().chain([ENTRY]).flat_map(words).collect();
    let all = capture.windows(8).map(bytemuck::pod_read_unaligned::<u64>);
    let seen: HashSet<u64> = all.filter(|word| known.contains(word)).collect();
    let count = |seed| words(seed).iter().filter(|word| seen.contains(word)).count();
    Some((TENSORS.map(count), count(ENTRY)))
}

#[test]
fn a_capture_holds_no_word_of_a_tensor_or_of_the_store() {
    if let Some(seen) = words_on_the_wire("") {
        assert_eq!(seen, ([0; 3], 0));
    }
}

#[test]
fn with_encryption_off_it_holds_the_tensors_and_still_not_the_store() {
    if let Some((tensors, entry)) = words_on_the_wire("BURNRING_ENCRYPTION=off") {
        // A few words are split between two frames.
        assert!(tensors.iter().all(|count| *count > WORDS * 9 / 10), "{tensors:?}");
        assert_eq!(entry, 0);
    }
}

/// Hosts on which what host 2 sends to host 1 is changed, once that is 8 MiB.
fn tampering(count: usize) -> Result<Hosts, impl ToString> {
    const AFTER: usize = 8 << 20;
    let (sent, pair) = (AtomicUsize::new(0), [2, 1].map(|it| Hosts::address(it).octets()).concat());
    Hosts::tapped(count, Duration::ZERO, move |frame| {
        if frame.len() > 1000 && frame[..64].windows(8).any(|it| it == pair) {
            let before = sent.fetch_add(frame.len(), Ordering::SeqCst);
            // One bit of more than one frame, since TCP throws away one that it has had already.
            if (AFTER..AFTER + (256 << 10)).contains(&before) {
                frame[frame.len() - 1] ^= 1;
            }
        }
    })
}

fn lose_rank_2(group: &ProcessGroup) {
    match group.rank() {
        2 => assert_no_quorum(group, "rank 2 cannot go on"),
        _ => assert_works(&group.shrink().unwrap(), &[0, 1]),
    }
}

const TAMPERED: OnHosts =
    OnHosts { variables: "BURNRING_HEARTBEAT_TIMEOUT=10 BURNRING_ALGORITHM=direct", ..THREE_HOSTS };

#[test]
fn a_changed_bit_in_a_tensor_is_an_error_that_names_the_link() {
    TAMPERED.run_on(tampering, |group| {
        let error = work_until_it_fails(&group);
        let words = "rank 2 is cut off from rank 1: their link carried bytes that were changed";
        assert!(
            error.kind() == ErrorKind::RankLost && error.to_string().contains(words),
            "{error}"
        );
        lose_rank_2(&group);
    });
}

#[test]
fn so_is_one_in_the_store() {
    TAMPERED.run_on(tampering, |group| {
        let store = group.store();
        if group.rank() == 2 {
            (0..12).for_each(|key| store.set(&key.to_string(), vec![key; 1 << 20]).unwrap());
        }
        if group.rank() == 1 {
            let intact =
                |key: u8| Some(store.get_from(2, &key.to_string()).ok()? == [key; 1 << 20]);
            assert!((0..12).map_while(intact).all(|is_intact| is_intact) && intact(11).is_none());
        }
        let error = work_until_it_fails(&group).to_string();
        assert!(["rank 1", "rank 2", "cut off"].iter().all(|it| error.contains(it)), "{error}");
        lose_rank_2(&group);
    });
}

#[test]
fn encrypted_links_conform() {
    let ranks = Ranks::new(3).configure(|_, it| it.transport("tcp").encryption("always"));
    ranks.on_processes(|group| check_group(&group));
}
