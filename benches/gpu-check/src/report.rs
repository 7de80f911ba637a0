//! Prints each check's verdict, and counts them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Starts the output of a check that could not run. The reason follows.
pub(crate) const SKIPPED: &str = "skipped: ";

/// These end a line that has a speed target.
pub(crate) const MET: &str = "met";
pub(crate) const MISSED: &str = "MISSED";

#[derive(Default)]
pub(crate) struct Report {
    deadline: Duration,
    passed: usize,
    failed: usize,
    skipped: usize,
    met: usize,
    missed: usize,
}

impl Report {
    pub(crate) fn new(deadline: Duration) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// Runs `check`, which gets the deadline and returns what it has to say.
    pub(crate) fn record(&mut self, title: &str, check: impl FnOnce(Duration) -> Result<String>) {
        let start = Instant::now();
        let (verdict, text, count) = match check(self.deadline) {
            Ok(notes) => match notes.strip_prefix(SKIPPED) {
                Some(reason) => ("SKIPPED", reason.to_owned(), &mut self.skipped),
                None => ("ok", notes, &mut self.passed),
            },
            Err(error) => ("FAILED", format!("{error:#}"), &mut self.failed),
        };
        *count += 1;
        println!("  {verdict:7}  {title} ({:.0} s)", start.elapsed().as_secs_f64());
        for line in text.lines() {
            println!("           {line}");
            match line.rsplit(": ").next() {
                Some(MET) => self.met += 1,
                Some(MISSED) => self.missed += 1,
                _ => {}
            }
        }
    }

    /// A missed speed target fails nothing, since a busy machine is enough to miss one.
    pub(crate) fn conclude(&self) -> Result<()> {
        let Self { passed, failed, skipped, met, missed, .. } = *self;
        match met + missed {
            0 => println!("\nNo speed target was judged."),
            _ => println!("\nSpeed targets met: {met}. Missed: {missed}."),
        }
        ensure!(failed == 0, "{failed} of {} checks failed", passed + failed);
        ensure!(passed > 0, "no check could run");
        println!("Checks passed: {passed}. Skipped: {skipped}.");
        Ok(())
    }
}
