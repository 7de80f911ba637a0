//! Jobs with no token on a machine with two users. Linux lets each thread be a user of its own.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use burnring_control::{JoinListener, JoinRequest, Resolved};
use burnring_testkit::skip_unavailable;
use rustix::process::Uid;
use rustix::thread::set_thread_uid;

use crate::harness::*;
use crate::links::link_to_all;

fn as_other_user<R: Send>(work: impl FnOnce() -> R + Send) -> Option<R> {
    let work = || match set_thread_uid(Uid::from_raw(54321)) {
        Ok(()) => Some(work()),
        Err(_) => {
            skip_unavailable("a second user", "it needs root");
            None
        }
    };
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn another_user_is_told_so_and_the_job_goes_on() {
    for settings in [job_of(3), job_of(3).insecure(true)] {
        let own_rank = |rank| link_to_all(&join(settings.clone().rank(rank)).unwrap().job).len();
        thread::scope(|scope| {
            let early = [0, 1].map(|rank| scope.spawn(move || own_rank(rank)));
            if let Some(outcome) = as_other_user(|| join(settings.clone().rank(2))) {
                assert_says(&outcome, &["belongs to another user", "BURNRING_TOKEN"]);
            }
            assert_eq!((own_rank(2), early.map(|rank| rank.join().unwrap())), (2, [2, 2]));
        });
    }
}

#[test]
fn a_rank_tells_nothing_to_another_users_listener_that_would_admit_it() {
    let Some(listener) = as_other_user(|| TcpListener::bind("127.0.0.1:0").unwrap()) else {
        return;
    };
    let settings = job_of(2).rank(1).master_port(listener.local_addr().unwrap().port());
    let rank = thread::spawn(|| join(settings));
    let after_hello = as_other_user(|| {
        let (mut stream, mut hello, mut rest) = (listener.accept().unwrap().0, [0; 35], Vec::new());
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.read_exact(&mut hello).unwrap();
        // The same version, "accepted", and a share.
        stream.write_all(&[&hello[..10], &[0; 34]].concat()).unwrap();
        stream.read_to_end(&mut rest).unwrap();
        rest
    });
    assert_eq!(after_hello, Some(Vec::new()));
    assert_says(&rank.join().unwrap(), &["belongs to another user"]);
}

#[test]
fn another_user_cannot_join_an_elastic_job() {
    let settings = job_of(1).rank(0).min_ranks(1);
    let join_listener =
        JoinListener::open(&Resolved::new(&settings).unwrap(), Ipv4Addr::LOCALHOST.into()).unwrap();
    let newcomer = Resolved::new(&settings.join_running(true)).unwrap();
    let Some(outcome) = as_other_user(|| JoinRequest::await_invitation(&newcomer, false)) else {
        return;
    };
    assert_says(&outcome, &["belongs to another user"]);
    assert_eq!(join_listener.waiting(), 0);
}

#[test]
fn a_token_lets_two_users_share_a_job() {
    let Some(()) = as_other_user(|| ()) else { return };
    let settings = job_of(2).token("secret");
    let linked = |rank| link_to_all(&join(settings.clone().rank(rank)).unwrap().job).len();
    thread::scope(|scope| {
        let own = scope.spawn(|| linked(0));
        assert_eq!((as_other_user(|| linked(1)), own.join().unwrap()), (Some(1), 1));
    });
}
