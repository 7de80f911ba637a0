use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use burnring_group::ProcessGroup;

use crate::Ranks;
use crate::ranks::Venue;

impl Ranks {
    /// Runs `test` on one thread for each rank, and returns the results in order of rank.
    ///
    /// A thread cannot be killed, so past the deadline the whole process exits.
    ///
    /// # Panics
    ///
    /// As the first rank that panics does.
    pub fn on_threads<R: Send>(&self, test: impl Fn(ProcessGroup) -> R + Sync) -> Vec<R> {
        let (venue, deadline) = (Venue::new(), Instant::now() + self.deadline);
        let (report, reports) = mpsc::channel();
        let mut results: Vec<Option<R>> =
            std::iter::repeat_with(|| None).take(self.count).collect();
        let mut first_panic = None;
        std::thread::scope(|scope| {
            for rank in 0..self.count {
                let (report, test, venue) = (report.clone(), &test, &venue);
                let run = move || test(self.join(rank, venue.port, &venue.token));
                let thread = std::thread::Builder::new().name(format!("rank {rank}"));
                let reporting =
                    move || drop(report.send((rank, catch_unwind(AssertUnwindSafe(run)))));
                thread.spawn_scoped(scope, reporting).expect("cannot start a thread");
            }
            drop(report);
            loop {
                match reports.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                    Ok((rank, Ok(result))) => results[rank] = Some(result),
                    Ok((_, Err(panic))) => drop(first_panic.get_or_insert(panic)),
                    Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) => {
                        let (test, limit) = (std::thread::current(), self.deadline);
                        let test = test.name().unwrap_or("a test");
                        let _ = writeln!(
                            std::io::stderr(),
                            "{test} hangs: its ranks took over {limit:?}"
                        );
                        std::process::exit(101);
                    }
                }
            }
        });
        match first_panic {
            Some(panic) => resume_unwind(panic),
            None => results.into_iter().flatten().collect(),
        }
    }
}
