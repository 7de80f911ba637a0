use burn::nn::attention::MultiHeadAttention;
use burn::tensor::activation::gelu;
use burn::tensor::module::linear;
use burnring::parallel::{ColumnParallelLinear, RingAttention, RowParallelLinear};
use burnring::pipeline::Pipeline;

#[derive(Module, Debug)]
struct Block {
    layer: Linear,
}

impl Block {
    fn forward(&self, _: Tensor<3>, _: Tensor<3, Bool>) -> Tensor<3> {
        given()
    }
}

type Layer = Linear;

#[derive(Module, Debug)]
struct Stage {
    layer: Layer,
}

impl Stage {
    fn forward(&self, _: &Tensor<2>, _: Option<Tensor<3>>) -> CommResult<Tensor<3>> {
        given()
    }

    fn loss(&self, _: Tensor<2>, _: Tensor<3>) -> CommResult<Loss> {
        given()
    }

    fn pick(&self, _: Tensor<3>) -> u32 {
        given()
    }
}

fn batch_loss(_: &Stage, _: Tensor<2>) -> CommResult<Tensor<1>> {
    given()
}

let (words, width, len): (usize, usize, usize) = given();
let tokens: Tensor<2, Int> = given();
let embed: fn(Tensor<2, Int>) -> Tensor<3> = given();
let attention: MultiHeadAttention = given();
let (embedding, layer): (EmbeddingConfig, LinearConfig) = given();
let pipeline: Pipeline = given();
let model: Stage = given();
let split: fn(Tensor<2>) -> Vec<Tensor<2>> = given();
let (batch, prompt): (Tensor<2>, Tensor<2>) = given();
