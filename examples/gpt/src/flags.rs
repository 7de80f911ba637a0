//! The command line.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use burnring::ProcessGroup;
use burnring::device::Kind;
use burnring::plan::{Plan, PlanConfig};
use burnring::train::{Diloco, Precision};
use clap::Parser;

use crate::data::{PROMPT_LEN, Text};
use crate::model::HEADS;

pub(crate) const DEFAULT_STEPS: usize = 600;

/// Trains a small byte-level GPT. Start it with `burnring run -n RANKS --no-prefix --`.
#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct Flags {
    /// Optimizer steps
    #[arg(long, value_name = "N", default_value_t = DEFAULT_STEPS, value_parser = within(1..=100_000_000))]
    pub steps: usize,

    /// Sequences in a step, over all ranks together
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = within(1..=1024))]
    pub batch: usize,

    /// Seed of the weights, the order of the data and the sample
    #[arg(long, value_name = "N", default_value_t = 42)]
    pub seed: u64,

    /// File to learn from [default: burnring's documentation]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,

    /// File whose loss to report at the end
    #[arg(long, value_name = "FILE")]
    held_out: Option<PathBuf>,

    /// Transformer layers
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = within(1..=24))]
    pub layers: usize,

    /// Size of an embedding, a multiple of 4
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = within(4..=1024))]
    pub width: usize,

    /// How the ranks divide the work: ddp, zero, fsdp, tensor, pipeline or ring, or a list such as
    /// fsdp,tensor=2,recompute=false
    #[arg(long, value_name = "PLAN", default_value = "ddp")]
    pub parallel: PlanConfig,

    /// What forward and backward compute in: f32, bf16 or f16
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    pub precision: Precision,

    /// What to compute on: cpu, wgpu, cuda or auto, or a list with one entry for each rank
    #[arg(long, value_name = "KINDS", default_value = "cpu", value_parser = list(str::parse::<Kind>))]
    device: PerRank<Kind>,

    /// Each rank's part of a batch, such as 1,3 for a second rank that is three times as fast
    #[arg(long, value_name = "PARTS", default_value = "1", value_parser = list(within(0..=1024)))]
    shares: PerRank<usize>,

    /// Send gradients as bf16, for a slow link
    #[arg(long)]
    pub bf16_gradients: bool,

    /// Let replicas train apart and synchronise once in this many steps (DiLoCo), for a very slow link
    #[arg(long, value_name = "H", value_parser = within(1..=100_000_000))]
    sync_every: Option<usize>,

    /// Bits for each weight that --sync-every sends: 4, 8 or 32
    #[arg(long, value_name = "N", default_value_t = 8, requires = "sync_every")]
    sync_bits: u8,

    /// The learning rate of its outer optimizer
    #[arg(long, value_name = "X", default_value_t = 1.0, requires = "sync_every")]
    outer_lr: f32,

    /// The momentum of that. With a rate of 1 and none, the replicas plainly average their weights
    #[arg(long, value_name = "X", default_value_t = 0.9, requires = "sync_every")]
    outer_momentum: f32,

    /// Bytes of text to generate at the end
    #[arg(long, value_name = "N", default_value_t = 240, value_parser = within(0..=100_000))]
    pub sample: usize,

    /// File to write the weights to, at the end or when a signal stops training
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// Folder to keep checkpoints in, which any mode resumes on any number of ranks
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// Steps between checkpoints. One is also saved at the end, or when a signal stops training
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = within(1..=100_000_000))]
    pub checkpoint_every: usize,

    /// Go on from the newest checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,

    /// Folder to write the curves of training to, for TensorBoard
    #[arg(long, value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,

    /// End with one line of JSON: the losses, the speed and each rank's weight digest
    #[arg(long)]
    pub json: bool,
}

impl Flags {
    /// Refuses flags that do not combine.
    fn check(&self) -> Result<()> {
        ensure!(self.width.is_multiple_of(HEADS), "--width must be a multiple of {HEADS}");
        ensure!(!self.resume || self.checkpoint.is_some(), "--resume needs --checkpoint DIR");
        if let Some(path) = &self.save {
            let in_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
            ensure!(in_folder, "cannot save to {path:?}: its folder does not exist");
        }
        Ok(())
    }

