//! The TCP transport.

use std::collections::HashMap;
use std::io::{self, ErrorKind::WouldBlock, IoSlice};

use burnring_control::Job;
use burnring_core::{Bootstrap, Interest, Link, Rank, Wakeup};

use crate::harness::*;

/// Links a rank to all others, and checks that each link leads to the rank that it should.
pub(crate) fn link_to_all(job: &Job) -> HashMap<Rank, Box<dyn Link>> {
    let peers: Vec<_> = (0..job.world_size()).filter(|peer| *peer != job.rank()).collect();
    let mut links = job.tcp_transport().connect(&peers).unwrap();
    assert_eq!(links.len(), peers.len());
    for (peer, link) in &mut links {
        let parts = [[job.rank() as u8], [*peer as u8]];
        assert_eq!(link.send(&parts.each_ref().map(|part| IoSlice::new(part))).unwrap(), 2);
    }
    for (peer, link) in &mut links {
        let mut greeting = [0; 2];
        assert_eq!(patiently(|| link.recv(&mut greeting)).unwrap(), 2);
        assert_eq!(greeting, [*peer as u8, job.rank() as u8]);
    }
    links
}

fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    eventually(|| Some(attempt()).filter(|it| !matches!(it, Err(e) if e.kind() == WouldBlock)))
}

fn pair(members: &[Member]) -> [Box<dyn Link>; 2] {
    let links = in_parallel(members, |it| link_to_all(&it.job).into_values().next().unwrap());
    links.try_into().ok().unwrap()
}

fn pattern(length: usize) -> Vec<u8> {
    Vec::from_iter(0..251).repeat(length / 251)
}

#[test]
fn every_pair_links_as_often_as_it_asks() {
    let counts = in_parallel(&form(4), |member| [0; 3].map(|_| link_to_all(&member.job).len()));
    assert_eq!(counts, [[3; 3]; 4]);
}

#[test]
fn peeks_and_reads_of_any_size_see_one_stream() {
    let members = form(2);
    let [mut sender, mut receiver] = pair(&members);
    let data = pattern(8 << 20);
    let (mut sent, mut received) = (0, Vec::<u8>::new());
    let mut sizes = [1, 48, 4095, 4096, 70_000, 1 << 20, 9].into_iter().cycle();
    for by_peeking in [true, false].into_iter().cycle() {
        if sent < data.len() {
            sent += sender.send(&[IoSlice::new(&data[sent..])]).unwrap_or(0);
        }
        let mut piece = vec![0; sizes.next().unwrap()];
        let count = if by_peeking {
            let mut peek = || io::Read::read(&mut receiver.peek(piece.len())?, &mut piece);
            patiently(&mut peek).inspect(|count| receiver.consume(*count))
        } else {
            patiently(|| receiver.recv(&mut piece))
        };
        received.extend(&piece[..count.unwrap()]);
        if received.len() == data.len() {
            break;
        }
    }
    assert!(received == data);
}

#[test]
fn buffered_bytes_keep_a_rank_from_sleeping() {
    let members = form(2);
    let [mut sender, mut receiver] = pair(&members);
    let reading = Interest { read: true, write: false };
    assert!(matches!(receiver.before_sleep(reading), Wakeup::Socket(_, it) if it == reading));
    sender.send(&[IoSlice::new(b"ab")]).unwrap();
    patiently(|| receiver.recv(&mut [0])).unwrap();
    assert!(matches!(receiver.before_sleep(reading), Wakeup::Now));
}

#[test]
fn what_was_accepted_arrives_though_the_link_is_dropped_with_input_unread() {
    let members = form(2);
    let [mut sender, mut receiver] = pair(&members);
    let data = pattern(64 << 20);
    let mut sent = 0;
    while let Ok(count) = sender.send(&[IoSlice::new(&data[sent..])]) {
        sent += count;
    }
    receiver.send(&[IoSlice::new(b"before the drop")]).unwrap();
    drop(sender);
    receiver.send(&[IoSlice::new(b"after the drop")]).unwrap();

    let (mut received, mut filled) = (vec![0; data.len()], 0);
    while let Ok(count) = patiently(|| receiver.recv(&mut received[filled..])) {
        filled += count;
    }
    assert_eq!(filled, sent);
    assert!(received[..sent] == data[..sent]);
}

#[test]
fn linking_to_a_rank_that_left_names_it() {
    let mut members = form(3);
    members.remove(1);
    for member in &members {
        member.heard.events(1);
        assert_says(&member.job.tcp_transport().connect(&[1]).map(drop), &["rank 1 left"]);
    }
}
