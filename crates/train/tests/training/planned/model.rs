//! One language model, written once for a plan, and the same in Burn's own layers.

use burn::data::dataloader::batcher::Batcher;
use burn::module::{ModuleMapper, Param};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{self, EmbeddingConfig, LayerNorm};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_train::plan::{Attention, Block, Blocks, Embedding, Linear, Plan, PlanConfig};
use burnring_train::{Loss, Step, Trainer, TrainerOptions, in_f32};

use crate::fixture::{RATE, clipped_gradients, device};

const WORDS: usize = 7;
const WIDTH: usize = 6;
const TOKENS: usize = 5;
pub(crate) const LAYERS: usize = 4;
/// No number of ranks here divides it.
const SEQUENCES: usize = 7;
const CLIP_NORM: f64 = 0.05;

type Whole = (nn::Embedding, Vec<TransformerEncoderLayer>);
pub(crate) type Text = [Tensor<2, Int>; 2];

#[derive(Module, Debug)]
pub(crate) struct Model {
    pub words: Block<Embedding>,
    pub layers: Blocks<Layer>,
    #[module(skip)]
    plan: Plan,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    mha: Attention,
    up: Linear,
    down: Linear,
    norm_1: LayerNorm,
    norm_2: LayerNorm,
}

impl Layer {
    fn forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        let hidden =
            hidden.clone() + self.mha.forward(in_f32(&self.norm_2, hidden, LayerNorm::forward));
        let normed = in_f32(&self.norm_1, hidden.clone(), LayerNorm::forward);
        hidden + self.down.forward(gelu(self.up.forward(normed)))
    }
}

impl Model {
    pub(crate) fn new(plan: &Plan) -> CommResult<Self> {
        let (words, layers) = whole();
        let layer = |index: usize| {
            let TransformerEncoderLayer { mha, pwff, norm_1, norm_2, .. } = layers[index].clone();
            let (up, down) = (plan.columns(pwff.linear_inner)?, plan.rows(pwff.linear_outer)?);
            Ok(Layer { mha: plan.attention(mha)?.causal(true), up, down, norm_1, norm_2 })
        };
        let words = plan.first_and_last(plan.embedding(words)?)?;
        Ok(Self { words, layers: plan.blocks(LAYERS, layer)?, plan: plan.clone() })
    }

    pub(crate) fn forward(&self, [inputs, _]: &Text) -> Tensor<3> {
        self.layers.forward(
            || self.words.forward(self.plan.own_tokens(inputs.clone(), 1), Embedding::forward),
            Layer::forward,
            |hidden| self.words.forward(hidden, Embedding::logits),
        )
    }

    /// Its metric is the mean of the targets.
    pub(crate) fn loss(&self, [_, targets]: Text, logits: Tensor<3>) -> Loss {
        let targets = self.plan.own_tokens(targets, 1);
        let count = targets.shape().num_elements();
        Loss::mean(cross_entropy(logits, targets.clone()), count)
            .with_metric("target", targets.flatten(0, 1).float())
    }

    pub(crate) fn mean_loss(&self, text: Text) -> f64 {
        cross_entropy(self.plan.all_tokens(self.forward(&text), 1), text[1].clone()).into_scalar()
    }

    pub(crate) fn all_logits(&self, text: &Text) -> Vec<f64> {
        self.plan.all_tokens(self.forward(text), 1).into_data().iter().collect()
    }
}

/// A trainer of a [`Model`].
pub(crate) struct Run {
    pub plan: Plan,
    pub trainer: Trainer<Model>,
}

impl Run {
    pub(crate) fn new(group: &ProcessGroup, plan: &str, options: TrainerOptions) -> Self {
        Self::with_optimizer(group, plan, options, optimizer())
    }

    pub(crate) fn with_optimizer(
        group: &ProcessGroup,
        plan: &str,
        options: TrainerOptions,
        optimizer: ModuleOptimizer,
    ) -> Self {
        let plan = init(group, plan);
        let (model, options) = (Model::new(&plan).unwrap(), options.clip_norm(CLIP_NORM));
        Self { trainer: Trainer::with_plan(&plan, model, optimizer, RATE, options).unwrap(), plan }
    }