    /// Refuses flags that do not go with what `--parallel` has made of the ranks.
    pub(crate) fn check_fits(&self, plan: &Plan) -> Result<()> {
        let Some(mesh) = plan.mesh() else { return Ok(()) };
        let mode = format!("--parallel {}", self.parallel);
        let (data, ring) = (
            plan.data_group().world_size(),
            mesh.group("sequence").map_or(1, ProcessGroup::world_size),
        );
        ensure!(
            self.shares.0 == [1] || data > 1,
            "--shares divides a batch, but with {mode} every rank works on all of it"
        );
        ensure!(
            !self.bf16_gradients || data * ring > 1,
            "--bf16-gradients is for averaging gradients, which {mode} does not do"
        );
        ensure!(
            self.save.is_none() || plan.is_replicated(),
            "--save needs the whole model on one rank, but {mode} splits it: use --checkpoint DIR"
        );
        ensure!(
            ring <= PROMPT_LEN,
            "{mode} cannot divide the {PROMPT_LEN} bytes of a prompt among {ring} ranks"
        );
        Ok(())
    }

    pub(crate) fn diloco(&self) -> Option<Diloco> {
        let diloco = Diloco::every(self.sync_every? as u64).bits(self.sync_bits);
        Some(diloco.outer_sgd(self.outer_lr, self.outer_momentum))
    }

    /// The kinds of device, as `burnring::device` takes them.
    pub(crate) fn devices(&self, group: &ProcessGroup) -> Result<Vec<Kind>> {
        self.device.for_group(group, "--device").map(<[_]>::to_vec)
    }

    /// This rank's part of each batch.
    pub(crate) fn share(&self, group: &ProcessGroup) -> Result<u32> {
        let shares = self.shares.for_group(group, "--shares")?;
        ensure!(group.is_newcomer() || shares.iter().any(|&it| it > 0), "--shares are all 0");
        Ok(shares[group.rank() % shares.len()] as u32)
    }
}

/// One value for all ranks, or one for each.
#[derive(Clone)]
struct PerRank<T>(Vec<T>);

impl<T> PerRank<T> {
    /// A process that joins a running job is none of the ranks that were listed, and takes the last.
    fn for_group(&self, group: &ProcessGroup, flag: &str) -> Result<&[T]> {
        let (count, ranks) = (self.0.len(), group.world_size());
        if group.is_newcomer() {
            return Ok(&self.0[count - 1..]);
        }
        ensure!(
            count == 1 || count == ranks,
            "{flag} has {count} entries for a group of {ranks}: give one, or one for each rank"
        );
        Ok(&self.0)
    }
}

/// What the command line asks for.
pub(crate) enum Request {
    /// With the text to learn from, and any that is held out.
    Train(Box<Flags>, Text, Option<Text>),
    Help(clap::Error),
}

impl Request {
    pub(crate) fn read() -> Result<Self> {
        let flags = match Flags::try_parse() {
            Ok(flags) => flags,
            Err(error) if error.use_stderr() => {
                let text = error.to_string();
                let cause =
                    text.trim_start_matches("error: ").lines().take_while(|it| !it.is_empty());
                bail!("{} (see --help)", Vec::from_iter(cause.map(str::trim)).join(" "))
            }
            Err(help) => return Ok(Self::Help(help)),
        };
        flags.check()?;
        let text = Text::load(flags.data.as_deref())?;
        let held_out = flags.held_out.as_deref().map(|path| Text::load(Some(path))).transpose()?;
        Ok(Self::Train(Box::new(flags), text, held_out))
    }
}

fn list<T, E>(
    parse: impl Fn(&str) -> Result<T, E> + Clone,
) -> impl Fn(&str) -> Result<PerRank<T>, E> + Clone {
    move |text| text.split(',').map(&parse).collect::<Result<_, _>>().map(PerRank)
}

fn within(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| match text.trim().parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => Err(format!("give a whole number from {} to {}", range.start(), range.end())),
    }
}
