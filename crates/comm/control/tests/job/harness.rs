use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use burnring_control::{Departure, Job, Observer, Resolved, Settings};
use burnring_core::{CommResult, Rank};
use burnring_tcp::Listener;
use parking_lot::Mutex;

/// Far longer than anything takes, so that only a hang reaches it.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    Departed(Rank, Departure),
    Notified(Rank, Vec<u8>),
}

/// Records what it hears, and answers a question with the asker's rank and the question.
#[derive(Debug, Default)]
pub(crate) struct Recorder(Mutex<Vec<Event>>);

impl Recorder {
    /// All events so far, once there are at least `count`.
    pub(crate) fn events(&self, count: usize) -> Vec<Event> {
        eventually(|| Some(self.0.lock().clone()).filter(|events| events.len() >= count))
    }
}

impl Observer for Recorder {
    fn departed(&self, rank: Rank, how: Departure) {
        self.0.lock().push(Event::Departed(rank, how));
    }

    fn notified(&self, from: Rank, notice: &[u8]) {
        self.0.lock().push(Event::Notified(from, notice.to_vec()));
    }

    fn answer(&self, from: Rank, question: &[u8]) -> Vec<u8> {
        [&[from as u8], question].concat()
    }
}

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) job: Job,
    pub(crate) heard: Arc<Recorder>,
}

pub(crate) fn join(settings: Settings) -> CommResult<Member> {
    let heard = Arc::<Recorder>::default();
    Ok(Member { job: Job::join(&Resolved::new(&settings)?, heard.clone())?, heard })
}

/// The settings that the ranks of a fresh job share.
pub(crate) fn job_of(world_size: usize) -> Settings {
    let settings = Settings::new().ignore_environment().world_size(world_size);
    settings.master_port(free_ports(1)).connect_timeout(DEADLINE)
}

/// Settings whose whole environment is `variables`, such as `"RANK=0 WORLD_SIZE=2"`. The last wins.
pub(crate) fn with_variables(variables: &str) -> Settings {
    let variables = variables.to_owned();
    Settings::new().environment(move |name| {
        let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.rfind(|(found, _)| *found == name).map(|(_, value)| value.to_owned())
    })
}

pub(crate) fn form(world_size: usize) -> Vec<Member> {
    let settings = job_of(world_size);
    in_parallel(0..world_size, |rank| join(settings.clone().rank(rank)).unwrap())
}

pub(crate) fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The first of up to 8 free ports in a row. They lie below those that the system hands out, so
/// that nothing takes them before the test does.
pub(crate) fn free_ports(count: u16) -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    eventually(|| {
        let slot =
            std::process::id().wrapping_mul(101) % 1200 + NEXT.fetch_add(1, Ordering::Relaxed);
        let first = 10_000 + (slot % 1200) as u16 * 8;
        let is_free = |port| Listener::bind(Ipv4Addr::LOCALHOST.into(), [port]).is_ok();
        (first..first + count).all(is_free).then_some(first)
    })
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "still waiting after {DEADLINE:?}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that `outcome` is an error of one line that has each of `phrases`.
#[track_caller]
pub(crate) fn assert_says<T: std::fmt::Debug>(outcome: &CommResult<T>, phrases: &[&str]) {
    let message = outcome.as_ref().unwrap_err().to_string();
    assert!(!message.contains('\n'), "{message}");
    for phrase in phrases {
        assert!(message.contains(phrase), "no {phrase:?} in: {message}");
    }
}
