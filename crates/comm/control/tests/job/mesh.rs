//! Notices, questions and the store.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use burnring_control::{Departure, Job, MAX_NOTICE_BYTES, Observer, Resolved, Settings};
use burnring_core::{Bootstrap, ErrorKind, Rank};

use crate::harness::*;

#[test]
fn notices_come_in_order_and_before_the_goodbye() {
    let mut members = form(3);
    let notices: Vec<_> = (0..100).map(|index| vec![index; MAX_NOTICE_BYTES]).collect();
    for notice in &notices {
        members[0].job.notify(&[0, 2], notice);
    }
    let leaver = members.remove(0);
    drop(leaver.job);

    let left = Event::Departed(0, Departure::Left);
    let mut expected: Vec<_> = notices.into_iter().map(|it| Event::Notified(0, it)).collect();
    expected.push(left.clone());
    assert!(members[1].heard.events(expected.len()) == expected);
    assert_eq!(members[0].heard.events(1), [left]);
    assert_eq!(leaver.heard.events(0), []);
}

#[test]
fn a_question_is_settled_by_an_answer_or_a_departure() {
    let mut members = form(4);
    members.remove(0);
    let answers = members[1].job.ask(&[3, 0, 2, 1, 9], b"?", Duration::MAX);
    let answer = Some(vec![2, b'?']);
    assert_eq!(answers, [answer.clone(), None, None, answer, None]);
}

/// An observer that holds up its control thread at the question "first", until it is released.
struct Held(Barrier);

impl Observer for Held {
    fn departed(&self, _: Rank, _: Departure) {}

    fn notified(&self, _: Rank, _: &[u8]) {}

    fn answer(&self, _: Rank, question: &[u8]) -> Vec<u8> {
        if question == b"first" {
            self.0.wait();
        }
        question.to_vec()
    }
}

/// Rank 1's observer is the held one.
fn held_pair() -> (Vec<Job>, Arc<Recorder>, Arc<Held>) {
    let settings = job_of(2).heartbeat_timeout(10 * DEADLINE);
    let (heard, held) = (Arc::<Recorder>::default(), Arc::new(Held(Barrier::new(2))));
    let observers: [Arc<dyn Observer>; 2] = [heard.clone(), held.clone()];
    let jobs = in_parallel(observers.into_iter().enumerate(), |(rank, observer)| {
        Job::join(&Resolved::new(&settings.clone().rank(rank)).unwrap(), observer).unwrap()
    });
    (jobs, heard, held)
}

#[test]
fn a_peer_that_does_not_read_is_given_up_on_when_its_queue_is_full() {
    let (jobs, heard, held) = held_pair();
    jobs[0].ask(&[1], b"first", Duration::ZERO);
    for _ in 0..(256 << 20) / MAX_NOTICE_BYTES {
        jobs[0].notify(&[1], &[0; MAX_NOTICE_BYTES]);
    }
    held.0.wait();
    assert!(matches!(heard.events(1)[..], [Event::Departed(1, Departure::Silent(_))]));
}

#[test]
fn a_late_answer_is_not_taken_for_the_next() {
    let (jobs, _, held) = held_pair();
    let first = jobs[0].ask(&[1], b"first", Duration::from_millis(20));
    held.0.wait();
    assert_eq!(first, [None]);
    assert_eq!(jobs[0].ask(&[1], b"second", DEADLINE), [Some(b"second".to_vec())]);
}

#[test]
fn the_store_outlives_the_writer_and_rank_0() {
    let mut members = form(3);
    let large: Vec<_> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    members[0].job.store().set("large", &large).unwrap();
    members.remove(0);
    for (rank, member) in (1..).zip(&members) {
        member.job.store().set(&format!("of {rank}"), [rank]).unwrap();
    }
    for member in &members {
        let store = member.job.store();
        assert!(store.get_from(0, "large").unwrap() == large);
        assert_eq!([store.get("of 1").unwrap(), store.get("of 2").unwrap()], [[1], [2]]);
        let never = store.get_from(0, "never");
        assert_says(&never, &["\"never\"", "rank 0 left"]);
        assert_eq!(never.unwrap_err().ranks(), [0]);
        assert_says(&store.set("large", "again"), &["only once"]);
    }
}

#[test]
fn the_store_states_its_limits() {
    let alone = Settings::new().ignore_environment().connect_timeout(Duration::from_millis(10));
    let member = join(alone).unwrap();
    let store = member.job.store();
    assert_says(&store.set(&"k".repeat(1025), ""), &["1024 bytes for a key"]);
    assert_says(&store.set("k", vec![0; (1 << 20) + 1]), &["1048576 bytes for a value"]);
    assert_eq!(store.get("k").unwrap_err().kind(), ErrorKind::Timeout);
    assert_says(&store.get_from(1, "k"), &["no rank 1"]);
    let value = vec![0; 1 << 20];
    let stored = (0..300).take_while(|key| store.set(&key.to_string(), &value).is_ok()).count();
    assert_eq!(stored, 255);
}

#[test]
fn secrets_differ_by_job_and_purpose_but_not_by_rank() {
    let (first, second) = (form(2), form(2));
    assert_eq!(first[0].job.secret("a"), first[1].job.secret("a"));
    assert_ne!(first[0].job.secret("a"), first[0].job.secret("b"));
    assert_ne!(first[0].job.secret("a"), second[0].job.secret("a"));
}

#[tokio::test]
async fn a_job_can_be_joined_used_and_left_inside_a_runtime() {
    let settings = job_of(2);
    let other = settings.clone().rank(1);
    let other = std::thread::spawn(|| join(other).unwrap());
    let member = join(settings.rank(0)).unwrap();
    let other = other.join().unwrap();
    assert_eq!(other.job.tcp_transport().connect(&[0]).unwrap().len(), 1);
    assert_eq!(member.job.tcp_transport().connect(&[1]).unwrap().len(), 1);
    assert_eq!(member.job.ask(&[1], b"", DEADLINE), [Some(vec![0])]);
    drop(member);
    assert_eq!(other.heard.events(1), [Event::Departed(0, Departure::Left)]);
}
