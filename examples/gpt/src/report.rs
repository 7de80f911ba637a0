//! What rank 0 shows during and after training.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use burn::module::Module;
use burn::tensor::Device;
use burnring::device::{Description, Kind};
use burnring::train::{Step, Trainer};
use burnring::{CommResult, Counters, ReduceOp};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::data::CONTEXT;
use crate::flags::Flags;
use crate::model::Gpt;

/// The run so far. Every rank keeps one, since any may become rank 0.
pub(crate) struct Report {
    /// Only on rank 0.
    bar: Option<ProgressBar>,
    heading: String,
    device: Description,
    ranks: usize,
    steps: u64,
    started: Instant,
    tokens_per_step: u64,
    tokens: u64,
    waited: Duration,
    counters: Vec<Counters>,
}

impl Report {
    pub(crate) fn new(flags: &Flags, device: &Device) -> Self {
        Self {
            bar: None,
            heading: format!(
                "parameters: {}, sequences per step: {}",
                Gpt::parameters(flags.layers, flags.width),
                flags.batch
            ),
            device: burnring::device::describe(device),
            ranks: 0,
            steps: flags.steps as u64,
            started: Instant::now(),
            tokens_per_step: (flags.batch * CONTEXT) as u64,
            tokens: 0,
            waited: Duration::ZERO,
            counters: Vec::new(),
        }
    }

    pub(crate) fn record(&mut self, trainer: &Trainer<impl Module>, step: &Step) {
        let group = trainer.group();
        self.counters.push(step.counters);
        // Under DiLoCo a step counts only its own replica's samples.
        self.tokens += step.skipped.as_ref().map_or(self.tokens_per_step, |_| 0);
        self.waited += step.waited;
        if group.rank() != 0 {
            return;
        }

        let (done, steps) = (step.number, self.steps);
        let (speed, waiting) = (self.speed(), 100.0 * self.waiting());
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left");
            let bar = ProgressBar::new(steps).with_style(style.expect("the template is valid"));
            bar.with_position(done)
        });
        let is_news = std::mem::replace(&mut self.ranks, group.world_size()) != self.ranks;
        if is_news {
            let path = match (trainer.card_backend(), self.device.kind) {
                (Some(library), _) => format!("on the cards, through {library}"),
                (None, Some(Kind::Cpu)) => "in host memory".to_owned(),
                (None, _) if self.ranks == 1 => "on the GPU".to_owned(),
                (None, _) => "from the GPUs through the host".to_owned(),
            };
            bar.suspend(|| eprintln!("ranks: {}, {}, tensors: {path}", self.ranks, self.heading));
            bar.reset_eta();
        }
        let status = format!("loss {:.3}  {speed:.0} tokens/s  {waiting:.0}% waiting", step.loss);
        if !bar.is_hidden() {
            bar.set_message(status);
            bar.set_position(done);
        } else if is_news || done == steps || done % steps.div_ceil(20).min(50) == 0 {
            eprintln!("step {done}/{steps}  {status}");
        }
    }

    /// Collects the figures of all ranks, so every rank must call it.
    pub(crate) fn summarize(
        &self,
        trainer: &Trainer<impl Module>,
        held_out_loss: Option<f64>,
    ) -> CommResult<Summary> {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        let (group, digest) = (trainer.group(), format!("{:016x}", trainer.weight_digest()?));
        let mut devices = group.all_gather_object(&self.device.to_string())?;
        if devices.iter().all(|device| *device == devices[0]) {
            devices.truncate(1);
        }
        let sharing = if trainer.shares_updates() { " (updates are shared)" } else { "" };
        Ok(Summary {
            devices: devices.join("; ") + sharing,
            backend: group.backend_name().to_owned(),
            losses: trainer.losses().to_vec(),
            held_out_loss,
            tokens_per_second: self.speed(),
            per_step: PerStep {
                host_bytes: self.median(|step| step.host_bytes),
                blocking_reads: self.median(|step| step.blocking_reads),
                rounds: self.median(|step| step.rounds),
                gathered_bytes: self.median(|step| step.gathered_bytes),
            },
            waiting: group.all_reduce(vec![self.waiting()], ReduceOp::Mean)?[0],
            weight_digests: group.all_gather_object(&digest)?,
        })
    }

    fn median(&self, count: fn(&Counters) -> u64) -> u64 {
        let mut counts: Vec<_> = self.counters.iter().map(count).collect();
        counts.sort_unstable();
        counts.get(counts.len() / 2).copied().unwrap_or(0)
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
    held_out_loss: Option<f64>,
    tokens_per_second: f64,
    weight_digests: Vec<String>,
    per_step: PerStep,
    waiting: f64,
    #[serde(skip)]
    devices: String,
    #[serde(skip)]
    backend: String,
}

/// The medians of this rank's [`Counters`].
#[derive(Serialize)]
struct PerStep {
    host_bytes: u64,
    blocking_reads: u64,
    rounds: u64,
    gathered_bytes: u64,
}

impl Summary {
    pub(crate) fn print(&self, sample: &[u8], json: bool) -> Result<()> {
        // The model may write any byte, and some would command the terminal.
        let unprintable = |c: char| c.is_control() && c != '\n' && c != '\t';
        let sample = String::from_utf8_lossy(sample).replace(unprintable, "\u{fffd}");
        let [first, last] =
            [self.losses.first(), self.losses.last()].map(|loss| loss.unwrap_or(&f64::NAN));
        let mut lines = vec![
            format!("\n{sample}\n"),
            format!("devices         {}", self.devices),
            format!("backend         {}", self.backend),
            format!("loss            {first:.3} -> {last:.3}"),
            format!("tokens/s        {:.0}", self.tokens_per_second),
            format!("waiting         {:.1}% of the time, on communication", 100.0 * self.waiting),
            format!("weight digests  {}", self.weight_digests.join(" ")),
        ];
        lines.extend(self.held_out_loss.map(|loss| format!("held-out loss   {loss:.3}")));
        if json {
            lines.push(serde_json::to_string(self)?);
        }
        writeln!(io::stdout(), "{}", lines.join("\n")).context("cannot print the results")
    }
}
