//! A library that can only exchange short messages, written as an outside author would.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use burnring_core::{
    Bootstrap, Call, CommError, CommResult, Composed, ErrorKind, Library, Rank, wait_for,
};
use burnring_group::register_backend;
use burnring_testkit::conformance::check_backend;

/// No multiple of an element's size.
const MAX_LEN: usize = 60_003;

/// By group, sender and receiver.
type Mail = BTreeMap<([u8; 32], Rank, Rank), VecDeque<Vec<u8>>>;

static MAIL: Mutex<Mail> = Mutex::new(Mail::new());
static NEWS: Condvar = Condvar::new();

struct Post {
    group: [u8; 32],
    rank: Rank,
    aborted: AtomicBool,
}

impl Library for Post {
    fn abort(&self, _: &CommError) {
        let _mail = MAIL.lock();
        self.aborted.store(true, Ordering::SeqCst);
        NEWS.notify_all();
    }

    fn max_len(&self) -> usize {
        MAX_LEN
    }

    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        let patience = call.timeout.unwrap_or(Duration::MAX);
        let mut mail = MAIL.lock().unwrap();
        for (peer, input) in inputs.iter().enumerate().filter(|(_, input)| !input.is_empty()) {
            assert!(peer != self.rank && input.len() <= MAX_LEN);
            mail.entry((self.group, self.rank, peer)).or_default().push_back(input.to_vec());
        }
        NEWS.notify_all();
        for (peer, output) in outputs.iter_mut().enumerate().filter(|(_, it)| !it.is_empty()) {
            let letter = loop {
                if self.aborted.load(Ordering::SeqCst) {
                    return Err(CommError::new(ErrorKind::Aborted, "the post has closed"));
                }
                let letters = mail.entry((self.group, peer, self.rank)).or_default();
                if let Some(letter) = letters.pop_front() {
                    break letter;
                }
                let waited;
                (mail, waited) = NEWS.wait_timeout(mail, patience).unwrap();
                if waited.timed_out() {
                    return Err(CommError::new(ErrorKind::Timeout, "no letter came"));
                }
            };
            output.copy_from_slice(&letter);
        }
        Ok(())
    }
}

#[test]
fn short_messages_make_a_whole_backend() {
    let open = |job: Arc<dyn Bootstrap>| {
        let post = Post { group: job.secret("post"), rank: job.rank(), aborted: false.into() };
        Ok(Box::new(Composed::new(post, job.rank(), job.world_size())) as _)
    };
    register_backend("post", open).unwrap();
    check_backend("post");
}

#[test]
fn a_start_that_never_ends_is_left_when_another_rank_fails() {
    let open = |job: Arc<dyn Bootstrap>| {
        if job.rank() == 1 {
            return Err(CommError::new(ErrorKind::Backend, "the card is on fire"));
        }
        let stuck = || {
            std::thread::sleep(Duration::from_secs(3600));
            Err(CommError::new(ErrorKind::Timeout, "it was waited for"))
        };
        wait_for("starting", job.connect_timeout(), || job.check(), stuck)
    };
    register_backend("stuck", open).unwrap();
    for error in crate::job::failures_to_join(&["stuck"; 3]) {
        assert!(error.to_string().contains("on rank 1: the card is on fire"), "{error}");
    }
}
