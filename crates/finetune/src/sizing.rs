//! Estimates what a plan needs on each rank, and picks one that fits.

use std::fmt;

use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use burnring::ProcessGroup;
use burnring::device::Adapter;
use burnring::plan::PlanConfig;
use burnring::train::Precision;

use crate::llama::Config;
use crate::settings::Settings;

/// The estimate leaves out what allocators waste and what else runs.
const USABLE: f64 = 0.8;

/// The program, the tokenizer, and the pieces of the loss.
const FIXED_BYTES: f64 = 400e6;

/// What a step has to do.
pub(crate) struct Work<'a> {
    pub config: &'a Config,
    pub settings: &'a Settings,
    pub seq_len: usize,
    pub precision: Precision,
    pub ranks: usize,
    /// Whether every rank's device has memory apart from its host's.
    pub is_on_cards: bool,
}

/// In bytes, for one rank.
pub(crate) struct Needs {
    /// Weights, gradients and the optimizer's state.
    state: f64,
    activations: f64,
    /// The copies that it makes in host memory to save or resume.
    checkpoint: f64,
    is_on_cards: bool,
    /// What it sends in a step.
    traffic: f64,
}

impl Work<'_> {
    pub(crate) fn parameters(&self) -> usize {
        let Config { words, width, layers, is_tied, .. } = *self.config;
        layers * self.of_layer() + words * width * if is_tied { 1 } else { 2 }
    }

    pub(crate) fn trained_parameters(&self) -> usize {
        let sides: usize = self.config.projections().as_flattened().iter().sum();
        self.settings.lora.map_or(self.parameters(), |lora| self.config.layers * sides * lora.rank)
    }

    /// The plan of the settings, or else the first that fits in `memory`, from the fastest to the leanest. Either
    /// recomputes only if it has to, or is told to.
    pub(crate) fn plan(&self, memory: Option<u64>) -> Result<(PlanConfig, Needs)> {
        let fits = |needs: &Needs| memory.map(|memory| needs.memory() <= USABLE * memory as f64);
        if let Some(plan) = &self.settings.parallel {
            let with = |is_on: bool| self.size(format!("{plan},recompute={is_on}").parse()?);
            if plan.recompute().is_none()
                && let Some(has_room) = fits(&with(false)?.1)
            {
                return with(!has_room);
            }
            return self.size(plan.clone());
        }
        let mut plans = ["ddp", "zero", "ddp,recompute", "zero,recompute", "fsdp,recompute"]
            .map(str::to_owned)
            .to_vec();
        let splits = (2..=self.config.key_heads).filter(|&it| self.ranks.is_multiple_of(it));
        plans.extend(splits.map(|ranks| format!("fsdp,tensor={ranks},recompute")));
        if self.settings.sync_every.is_some() {
            // Only what is divided within a replica keeps off the slow link.
            plans.retain(|plan| plan.starts_with("ddp"));
            let sizes = (2..self.ranks).filter(|&it| self.ranks.is_multiple_of(it));
            plans.extend(sizes.map(|ranks| format!("fsdp={ranks},recompute")));
        }
        let mut least = f64::INFINITY;
        for plan in plans {
            let (plan, needs) = self.size(plan.parse()?)?;
            if fits(&needs) != Some(false) {
                return Ok((plan, needs));
            }
            least = least.min(needs.memory());
        }
        bail!(
            "each rank would need about {}, and one has {}. Use --lora, a lower --seq-len or more devices, or try a plan \
             all the same with --parallel",
            Bytes(least),
            Bytes(memory.unwrap_or(0) as f64)
        )
    }

    fn of_layer(&self) -> usize {
        self.config.projections().iter().map(|[inputs, outputs]| inputs * outputs).sum()
    }

    fn size(&self, plan: PlanConfig) -> Result<(PlanConfig, Needs)> {
        let along = |entry| plan.ranks_along(entry, self.ranks).map(|ranks| ranks as f64);
        let [data, zero, fsdp, tensor, ring, stages] =
            ["data", "zero", "fsdp", "tensor", "ring", "pipeline"].map(along);
        let [data, zero, fsdp, tensor, ring, stages] =
            [data?, zero?, fsdp?, tensor?, ring?, stages?];
        let Config { width, inner_width, heads, key_heads, head_width, layers, words, .. } =
            *self.config;
        ensure!(
            tensor <= key_heads as f64,
            "the plan splits the model's {key_heads} heads of keys among {tensor} ranks"
        );
        let period = self.settings.sync_every;
        ensure!(
            period.is_none() || data > 1.0,
            "--sync-every needs several replicas, and the plan has one"
        );
        ensure!(
            period.is_none() || self.settings.batch as f64 >= data * zero * fsdp,
            "--sync-every needs a --batch of at least {}, so that each replica has sequences",
            data * zero * fsdp
        );
        let own_sequences = (self.settings.batch as f64 / (data * zero * fsdp)).ceil();
        let micro_batches = (own_sequences / self.settings.micro_batch as f64).ceil();
        let (recomputes, own_layers) =
            (plan.recompute().unwrap_or(fsdp > 1.0), (layers as f64 / stages).ceil());

        let value = if self.precision == Precision::F32 { 4.0 } else { 2.0 };
        let [all, trained] =
            [self.parameters(), self.trained_parameters()].map(|it| it as f64 / (tensor * stages));
        let masters_and_copies = all * if value < 4.0 { 6.0 } else { 4.0 };
        // The embedding's gradient is whole for a while under any plan, and so are a few sharded blocks.
        let table = (words * width) as f64 / tensor;
        let gathered = match (fsdp > 1.0, recomputes) {
            (false, _) => 0.0,
            (true, true) => value * (2.0 * table + 4.0 * self.of_layer() as f64 / tensor),
            (true, false) => value * (all + table),
        };
        let state = (masters_and_copies + 12.0 * trained / zero) / fsdp + gathered + 8.0 * table;
        // One copy of the weights, and the two that Burn makes of an optimizer's state to record it.
        let checkpoint = (4.0 * all + 16.0 * trained / zero) / fsdp;

        let tokens = (own_sequences / micro_batches).ceil() * self.seq_len as f64 / ring;
        let of_layer = tokens
            * value
            * (8.0 * width as f64 + (6 * heads * head_width + 5 * inner_width) as f64 / tensor);
        let boundary = tokens * value * width as f64;
        let kept = if recomputes { boundary } else { of_layer };
        let activations = kept * own_layers * stages.min(micro_batches) + 2.0 * of_layer;

        let others = |ranks: f64| (ranks - 1.0) / ranks;
        let passes = if recomputes { 2.0 } else { 1.0 };
        let of_sums = match period {
            Some(period) => {
                trained / fsdp * (8.0 * others(zero * ring) + (data - 1.0) / period as f64)
            }
            None => 8.0 * trained / fsdp * others(data * zero * ring),
        };
        let of_shards = (passes * value * all + 4.0 * trained) * others(fsdp);
        let of_layers = own_layers
            * (passes + 1.0)
            * (4.0 * boundary * others(tensor) + 2.0 * boundary * (ring - 1.0) / tensor);
        let traffic =
            of_sums + micro_batches * (of_shards + of_layers + 2.0 * boundary * others(stages));
        let needs =
            Needs { state, activations, checkpoint, is_on_cards: self.is_on_cards, traffic };
        Ok((plan.or_micro_batches(micro_batches as usize), needs))
    }
}

