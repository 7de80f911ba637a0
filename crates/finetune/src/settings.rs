//! The flags, and the file that may hold the same.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::DType;
use burnring::device::Kind;
use burnring::plan::PlanConfig;
use burnring::train::Precision;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const LORA_RANK: &str = "16";

/// The flags of `burnring finetune`.
#[derive(clap::Args, Serialize, Deserialize)]
#[command(allow_negative_numbers = true)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Flags {
    /// A TOML file with any of these settings but -n, under the flags' names. Flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// A model on Hugging Face, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder
    #[arg(long, value_name = "NAME")]
    model: Option<String>,

    /// JSON lines or Parquet with `messages`, `prompt` and `completion`, or `text`; or plain text
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,

    /// The folder for the tuned model, and for the checkpoints from which the same command goes on
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Train only adapters, of this rank [default: all weights, and 16 with no number]
    #[arg(long, value_name = "RANK", num_args = 0..=1, default_missing_value = LORA_RANK)]
    lora: Option<usize>,

    /// The adapters count this much, over their rank [default: twice the rank]
    #[arg(long, value_name = "X")]
    lora_alpha: Option<f64>,

    /// Write the whole model with its adapters merged in, and not the adapters
    #[arg(long, num_args = 0, default_missing_value = "true")]
    merge: Option<bool>,

    /// Start from random weights, so that the model needs only its config and tokenizer
    #[arg(long, num_args = 0, default_missing_value = "true")]
    from_scratch: Option<bool>,

    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,

    /// Optimizer steps, in place of --epochs
    #[arg(long, value_name = "N")]
    steps: Option<u64>,

    /// Packed sequences in a step, over all ranks together [default: 8]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,

    /// Sequences that a rank runs at once [default: 1]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,

    /// The most tokens in a sequence [default: 1024, or the model's limit]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,

    /// The highest learning rate [default: 2e-5, with --lora 2e-4, and from scratch 6e-4]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,

    /// AdamW's decay of the matrices [default: 0, and from scratch 0.1]
    #[arg(long, value_name = "X")]
    weight_decay: Option<f32>,

    /// The share of the examples that is kept for the held-out loss, up to 500 of them [default: 0.02]
    #[arg(long, value_name = "X")]
    held_out: Option<f64>,

    /// Seed of the order of the data and of new weights [default: 42]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// How the ranks divide the work, such as fsdp or tensor=2 [default: the first that fits]
    #[arg(long, value_name = "PLAN")]
    parallel: Option<String>,

    /// Let the replicas train apart and synchronise once in this many steps (DiLoCo), for a slow link
    #[arg(long, value_name = "H")]
    sync_every: Option<u64>,

    /// What to compute on: cpu, wgpu, cuda or auto, or a list with one entry for each rank [default: auto]
    #[arg(long, value_name = "KINDS")]
    device: Option<String>,

    /// What to compute in: f32, bf16 or f16 [default: bf16 if all ranks have a GPU that can, and else f32]
    #[arg(long, value_name = "TYPE")]
    precision: Option<String>,

    /// The type of the weights that are written: f32, bf16 or f16. The last two can round away most of a short run's updates [default: f32]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<String>,

    /// Steps between checkpoints, and between held-out losses [default: 100]
    #[arg(long, value_name = "N")]
    save_every: Option<u64>,

    /// The hosts share no disk, so rank 0 writes and reads all checkpoints
    #[arg(long, num_args = 0, default_missing_value = "true")]
    no_shared_disk: Option<bool>,

    /// Tokens to generate at the end [default: 48]
    #[arg(long, value_name = "N")]
    sample: Option<usize>,

    /// Write each packed sequence there as JSON: its examples' tokens, and which of them the loss counts
    #[arg(long, value_name = "FILE")]
    save_tokens: Option<PathBuf>,

    /// Write the tokens of the sample's prompt there as JSON, and the tuned model's logits after them
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,

    /// Check the data, and show the plan, its memory, its traffic and the steps. Download no weights
    #[arg(long, num_args = 0, default_missing_value = "true")]
    dry_run: Option<bool>,
}

/// The flags and the file together, with the defaults that depend on nothing else.
pub(crate) struct Settings {
    pub model: String,
    pub data: PathBuf,
    pub out: PathBuf,
    pub lora: Option<Lora>,
    pub merge: bool,
    pub from_scratch: bool,
    pub epochs: u64,
    pub steps: Option<u64>,
    pub batch: usize,
    pub micro_batch: usize,
    pub seq_len: Option<usize>,
    pub lr: f64,
    pub weight_decay: f32,
    pub held_out: f64,
    pub seed: u64,
    pub parallel: Option<PlanConfig>,
    pub sync_every: Option<u64>,
    pub device: Option<Vec<Kind>>,
    pub precision: Option<Precision>,
    pub dtype: DType,
    pub save_every: u64,
    pub no_shared_disk: bool,
    pub sample: usize,
    pub save_tokens: Option<PathBuf>,
    pub save_logits: Option<PathBuf>,
    pub dry_run: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lora {
    pub rank: usize,
    pub alpha: f64,
}

impl Lora {
    pub(crate) fn scale(self) -> f64 {
        self.alpha / self.rank as f64
    }
}

impl Flags {
    pub(crate) fn settle(self) -> Result<Settings> {
        // JSON, through which they are merged with a file, would lose these.
        let decay = self.weight_decay.map(f64::from);
        for (name, number) in [
            ("lr", self.lr),
            ("lora-alpha", self.lora_alpha),
            ("held-out", self.held_out),
            ("weight-decay", decay),
        ] {
            ensure!(number.is_none_or(f64::is_finite), "--{name} is not finite");
        }
        match self.config.clone() {
            Some(path) => {
                self.over(&path).with_context(|| format!("cannot use {}", path.display()))?
            }
            None => self,
        }
        .with_defaults()
    }

