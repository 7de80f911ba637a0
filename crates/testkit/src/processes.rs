use std::cell::Cell;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Instant;

use burnring_core::Rank;
use burnring_group::ProcessGroup;

use crate::Ranks;
use crate::ranks::Venue;

/// Tells a child which of its test's jobs it is in, its rank, the port and the token.
const ROLE: &str = "BURNRING_TEST_ROLE";

/// What a child prints last. An exit code of 0 would not do: it also means that no test ran.
const PASSED: &str = "burnring-testkit: this rank has passed";

thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });

impl Ranks {
    /// Runs `test` in one process for each rank. Call it on the thread of a `#[test]`.
    ///
    /// Each process runs that same test again, up to this call. So whatever the test does before the
    /// call is done once for each rank too, but for its earlier calls of this function.
    ///
    /// # Panics
    ///
    /// If a rank fails or the deadline passes, with the ranks' output.
    pub fn on_processes(&self, test: impl FnOnce(ProcessGroup)) {
        let job = JOBS.replace(JOBS.get() + 1).to_string();
        let Ok(role) = std::env::var(ROLE) else { return self.supervise(&job) };
        let [own_job, rank, port, token] = role.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{ROLE} is for the test kit to set");
        };
        if own_job == job {
            let (rank, port) = rank.parse().ok().zip(port.parse().ok()).expect("a rank and a port");
            test(self.join(rank, port, token));
            let _ = writeln!(std::io::stdout(), "{PASSED}");
            std::process::exit(0);
        }
    }

    fn supervise(&self, job: &str) {
        let thread = std::thread::current();
        let test = thread.name().expect("on_processes must be called on the thread of a #[test]");
        let (venue, deadline) = (Venue::new(), Instant::now() + self.deadline);
        let (report, reports) = mpsc::channel();
        let start = |rank: Rank| {
            let (mut output, writer) = std::io::pipe()?;
            let child = Command::new(std::env::current_exe()?)
                .args(["--exact", test, "--include-ignored", "--nocapture"])
                .env(ROLE, format!("{job} {rank} {} {}", venue.port, venue.token))
                .stdin(Stdio::null())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .spawn()?;
            let report = report.clone();
            std::thread::spawn(move || {
                let mut bytes = Vec::new();
                let _ = output.read_to_end(&mut bytes);
                let _ = report.send((rank, String::from_utf8_lossy(&bytes).into_owned()));
            });
            std::io::Result::Ok(Process(child))
        };
        let processes: Vec<_> =
            (0..self.count).map(|rank| start(rank).expect("cannot start a rank")).collect();
        drop(report);

        let mut awaited: Vec<Rank> =
            (0..self.count).filter(|rank| !self.casualties.contains(rank)).collect();
        let mut failures = Vec::new();
        while !awaited.is_empty() {
            let Ok((rank, output)) =
                reports.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            else {
                break;
            };
            awaited.retain(|other| *other != rank);
            if !self.casualties.contains(&rank) && !output.contains(PASSED) {
                failures.push(format!("rank {rank} failed:\n{output}"));
            }
        }
        drop(processes);
        let hung = reports.iter().filter(|(rank, _)| awaited.contains(rank));
        failures.extend(
            hung.map(|(rank, output)| {
                format!("rank {rank} hung for {:?}:\n{output}", self.deadline)
            }),
        );
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