impl Needs {
    fn memory(&self) -> f64 {
        // What a step has freed is mostly in pieces that are too small for a checkpoint.
        let checkpoint = if self.is_on_cards { 0.0 } else { self.checkpoint };
        self.state + self.activations + checkpoint + FIXED_BYTES
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [all, state, activations, checkpoint, traffic] =
            [self.memory(), self.state, self.activations, self.checkpoint, self.traffic].map(Bytes);
        let place = if self.is_on_cards { " on the host" } else { "" };
        write!(
            f,
            "about {all} of memory ({state} of weights and their state, {activations} of activations, \
             {checkpoint}{place} for a checkpoint), and {traffic} sent in a step"
        )
    }
}

struct Bytes(f64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            1e9.. => write!(f, "{:.1} GB", self.0 / 1e9),
            bytes => write!(f, "{:.0} MB", bytes / 1e6),
        }
    }
}

/// This rank's share of the memory of its device, where that is known. It is not what is free now, so that the same
/// command picks the same plan.
pub(crate) fn memory_of(group: &ProcessGroup, device: &Device) -> Result<Option<u64>> {
    let card = card_of(device);
    let name = card.as_ref().map(|it| {
        it.uuid.clone().or(it.pci_address.clone()).unwrap_or_else(|| format!("{device:?}"))
    });
    let is_here = |rank| group.host_of(rank) == group.host_of(group.rank());
    let names = group.all_gather_object(&name)?.into_iter().enumerate();
    let sharers = names.filter(|(rank, other)| is_here(*rank) && *other == name).count();
    Ok(card.map_or_else(memory_of_host, |it| it.memory_bytes).map(|bytes| bytes / sharers as u64))
}

