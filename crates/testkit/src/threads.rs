use std::any::Any;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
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
    /// If any rank does, with the messages of all that did.
    pub fn on_threads<R: Send>(&self, test: impl Fn(ProcessGroup) -> R + Sync) -> Vec<R> {
        let (venue, deadline) = (Venue::new(), Instant::now() + self.deadline);
        let (report, reports) = mpsc::channel();
        let mut results: Vec<Option<R>> =
            std::iter::repeat_with(|| None).take(self.count).collect();
        let mut failures = Vec::new();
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
                    Ok((rank, Err(panic))) => {
                        failures.push(format!("rank {rank} panicked: {}", message(&*panic)))
                    }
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
        // A rank leaves the job as it unwinds, so those that miss it may well report before it does.
        assert!(failures.is_empty(), "{}", failures.join("\n"));
        results.into_iter().flatten().collect()
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
