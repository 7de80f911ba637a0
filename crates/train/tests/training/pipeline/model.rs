//! A language model in miniature, whose output layer shares the embedding, as GPT-2's does.

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::ModuleOptimizer;
use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_train::pipeline::Pipeline;
use burnring_train::{Loss, Step, Trainer, TrainerOptions};

use crate::fixture::{RATE, assert_close, device, layer, loss, rows, values};

const WORDS: usize = 7;

#[derive(Module, Debug)]
pub(super) struct Lm {
    pub embedding: Option<Param<Tensor<2>>>,
    pub layers: Vec<Option<Linear>>,
    pub head: Option<Linear>,
}

/// A micro-batch, of which the loss leaves out the first `padding` tokens.
#[derive(Clone)]
pub(super) struct Text {
    pub tokens: Vec<usize>,
    pub padding: usize,
}

impl Text {
    /// `count` micro-batches whose lengths and padding differ, also from step to step.
    pub(super) fn several(count: usize, step: usize) -> Vec<Self> {
        let text = |number: usize| {
            let (start, len) = (10 * step + 3 * number, 2 + (number + step) % 4);
            Self { tokens: (start..start + len).collect(), padding: number % 2 }
        };
        (0..count).map(text).collect()
    }

    fn words(&self, word: impl Fn(usize) -> usize) -> Tensor<1, Int> {
        let words: Vec<_> = self.tokens.iter().map(|&token| (word(token) % WORDS) as i32).collect();
        Tensor::from_data(&words[..], &device())
    }
}

impl Lm {
    pub(super) fn whole(layers: usize) -> Self {
        Self {
            embedding: Some(Param::from_tensor(rows(500..500 + WORDS))),
            layers: (0..layers).map(|seed| Some(layer(seed))).collect(),
            head: Some(layer(layers)),
        }
    }

    pub(super) fn part(self, pipeline: &Pipeline) -> Self {
        let own = pipeline.layers(self.layers.len());
        let layers = self.layers.into_iter().enumerate();
        Self {
            embedding: self.embedding.filter(|_| pipeline.is_first() || pipeline.is_last()),
            layers: layers.map(|(index, layer)| layer.filter(|_| own.contains(&index))).collect(),
            head: self.head.filter(|_| pipeline.is_last()),
        }
    }

    pub(super) fn hidden(&self, text: &Text, input: Option<Tensor<2>>) -> CommResult<Tensor<2>> {
        let embedded = || self.embedding.as_ref().unwrap().val().select(0, text.words(|it| it));
        let layers = self.layers.iter().flatten();
        Ok(layers.fold(input.unwrap_or_else(embedded), |x, layer| layer.forward(x).tanh()))
    }

    pub(super) fn loss(&self, text: Text, hidden: Tensor<2>) -> CommResult<Loss> {
        if text.padding == text.tokens.len() {
            // What a mean over no terms gives.
            return Ok(Loss::mean(hidden.sum() * f32::NAN, 0));
        }
        Ok(loss(self.terms_from(text, hidden)))
    }

    /// The loss of each token that is not padding, from the whole model.
    pub(super) fn terms(&self, text: Text) -> Tensor<1> {
        self.terms_from(text.clone(), self.hidden(&text, None).unwrap())
    }

    pub(super) fn terms_from(&self, text: Text, hidden: Tensor<2>) -> Tensor<1> {
        let embedding = self.embedding.as_ref().unwrap().val();
        let logits = self.head.as_ref().unwrap().forward(hidden).matmul(embedding.transpose());
        let targets = text.words(|token| 3 * token + 1).unsqueeze_dim(1);
        -log_softmax(logits, 1).gather(1, targets).reshape([-1]).slice(text.padding..)
    }
}

/// One rank of a job with `stages` stages, and as many copies of them as its ranks allow.
pub(super) struct Stage {
    pub pipeline: Pipeline,
    pub trainer: Trainer<Lm>,
}

impl Stage {
    pub(super) fn new(
        group: &ProcessGroup,
        stages: usize,
        whole: Lm,
        optimizer: ModuleOptimizer,
        options: TrainerOptions,
    ) -> Self {
        let mesh = group.mesh(&[("data", group.world_size() / stages), ("pipeline", stages)]);
        let mesh = mesh.unwrap();
        let pipeline = Pipeline::new(mesh.group("pipeline").unwrap(), &device()).unwrap();
        let (model, options) = (whole.part(&pipeline), options.bucket_bytes(1));
        let trainer = Trainer::on_mesh(&mesh, model, optimizer, RATE, options).unwrap();
        Self { pipeline, trainer }
    }

    pub(super) fn step(&mut self, texts: Vec<Text>) -> Step {
        self.try_step([Handle::Existing(texts)]).unwrap().unwrap()
    }

    pub(super) fn try_step(
        &mut self,
        batches: impl IntoIterator<Item = Handle<Vec<Text>>>,
    ) -> CommResult<Option<Step>> {
        self.trainer.step_pipelined_on(&self.pipeline, batches, |texts| texts, Lm::hidden, Lm::loss)
    }

    #[track_caller]
    pub(super) fn assert_holds_its_part_of(&self, whole: &Lm) {
        let expected = values(&whole.clone().part(&self.pipeline));
        assert_close(&values(self.trainer.model()), &expected, 2e-6);
    }
}