/// The GPU of `device`, if that has memory of its own.
pub(crate) fn card_of(device: &Device) -> Option<Adapter> {
    burnring::device::describe(device).adapter.filter(|it| it.is_discrete)
}

fn memory_of_host() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let of_host = read("/proc/meminfo")
        .lines()
        .find_map(|it| it.strip_prefix("MemTotal:")?.strip_suffix("kB")?.trim().parse().ok());
    let of_container = read("/sys/fs/cgroup/memory.max").trim().parse().ok();
    of_host.map(|kib: u64| kib << 10).into_iter().chain(of_container).min()
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use serde_json::json;

    use super::*;
    use crate::Flags;

    fn choice(flags: &str, ranks: usize, gigabytes: u64) -> Result<String> {
        choice_on(true, flags, ranks, gigabytes)
    }

    /// For Llama 3 with 8 billion parameters.
    fn choice_on(is_on_cards: bool, flags: &str, ranks: usize, gigabytes: u64) -> Result<String> {
        let folder = tempfile::tempdir()?;
        let config = json!({
            "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        let words = format!("finetune --model m --data d --out o {flags}");
        let matches = Flags::augment_args(clap::Command::new("finetune"))
            .try_get_matches_from(words.split_whitespace())?;
        let (config, settings) =
            (&Config::read(folder.path())?, &Flags::from_arg_matches(&matches)?.settle()?);
        let precision = Precision::Bf16;
        let work = Work { config, settings, seq_len: 2048, precision, ranks, is_on_cards };
        assert_eq!(work.parameters() / 10_000_000, 802);
        Ok(work.plan(Some(gigabytes * 1_000_000_000))?.0.to_string())
    }

    #[test]
    fn the_fastest_plan_that_fits_is_chosen() {
        assert_eq!(choice("", 8, 400).unwrap(), "ddp,micro_batches=1");
        assert_eq!(choice("", 8, 110).unwrap(), "zero,micro_batches=1");
        assert_eq!(choice("", 4, 80).unwrap(), "fsdp,recompute=true,micro_batches=2");
        assert_eq!(choice("--lora", 1, 80).unwrap(), "ddp,recompute=true,micro_batches=8");
        assert_eq!(
            choice("--sync-every 50", 8, 80).unwrap(),
            "fsdp=4,recompute=true,micro_batches=1"
        );
        assert!(choice("", 2, 24).unwrap_err().to_string().contains("one has 24.0 GB"));
    }

    #[test]
    fn a_plan_for_host_memory_leaves_room_for_a_checkpoint() {
        assert_eq!(choice_on(true, "", 8, 250).unwrap(), "ddp,micro_batches=1");
        assert_eq!(choice_on(false, "", 8, 250).unwrap(), "zero,micro_batches=1");
    }

    #[test]
    fn a_given_plan_recomputes_only_if_it_has_to_or_says_so() {
        for (plan, gigabytes, recomputes) in
            [("fsdp", 400, false), ("fsdp", 40, true), ("fsdp,recompute", 400, true)]
        {
            let expected = format!("fsdp,recompute={recomputes},micro_batches=1");
            assert_eq!(choice(&format!("--parallel {plan}"), 8, gigabytes).unwrap(), expected);
        }
    }
}
