//! Shows how training goes, on the terminal and in TensorBoard.

mod events;
mod memory;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, warn};

use crate::metrics::MetricSums;
use crate::{Step, Trainer};
use events::EventFile;
use memory::PeakMemory;

/// Writes the loss and its [metrics](crate::Loss::with_metric), the learning rate, the gradient norm, the speed,
/// the peak of memory and the time spent waiting. It involves no other rank, and only rank 0 writes.
///
/// The loss, the metrics and the speed are means since the last line. Memory and waiting are rank
/// 0's own. Memory is the peak of resident memory on Linux, and on a GPU the most that Burn's pools
/// were seen to hold. A resumed run replaces the points that the earlier run logged after its
/// checkpoint.
///
/// ```no_run
/// # use burn::nn::Linear;
/// # use burnring_train::{Batches, Logger, Loss, Trainer};
/// # fn train(mut trainer: Trainer<Linear>, mut batches: Batches<()>, loss: fn(&Linear, ()) -> Loss)
/// # -> burnring_core::CommResult<()> {
/// let mut logger = Logger::new(&mut trainer).unit("tokens").tensorboard("runs/first")?;
/// while let Some(step) = trainer.step(&mut batches, loss)? {
///     logger.log(&trainer, &step);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Logger {
    period: u64,
    unit: String,
    is_quiet: bool,
    /// Until a write has failed.
    directory: Option<PathBuf>,
    file: Option<EventFile>,
    /// Any rank of an elastic job may become rank 0.
    is_rank_0: bool,
    updates: u64,
    /// The first update that it has seen, or the first since this rank became rank 0. What an earlier run has
    /// logged from there on is of steps that are taken again.
    unwritten_start: Option<u64>,
    has_started: bool,
    window: Window,
    memory: PeakMemory,
}

/// The updates since the last line.
#[derive(Debug)]
struct Window {
    start: Instant,
    end: Instant,
    samples: u64,
    waited: Duration,
    losses: f64,
    metrics: MetricSums,
    last: Option<Step>,
}

impl Logger {
    /// A logger to standard error, after the first update and every tenth. It has `trainer` take the gradient
    /// norm from now on.
    pub fn new<M: Module>(trainer: &mut Trainer<M>) -> Self {
        trainer.is_logged = true;
        Self {
            period: 10,
            unit: "samples".to_owned(),
            is_quiet: false,
            directory: None,
            file: None,
            is_rank_0: trainer.group().rank() == 0,
            updates: trainer.updates(),
            unwritten_start: None,
            has_started: false,
            window: Window::new(),
            memory: PeakMemory::new(trainer.replica().parameters.devices.clone()),
        }
    }

    /// Writes after every `updates`-th update, with the means since the last time. What is left is written
    /// when the logger is dropped.
    #[must_use]
    pub fn every(mut self, updates: u64) -> Self {
        self.period = updates;
        self
    }

    /// What the losses count, such as `"tokens"`, for the speed. The default is `"samples"`.
    #[must_use]
    pub fn unit(mut self, unit: impl Into<String>) -> Self {
        self.unit = unit.into();
        self
    }

    /// Leaves the terminal to the program.
    #[must_use]
    pub fn quiet(mut self, is_on: bool) -> Self {
        self.is_quiet = is_on;
        self
    }

    /// Also writes to a new file in `directory`, for `tensorboard --logdir`. A resumed run continues the
    /// curves that are there. If a later write fails, that is a warning, and training goes on.
    ///
    /// # Errors
    ///
    /// On rank 0, if the file cannot be made.
    pub fn tensorboard(mut self, directory: impl Into<PathBuf>) -> CommResult<Self> {
        (self.directory, self.file) = (Some(directory.into()), None);
        self.write_events(&[]).map(|()| self)
    }

    /// Takes note of the `step` that `trainer` has just taken.
    pub fn log<M: Module>(&mut self, trainer: &Trainer<M>, step: &Step) {
        (self.is_rank_0, self.updates) = (trainer.group().rank() == 0, trainer.updates());
        if self.is_rank_0
            && step.skipped.is_none()
            && !std::mem::replace(&mut self.has_started, true)
        {
            self.unwritten_start = Some(self.updates);
        }
        self.window.add(step);
        if step.skipped.is_none() && (self.updates == 1 || self.updates.is_multiple_of(self.period))
        {
            self.flush();
        }
    }

