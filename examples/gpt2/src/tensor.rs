//! Tensor parallelism: every rank holds a part of each layer, and of the vocabulary.

use anyhow::Result;
use burn::nn::{Embedding, LayerNorm};
use burn::prelude::*;
use burn::tensor::activation::gelu_approximate;
use burnring::parallel::{
    AttentionInput, ColumnParallelLinear, Losses, ParallelAttention, ParallelEmbedding,
    RowParallelLinear, all_gather,
};
use burnring::{CommResult, ProcessGroup};

use crate::generation::{Text, from_position, read};
use crate::job::Job;
use crate::model::{Block, Gpt2, causal_mask, positions};

pub(crate) fn generate(job: &mut Job) -> Result<Text> {
    let (group, device) = (job.group, Device::flex());
    let model = job.load(SplitGpt2::of(Gpt2::new(job.config(), &device), group)?)?;
    job.request.generate(&device, |tokens, start| {
        let own_words = model.wte.logits(from_position(model.forward(tokens)?, start))?;
        Ok(read(all_gather(group, own_words, 2, Losses::Repeated)?))
    })
}

#[derive(Module, Debug)]
struct SplitGpt2 {
    wte: ParallelEmbedding,
    wpe: Embedding,
    h: Vec<SplitBlock>,
    ln_f: LayerNorm,
}

#[derive(Module, Debug)]
struct SplitBlock {
    ln_1: LayerNorm,
    attn: ParallelAttention,
    ln_2: LayerNorm,
    mlp: SplitMlp,
}

#[derive(Module, Debug)]
struct SplitMlp {
    c_fc: ColumnParallelLinear,
    c_proj: RowParallelLinear,
}

impl SplitGpt2 {
    fn of(Gpt2 { wte, wpe, h, ln_f }: Gpt2, group: &ProcessGroup) -> CommResult<Self> {
        let h =
            h.into_iter().map(|block| SplitBlock::of(block, group)).collect::<CommResult<_>>()?;
        Ok(Self { wte: ParallelEmbedding::from_whole(wte, group)?, wpe, h, ln_f })
    }

    fn forward(&self, tokens: Tensor<2, Int>) -> CommResult<Tensor<3>> {
        let x = self.wpe.forward(positions(&tokens)) + self.wte.forward(tokens)?;
        Ok(self.ln_f.forward(self.h.iter().try_fold(x, |x, block| block.forward(x))?))
    }
}

impl SplitBlock {
    fn of(Block { ln_1, attn, ln_2, mlp }: Block, group: &ProcessGroup) -> CommResult<Self> {
        let mlp = SplitMlp {
            c_fc: ColumnParallelLinear::from_whole(mlp.c_fc, group)?,
            c_proj: RowParallelLinear::from_whole(mlp.c_proj, group)?,
        };
        Ok(Self { ln_1, attn: ParallelAttention::from_whole(attn, group)?, ln_2, mlp })
    }

    fn forward(&self, x: Tensor<3>) -> CommResult<Tensor<3>> {
        let input = AttentionInput::self_attn(self.ln_1.forward(x.clone()));
        let x = self.attn.forward(input.mask_attn(causal_mask(&x)))? + x;
        let inner = gelu_approximate(self.mlp.c_fc.forward(self.ln_2.forward(x.clone()))?);
        Ok(x + self.mlp.c_proj.forward(inner)?)
    }
}