    fn over(self, file: &Path) -> Result<Self> {
        let table: toml::Table =
            toml::from_str(fs::read_to_string(file)?.trim_start_matches('\u{feff}'))?;
        let mut all = serde_json::Map::new();
        for (name, value) in table {
            let (name, value) = (name.replace('_', "-"), serde_json::to_value(value)?);
            let value = match (&*name, value) {
                ("lora", Value::Bool(true)) => LORA_RANK.parse()?,
                ("lora", Value::Bool(false)) => continue,
                (_, value) => value,
            };
            // One at a time, so that an error has the setting's name.
            let alone = Value::from_iter([(name.clone(), value.clone())]);
            ensure!(!value.is_null(), "`{name}` is not finite");
            Self::deserialize(alone).with_context(|| format!("`{name}`"))?;
            ensure!(all.insert(name.clone(), value).is_none(), "`{name}` is there twice");
        }
        if self.steps.is_some() || self.epochs.is_some() {
            all.retain(|name, _| name != "steps" && name != "epochs");
        }
        let given: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        all.extend(given.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(Self::deserialize(Value::Object(all))?)
    }

    fn with_defaults(self) -> Result<Settings> {
        let [merge, from_scratch, no_shared_disk, dry_run] =
            [self.merge, self.from_scratch, self.no_shared_disk, self.dry_run]
                .map(|it| it == Some(true));
        let lora = self
            .lora
            .map(|rank| Lora { rank, alpha: self.lora_alpha.unwrap_or(2.0 * rank as f64) });
        ensure!(
            lora.is_some() || (!merge && self.lora_alpha.is_none()),
            "--merge and --lora-alpha need --lora"
        );
        ensure!(
            lora.is_none() || !from_scratch,
            "--lora adapts a trained model, so it does not go with --from-scratch"
        );
        ensure!(
            self.steps.is_none() || self.epochs.is_none(),
            "give --steps or --epochs, and not both"
        );
        let counts = [
            ("lora", self.lora),
            ("batch", self.batch),
            ("micro-batch", self.micro_batch),
            ("seq-len", self.seq_len),
        ];
        for (name, count) in counts {
            ensure!(
                count.is_none_or(|it| (1..=1 << 20).contains(&it)),
                "--{name} must be from 1 to {}",
                1 << 20
            );
        }
        ensure!(self.save_every != Some(0), "--save-every must be at least 1");
        ensure!(self.sync_every != Some(0), "--sync-every must be at least 1");
        ensure!(self.lr.is_none_or(|it| it > 0.0), "--lr must be above 0");
        ensure!(self.lora_alpha.is_none_or(|it| it > 0.0), "--lora-alpha must be above 0");
        ensure!(self.weight_decay.is_none_or(|it| it >= 0.0), "--weight-decay must be at least 0");
        ensure!(
            self.held_out.is_none_or(|it| (0.0..=0.5).contains(&it)),
            "--held-out must be from 0 to 0.5"
        );

        let needed = |flag: &str| anyhow!("{flag} is missing (see --help)");
        let float_type = |name: String| {
            let mut all = [DType::F32, DType::BF16, DType::F16].into_iter();
            all.find(|it| it.name().eq_ignore_ascii_case(name.trim()))
                .with_context(|| format!("--dtype is {name:?}, and must be f32, bf16 or f16"))
        };
        Ok(Settings {
            model: self.model.ok_or_else(|| needed("--model"))?.trim().to_owned(),
            data: self.data.ok_or_else(|| needed("--data"))?,
            out: self.out.or(dry_run.then(PathBuf::new)).ok_or_else(|| needed("--out"))?,
            lora,
            merge,
            from_scratch,
            epochs: self.epochs.unwrap_or(1),
            steps: self.steps,
            batch: self.batch.unwrap_or(8),
            micro_batch: self.micro_batch.unwrap_or(1),
            seq_len: self.seq_len,
            lr: self.lr.unwrap_or(if from_scratch { 6e-4 } else { lora.map_or(2e-5, |_| 2e-4) }),
            weight_decay: self.weight_decay.unwrap_or(if from_scratch { 0.1 } else { 0.0 }),
            held_out: self.held_out.unwrap_or(0.02),
            seed: self.seed.unwrap_or(42),
            parallel: self.parallel.map(|it| it.parse().context("--parallel")).transpose()?,
            sync_every: self.sync_every,
            device: self
                .device
                .map(|it| {
                    it.split(',').map(str::parse).collect::<Result<_, _>>().context("--device")
                })
                .transpose()?,
            precision: self.precision.map(|it| it.parse().context("--precision")).transpose()?,
            dtype: self.dtype.map_or(Ok(DType::F32), float_type)?,
            save_every: self.save_every.unwrap_or(100),
            no_shared_disk,
            sample: self.sample.unwrap_or(48),
            save_tokens: self.save_tokens,
            save_logits: self.save_logits,
            dry_run,
        })
    }
}
