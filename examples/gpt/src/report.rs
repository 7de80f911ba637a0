//! What rank 0 shows during and after training.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use burnring::train::Step;
use burnring::{ProcessGroup, ReduceOp};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::flags::Flags;

/// The run so far.
pub(crate) struct Report {
    /// Only on rank 0.
    bar: Option<ProgressBar>,
    steps: usize,
    started: Instant,
    losses: Vec<f64>,
    tokens: u64,
    waited: Duration,
}

impl Report {
    pub(crate) fn start(group: &ProcessGroup, flags: &Flags, parameters: usize) -> Self {
        let Flags { steps, batch, .. } = *flags;
        let bar = (group.rank() == 0).then(|| {
            let ranks = group.world_size();
            eprintln!("ranks: {ranks}, parameters: {parameters}, sequences per step: {batch}");
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left");
            ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"))
        });
        let (started, waited) = (Instant::now(), Duration::ZERO);
        Self { bar, steps, started, losses: Vec::new(), tokens: 0, waited }
    }

    pub(crate) fn record(&mut self, step: &Step) {
        self.losses.push(step.loss);
        self.tokens += step.samples;
        self.waited += step.waited;

        let Some(bar) = &self.bar else { return };
        let (done, speed, waiting) = (self.losses.len(), self.speed(), 100.0 * self.waiting());
        let status = format!("loss {:.3}  {speed:.0} tokens/s  {waiting:.0}% waiting", step.loss);
        if !bar.is_hidden() {
            bar.set_message(status);
            bar.inc(1);
        } else if done == 1 || done == self.steps || done % self.steps.div_ceil(20).min(50) == 0 {
            eprintln!("step {done}/{}  {status}", self.steps);
        }
    }

    /// Collects the figures of all ranks, so every rank must call it.
    pub(crate) fn finish(self, group: &ProcessGroup, weight_digest: u64) -> Result<Summary> {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        Ok(Summary {
            tokens_per_second: self.speed(),
            waiting: group.all_reduce(vec![self.waiting()], ReduceOp::Mean)?[0],
            weight_digests: group.all_gather_object(&format!("{weight_digest:016x}"))?,
            losses: self.losses,
        })
    }

    /// Tokens per second, over all ranks.
    fn speed(&self) -> f64 {
        self.tokens as f64 / self.started.elapsed().as_secs_f64()
    }

    /// The share of the time that this rank has spent waiting on communication.
    fn waiting(&self) -> f64 {
        self.waited.div_duration_f64(self.started.elapsed())
    }
}

/// A finished run, which is also the output of `--json`.
#[derive(Serialize)]
pub(crate) struct Summary {
    losses: Vec<f64>,
    tokens_per_second: f64,
    weight_digests: Vec<String>,
    #[serde(skip)]
    waiting: f64,
}

impl Summary {
    pub(crate) fn print(&self, sample: &[u8], json: bool) -> Result<()> {
        // The model may write any byte, and some would command the terminal.
        let unprintable = |c: char| c.is_control() && c != '\n' && c != '\t';
        let sample = String::from_utf8_lossy(sample).replace(unprintable, "\u{fffd}");
        let (first, last) = (self.losses[0], self.losses[self.losses.len() - 1]);
        let mut lines = vec![
            format!("\n{sample}\n"),
            format!("loss            {first:.3} -> {last:.3}"),
            format!("tokens/s        {:.0}", self.tokens_per_second),
            format!("waiting         {:.1}% of the time, on communication", 100.0 * self.waiting),
            format!("weight digests  {}", self.weight_digests.join(" ")),
        ];
        if json {
            lines.push(serde_json::to_string(self)?);
        }
        writeln!(io::stdout(), "{}", lines.join("\n")).context("cannot print the results")
    }
}
