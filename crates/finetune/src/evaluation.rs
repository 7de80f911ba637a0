//! The held-out loss and the sample.

use std::io::Write;

use anyhow::Result;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burnring::plan::Plan;
use burnring::train::{DistributedSampler, Trainer};
use burnring::{ProcessGroup, ReduceOp, TensorError};

use crate::data::{Batch, Example, Sequence, SequenceBatcher};
use crate::job::{Job, write_lines};
use crate::llama::Llama;
use crate::ranks::on_every_rank;

pub(crate) struct Evaluation<'a> {
    job: &'a Job,
    plan: &'a Plan,
    batcher: SequenceBatcher,
    held_out: DistributedSampler<Batch>,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(job: &'a Job, plan: &'a Plan) -> Self {
        let (sequences, batcher) = (
            InMemDataset::new(job.data.held_out.clone()),
            SequenceBatcher::new(plan, job.config.window),
        );
        let batch = job.settings.micro_batch * plan.data_group().world_size();
        Self {
            job,
            plan,
            held_out: DistributedSampler::new(sequences, batcher.clone(), &job.device, batch),
            batcher,
        }
    }

    pub(crate) fn held_out_loss(&self, trainer: &Trainer<Llama>) -> Result<Option<f64>> {
        if self.job.data.held_out.is_empty() {
            return Ok(None);
        }
        let mut batches = self.held_out.evaluation(self.plan.data_group())?;
        let own = trainer.evaluate(|model| {
            batches.try_fold(vec![0.0; 2], |sums, batch| {
                let Batch { tokens, targets } = batch.map_err(TensorError::new)?;
                let (mean, count) =
                    (model.loss(&tokens, &targets).into_scalar::<f64>(), targets.count as f64);
                Ok(vec![sums[0] + mean * count, sums[1] + count])
            })
        });
        let sums = self.plan.averaging_group().all_reduce(own?, ReduceOp::Sum)?;
        Ok(Some(sums[0] / sums[1]))
    }

    /// Continues the start of an example with the likeliest tokens.
    pub(crate) fn show_sample(&self, group: &ProcessGroup, trainer: &Trainer<Llama>) -> Result<()> {
        let Job { settings, data, tokenizer, config, .. } = self.job;
        let (prompt, mut first_logits) = (data.prompt(), None);
        let count = settings
            .sample
            .max(settings.save_logits.is_some().into())
            .min(config.max_len + 1 - prompt.len());
        let mut tokens = prompt.to_vec();
        let takes_part = group.rank() == 0 || self.plan.mesh().is_some();
        trainer.evaluate(|model| {
            for _ in (0..count).filter(|_| takes_part) {
                let logits = self.next_logits(model, &tokens);
                let likeliest = (0..logits.len())
                    .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
                    .unwrap_or(0) as u32;
                first_logits.get_or_insert(logits);
                if tokenizer.is_special(*tokens.push_mut(likeliest)) {
                    break;
                }
            }
            Ok(())
        })?;

        let show = || {
            if let Some(path) = &settings.save_logits {
                let json = serde_json::json!({ "tokens": prompt, "logits": first_logits });
                write_lines(path, [json])?;
            }
            // The model may write any text, and some would command the terminal.
            let text = tokenizer
                .text(&tokens)?
                .replace(|it: char| it.is_control() && !"\n\t".contains(it), "\u{fffd}");
            if settings.sample > 0 {
                eprintln!("sample: how the tuned model continues the start of an example");
                writeln!(std::io::stdout(), "\n{text}\n")?;
            }
            Ok(())
        };
        on_every_rank(group, if group.rank() == 0 { show() } else { Ok(()) })
    }

    fn next_logits(&self, model: &Llama, tokens: &[u32]) -> Vec<f32> {
        // An example's last token is only a target.
        let example =
            Example { tokens: [tokens, &[0]].concat(), counted: vec![false; tokens.len() + 1] };
        let batch = self.batcher.batch(vec![Sequence(vec![example])], &self.job.device);
        model.logits_after(&batch.tokens, tokens.len() - 1).into_data().iter().collect()
    }
}
