//! Callers that are not ranks of the job.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;

use crate::harness::*;
use crate::links::link_to_all;

pub(crate) fn call(port: u16) -> TcpStream {
    let stream = eventually(|| TcpStream::connect(("127.0.0.1", port)).ok());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

fn assert_dropped_unanswered(mut stream: TcpStream) {
    let outcome = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

/// Sends nonsense, then returns more idle connections than a listener keeps.
fn pester(port: u16) -> Vec<TcpStream> {
    for nonsense in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 8], &[0; 4096], b"b\n"] {
        let mut stream = call(port);
        stream.write_all(nonsense).unwrap();
        assert_dropped_unanswered(stream);
    }
    let mut idle: Vec<_> = (0..200).map(|_| call(port)).collect();
    assert_dropped_unanswered(idle.remove(0));
    idle[50].write_all(b"burnring").unwrap();
    idle
}

#[test]
fn strangers_hinder_neither_the_rendezvous_nor_a_running_job() {
    let (master, first) = (free_ports(1), free_ports(2));
    let settings = job_of(2).master_port(master).port_range(first..=first + 1).token("secret");
    let members = thread::scope(|scope| {
        let rank_0 = scope.spawn(|| join(settings.clone().rank(0)).unwrap());
        let _idle = pester(master);
        let rank_1 = join(settings.clone().rank(1)).unwrap();
        [rank_0.join().unwrap(), rank_1]
    });
    let _idle = pester(first);
    assert_eq!(in_parallel(&members, |member| link_to_all(&member.job).len()), [1, 1]);
    assert_eq!(members[0].heard.events(0), []);
}

#[test]
fn a_wrong_or_missing_token_is_told_so_and_the_job_goes_on() {
    let settings = job_of(2);
    thread::scope(|scope| {
        let rank_0 = scope.spawn(|| join(settings.clone().rank(0).token("right")));
        for stranger in [settings.clone().token("wrong"), settings.clone()] {
            assert_says(&join(stranger.rank(1)), &["different token", "BURNRING_TOKEN"]);
        }
        let rank_1 = join(settings.clone().rank(1).token("right"));
        assert!(rank_0.join().unwrap().is_ok() && rank_1.is_ok());
    });
}
