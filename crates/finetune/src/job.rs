//! All that is checked and decided before a weight is read.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device};
use burnring::ProcessGroup;
use burnring::device::{self, Kind};
use burnring::plan::PlanConfig;
use burnring::train::Precision;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{Data, Summary, Tokenizer};
use crate::hub;
use crate::llama::Config;
use crate::ranks::{on_every_rank, patiently};
use crate::resumption::{Identity, check_out, checkpoints_in};
use crate::settings::{Flags, Settings};
use crate::sizing::{Needs, Work, card_of, memory_of};

const DEFAULT_SEQ_LEN: usize = 1024;

pub(crate) struct Job {
    pub settings: Settings,
    /// That of the model on this host.
    pub folder: PathBuf,
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub data: Data,
    pub device: Device,
    pub precision: Precision,
    pub plan: PlanConfig,
    pub steps: u64,
    pub identity: Identity,
}

/// What each rank tells the others, so that all decide alike.
#[derive(Serialize, Deserialize)]
struct RankFacts {
    has_bf16: bool,
    is_on_card: bool,
    memory: Option<u64>,
    data_digest: String,
}

impl Job {
    /// With no `device`, it picks one.
    pub(crate) fn prepare(
        group: &ProcessGroup,
        device: Option<&Device>,
        flags: Flags,
    ) -> Result<Self> {
        let settings =
            on_every_rank(group, flags.settle().and_then(|it| check_out(&it).map(|()| it)))?;
        ensure!(
            group.min_ranks().is_none(),
            "finetune is not elastic. Leave out --min-ranks: the same command goes on from its checkpoint"
        );
        let kinds = settings.device.iter();
        let options = kinds.fold(device::Options::new(), |it, kinds| it.kinds(kinds.clone()));
        let device = device.cloned().map_or_else(|| options.pick(group), Ok);
        let device = on_every_rank(group, device.map_err(Into::into))?;

        // The weights come last, once nothing else can fail.
        let folder = fetch(group, &settings.model, false)?;
        let loaded = patiently(group, true, || {
            let config = Config::read(&folder)?;
            let seq_len = settings.seq_len.unwrap_or(DEFAULT_SEQ_LEN.min(config.max_len));
            ensure!(
                seq_len <= config.max_len,
                "--seq-len is {seq_len}, and the model takes at most {}",
                config.max_len
            );
            let tokenizer = Tokenizer::read(&folder, config.words)?;
            let data = Data::load(&settings.data, &tokenizer, seq_len, settings.held_out)?;
            Ok((config, seq_len, tokenizer, data))
        });
        let (config, seq_len, tokenizer, data) = loaded?.expect("every rank is chosen");

        let has_bf16 =
            device::describe(&device).kind != Some(Kind::Cpu) && device.supports_dtype(DType::BF16);
        let all = group.all_gather_object(&RankFacts {
            has_bf16,
            is_on_card: card_of(&device).is_some(),
            memory: memory_of(group, &device)?,
            data_digest: data.summary.digest.clone(),
        })?;
        let odd = all.iter().position(|it| it.data_digest != all[0].data_digest);
        ensure!(
            odd.is_none(),
            "rank {} has other data or another tokenizer than rank 0",
            odd.unwrap_or(0)
        );
        let precision = settings.precision.unwrap_or(if all.iter().all(|it| it.has_bf16) {
            Precision::Bf16
        } else {
            Precision::F32
        });
        let work = Work {
            config: &config,
            settings: &settings,
            seq_len,
            precision,
            ranks: group.world_size(),
            is_on_cards: all.iter().all(|it| it.is_on_card),
        };
        let (plan, needs) = work.plan(all.iter().filter_map(|it| it.memory).min())?;
        let steps = settings.steps.unwrap_or(
            settings.epochs.saturating_mul(data.training.len().div_ceil(settings.batch) as u64),
        );
        let identity = Identity::of(&settings, seq_len, &data.summary.digest);
        let shown = (group.rank() == 0).then(|| {
            identity.check(&settings.out)?;
            describe(&work, &data, (&plan, &needs), &device, steps);
            // Made now, so that a bad path does not show only after training.
            let logits = settings.save_logits.as_deref().filter(|_| !settings.dry_run);
            logits.map(|path| write_lines(path, [])).transpose()?;
            let sequences = data.training.iter().map(|sequence| json!(sequence));
            settings.save_tokens.as_deref().map_or(Ok(()), |path| write_lines(path, sequences))
        });
        on_every_rank(group, shown.unwrap_or(Ok(())))?;

        let folder = if settings.dry_run || settings.from_scratch {
            folder
        } else {
            fetch(group, &settings.model, true)?
        };
        Ok(Self {
            settings,
            folder,
            config,
            tokenizer,
            data,
            device,
            precision,
            plan,
            steps,
            identity,
        })
    }

    pub(crate) fn checkpoints(&self) -> PathBuf {
        checkpoints_in(&self.settings.out)
    }
}

/// One rank of each host downloads, and tells the others where to.
fn fetch(group: &ProcessGroup, model: &str, with_weights: bool) -> Result<PathBuf> {
    let own = patiently(group, group.local_rank() == 0, || hub::folder_of(model, with_weights))?;
    let mut all = group.all_gather_object(&own)?.into_iter().enumerate();
    let here = all.find_map(|(rank, folder)| {
        folder.filter(|_| group.host_of(rank) == group.host_of(group.rank()))
    });
    here.context("no rank of this host is its first")
}

fn describe(
    work: &Work,
    data: &Data,
    (plan, needs): (&PlanConfig, &Needs),
    device: &Device,
    steps: u64,
) {
    let Work { settings, seq_len, precision, ranks, .. } = work;
    let Summary { examples, held_out, truncated, dropped, tokens, counted_tokens, .. } =
        data.summary;
    let [all, trained] =
        [work.parameters(), work.trained_parameters()].map(|count| count as f64 / 1e6);
    let chosen = if settings.parallel.is_some() { "" } else { ", the fastest that fits" };
    eprintln!(
        "model      {}: {all:.1} million parameters, and {trained:.1} million to train",
        settings.model.escape_debug()
    );
    eprintln!(
        "data       {examples} examples, {held_out} of them held out. {tokens} tokens, of which the loss counts {counted_tokens}"
    );
    if truncated > 0 {
        eprintln!(
            "           {truncated} conversations are cut at {seq_len} tokens, and {dropped} of them lose all answers. See --seq-len"
        );
    }
    eprintln!(
        "steps      {steps}, each on {} sequences of up to {seq_len} tokens. The data makes {} sequences",
        settings.batch,
        data.training.len()
    );
    if data.training.len() < settings.batch {
        eprintln!(
            "           A step repeats sequences. For more and smaller steps, lower --seq-len or --batch"
        );
    }
    let who = match ranks {
        1 => format!("1 rank in {precision},"),
        _ => format!("{ranks} ranks in {precision}, with rank 0"),
    };
    eprintln!("plan       {plan}{chosen}: {who} on {}", device::describe(device));
    eprintln!("each rank  {needs}");
}

pub(crate) fn write_lines(path: &Path, lines: impl IntoIterator<Item = Value>) -> Result<()> {
    let write = || -> Result<()> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = BufWriter::new(File::create(path)?);
        lines.into_iter().try_for_each(|line| writeln!(file, "{line}"))?;
        Ok(file.flush()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