    pub(crate) fn try_step(&mut self) -> CommResult<Step> {
        let (data, first) = (self.plan.data_group(), SEQUENCES * self.trainer.updates() as usize);
        let own =
            Vec::from_iter((first + data.rank()..first + SEQUENCES).step_by(data.world_size()));
        let micro_batches = own.chunks(2).map(|sequences| Handle::Existing(text(sequences)));
        self.trainer.step_planned_on(micro_batches, Model::forward, Model::loss).map(Option::unwrap)
    }

    pub(crate) fn steps(&mut self, count: usize) -> Vec<Step> {
        (0..count).map(|_| self.try_step().unwrap()).collect()
    }

    /// Those of the present weights, for one sequence.
    pub(crate) fn logits(&self) -> Vec<f64> {
        self.trainer.evaluate(|model| Ok(model.all_logits(&text(&[1])))).unwrap()
    }
}

pub(crate) fn init(group: &ProcessGroup, plan: &str) -> Plan {
    plan.parse::<PlanConfig>().unwrap().init(group, &device()).unwrap()
}

/// The loss, the norm and the metric of each step.
pub(crate) fn history(steps: &[Step]) -> Vec<f64> {
    steps.iter().flat_map(|it| [it.loss, it.gradient_norm.unwrap(), it.metrics["target"]]).collect()
}

/// The [`history`] and then the [logits](Run::logits) of plain Burn in one process.
pub(crate) fn alone(steps: usize) -> Vec<f64> {
    let (mut model, mut optimizer, mut history) = (whole(), optimizer(), Vec::new());
    for step in 0..steps {
        let [inputs, targets] = text(&Vec::from_iter(SEQUENCES * step..SEQUENCES * (step + 1)));
        let loss = || cross_entropy(logits(&model, inputs.clone()), targets.clone());
        let (gradients, norm) = clipped_gradients(&model, loss, Some(CLIP_NORM));
        history.extend([loss().into_scalar(), norm.unwrap(), targets.float().mean().into_scalar()]);
        model = optimizer.step(RATE, model, gradients);
    }
    history.extend(logits(&model, text(&[1])[0].clone()).into_data().iter::<f64>());
    history
}

pub(crate) fn untrained_loss([inputs, targets]: Text) -> f64 {
    cross_entropy(logits(&whole(), inputs), targets).into_scalar()
}

fn logits((words, layers): &Whole, inputs: Tensor<2, Int>) -> Tensor<3> {
    let mask = generate_autoregressive_mask(inputs.dims()[0], TOKENS, &device());
    let run =
        |hidden, layer: &TransformerEncoderLayer| layer.forward(hidden, None, Some(mask.clone()));
    layers
        .iter()
        .fold(words.forward(inputs), run)
        .matmul(words.weight.val().transpose().unsqueeze())
}

pub(crate) struct Texts;

impl Batcher<usize, Text> for Texts {
    fn batch(&self, sequences: Vec<usize>, _: &Device) -> Text {
        text(&sequences)
    }
}

pub(crate) fn text(sequences: &[usize]) -> Text {
    [0, 1].map(|shift| {
        let word = |sequence: usize, at: usize| {
            (((at + shift + sequence).pow(2) + sequence / 3) % WORDS) as i32
        };
        let words =
            sequences.iter().flat_map(|&sequence| (0..TOKENS).map(move |at| word(sequence, at)));
        Tensor::from_data(TensorData::new(words.collect(), [sequences.len(), TOKENS]), &device())
    })
}

fn cross_entropy(logits: Tensor<3>, targets: Tensor<2, Int>) -> Tensor<1> {
    CrossEntropyLossConfig::new()
        .init(&device())
        .forward(logits.flatten(0, 1), targets.flatten(0, 1))
}

pub(crate) fn optimizer() -> ModuleOptimizer {
    SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init()
}

fn whole() -> Whole {
    /// Ranks on threads share Burn's generator, so nothing may be drawn.
    struct Fill(u64);

    impl ModuleMapper for Fill {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let shape = param.lazy_shape();
            let values = (0..shape.num_elements()).map(|_| {
                self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                (self.0 >> 40) as f32 / (1 << 24) as f32 - 0.5
            });
            Param::from_data(TensorData::new(values.collect(), shape), &device())
        }
    }

    let layers =
        TransformerEncoderConfig::new(WIDTH, 8, 3, LAYERS).with_norm_first(true).with_dropout(0.0);
    (EmbeddingConfig::new(WORDS, WIDTH).init(&device()), layers.init(&device()).layers)
        .map(&mut Fill(1))
}