    /// Writes a value of your own at the latest update, such as a validation loss.
    pub fn scalar(&mut self, name: &str, value: f64) {
        self.write(&[(name.to_owned(), value)]);
    }

    fn flush(&mut self) {
        let Window { start, end, samples, waited, losses, metrics, last } =
            std::mem::replace(&mut self.window, Window::new());
        let Some(last) = last.filter(|_| self.is_rank_0) else { return };
        let (host, device) = self.memory.read();
        let mebibytes = |bytes: u64| (bytes >> 20) as f64;
        let own = [
            ("learning_rate", Some(last.learning_rate)),
            ("gradient_norm", last.gradient_norm),
            ("loss_scale", last.loss_scale),
            (
                &format!("{}_per_second", self.unit),
                Some(samples as f64 / (end - start).as_secs_f64()),
            ),
            ("peak_memory_mib", host.map(mebibytes)),
            ("peak_gpu_memory_mib", device.map(mebibytes)),
            ("waiting_percent", Some(100.0 * waited.div_duration_f64(end - start))),
        ];
        let own =
            Vec::from_iter(own.iter().filter_map(|(name, it)| Some((name.to_string(), (*it)?))));
        let is_taken = |name: &str| name == "loss" || own.iter().any(|it| it.0 == name);
        let named = metrics.means().into_iter();
        let named = named
            .map(|(name, it)| (if is_taken(&name) { format!("metrics/{name}") } else { name }, it));
        let loss = ("loss".to_owned(), losses / samples as f64);
        self.write(&Vec::from_iter([loss].into_iter().chain(named).chain(own.clone())));
    }

    fn write(&mut self, scalars: &[(String, f64)]) {
        if self.is_rank_0 && !self.is_quiet {
            let shown = |(name, value): &(String, f64)| {
                format!("  {} {}", name.escape_debug(), brief(*value))
            };
            let line =
                format!("step {}{}\n", self.updates, String::from_iter(scalars.iter().map(shown)));
            // A closed terminal must not end training.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        if let Err(error) = self.write_events(scalars) {
            warn(format_args!("{error}. Training goes on without it"));
            self.directory = None;
        }
    }

    fn write_events(&mut self, scalars: &[(String, f64)]) -> CommResult<()> {
        let Some(directory) = self.directory.as_deref().filter(|_| self.is_rank_0) else {
            return Ok(());
        };
        let mut write = || {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(EventFile::create(directory)?),
            };
            self.unwritten_start.take().map_or(Ok(()), |step| file.start_at(step))?;
            file.write_scalars(self.updates, scalars)
        };
        write().map_err(|error| unwritable(directory, &error))
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Window {
    fn new() -> Self {
        let (now, metrics) = (Instant::now(), MetricSums::default());
        Self {
            start: now,
            end: now,
            samples: 0,
            waited: Duration::ZERO,
            losses: 0.0,
            metrics,
            last: None,
        }
    }

    fn add(&mut self, step: &Step) {
        (self.end, self.waited) = (Instant::now(), self.waited + step.waited);
        if step.skipped.is_none() {
            let samples = step.samples as f64;
            (self.samples, self.losses) =
                (self.samples + step.samples, self.losses + step.loss * samples);
            step.metrics
                .iter()
                .for_each(|(name, mean)| self.metrics.add(name, [mean * samples, samples]));
            self.last = Some(step.clone());
        }
    }
}

fn unwritable(directory: &Path, error: &std::io::Error) -> CommError {
    let message = format!("cannot write a log for TensorBoard in {}: {error}", directory.display());
    CommError::new(ErrorKind::Storage, message)
}

/// Three to five significant digits.
fn brief(value: f64) -> String {
    match value.abs() {
        size @ ..1e9 if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        0.1..100.0 => format!("{value:.3}"),
        0.001..0.1 => format!("{value:.5}"),
        _ => format!("{value:.3e}"),
    }
}
