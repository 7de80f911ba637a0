//! A recording of a real job's traffic: what it gives away, and what mutations of it do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use burnring_control::{Job, Resolved};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};

use crate::harness::*;
use crate::strangers::call;

const TOKEN: &str = "a token to look for";

/// The handshake's bytes from the caller, and from the listener.
const HANDSHAKE: [usize; 2] = [35 + 81, 44 + 59];

fn join_among(ports: [u16; 2], rank: usize) -> Job {
    let addresses = ports.map(|port| format!("127.0.0.1:{port}"));
    let settings = Resolved::new(&job_of(2).rank(rank).token(TOKEN)).unwrap();
    Job::from_addresses(&addresses, &settings, Arc::<Recorder>::default()).unwrap()
}

/// What the caller and the listener sent, on the rendezvous and then on the control connection, which
/// leaves TCP after its handshake.
fn record_a_job() -> Vec<Vec<Vec<u8>>> {
    let (relay, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), free_ports(2));
    let forward = |(mut from, mut to): (&TcpStream, &TcpStream)| {
        let (mut recording, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            recording.extend_from_slice(&buffer[..count]);
            let _ = to.write_all(&buffer[..count]);
        }
        let _ = to.shutdown(Shutdown::Write);
        recording
    };
    thread::scope(|scope| {
        for (rank, first) in [(0, port), (1, relay.local_addr().unwrap().port())] {
            scope.spawn(move || drop(join_among([first, port + 1], rank)));
        }
        let connections = [(); 2].map(|()| {
            let (caller, listener) = (relay.accept().unwrap().0, call(port));
            scope.spawn(move || in_parallel([(&caller, &listener), (&listener, &caller)], forward))
        });
        connections.map(|connection| connection.join().unwrap()).to_vec()
    })
}

#[test]
fn neither_the_token_nor_a_setting_is_on_the_wire_and_a_replay_is_refused() {
    let recordings = record_a_job().concat();
    let shows = |text: &str| {
        recordings.iter().any(|bytes| bytes.windows(text.len()).any(|it| it == text.as_bytes()))
    };
    assert!(shows("burnring") && !shows("native") && !shows(TOKEN));

    let port = free_ports(2);
    thread::scope(|scope| {
        scope.spawn(|| join_among([port, port + 1], 0));
        let mut replay = call(port);
        replay.write_all(&recordings[0][..HANDSHAKE[0]]).unwrap();
        let mut replies = [0; HANDSHAKE[1]];
        replay.read_exact(&mut replies).unwrap();
        assert_eq!([replies[10], replies[44 + 10]], [0, 3], "a challenge, then 'wrong token'");
        join_among([port, port + 1], 1);
    });
}

#[test]
fn no_decoder_is_upset_by_noise_or_by_mutations_of_real_traffic() {
    use burnring_control::fuzz::{control_stream, join_stream, rendezvous_stream};
    use burnring_tcp::fuzz::{hello, reply};

    for connection in record_a_job() {
        for ((bytes, handshake), length) in connection.iter().zip([hello, reply]).zip(HANDSHAKE) {
            fuzz(handshake, &bytes[..length]);
        }
    }
    // A registration, a layout, and where a rank listens.
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    fuzz(rendezvous_stream, &framed(b"\0\x02\x06native\x04auto\x04auto\x02on\0\x1e\0\x01h\x01p"));
    fuzz(rendezvous_stream, &framed(&[&[0][..], &[7; 48], b"\x02\x02\0\x01\0\x1e\0"].concat()));
    fuzz(rendezvous_stream, &framed(b"\0\x02h0\x50\x02h1\x51"));
    // A report on one connection.
    fuzz(control_stream, &framed(b"\x0b\x01\x07\x20\x10\x01"));
    // A heartbeat, a notice, a question and its answer. Then an entry, its release and a goodbye.
    fuzz(
        control_stream,
        b"\x01\0\0\0\0\x03\0\0\0\x03\x01n\x04\0\0\0\x04\x07\x01q\x05\0\0\0\x05\x07\x01\x01a",
    );
    fuzz(control_stream, b"\x07\0\0\0\x06\x03s/k\x01v\x03\0\0\0\x09\x01s\x01\0\0\0\x01");
    // A request, and an invitation to be rank 2 of 3.
    fuzz(join_stream, b"\x19\0\0\0\0\x03job\x06native\x04auto\x04auto\x02on");
    fuzz(join_stream, b"\x19\0\0\0\x05\x02h0\x50an id of sixteen\x02\x03\x01\x01");
}

fn fuzz(decoder: fn(&[u8]), valid: &[u8]) {
    let byte = prop_oneof![any::<u8>(), 0..8u8, Just(0xff)];
    let edit = (any::<Index>(), 0..3usize, vec(byte, 0..6));
    let mutated = vec(edit, 0..4).prop_map(|edits| {
        let mut bytes = valid.to_vec();
        for (at, kind, new) in edits {
            let at = at.index(bytes.len() + 1);
            let replaced = [0, new.len(), bytes.len()][kind];
            bytes.splice(at..bytes.len().min(at + replaced), new);
        }
        bytes
    });
    let inputs = prop_oneof![9 => mutated, 1 => vec(any::<u8>(), 0..200)];
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases: 1000, rng_seed, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(contextualize_config(config)).run(&inputs, |bytes| {
        decoder(&bytes);
        Ok(())
    });
    outcome.unwrap();
}
