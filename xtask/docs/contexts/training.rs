use burn::data::dataloader::DataLoaderBuilder;

#[derive(Module, Debug)]
struct Model {
    layer: Linear,
}

impl Model {
    fn new(_: &ProcessGroup, _: &Device) -> CommResult<Self> {
        given()
    }
}

fn score(_: Linear, _: impl Iterator) -> (u64, u64) {
    given()
}

let step: Step = given();
let test_sampler: DistributedSampler<Tensor<2>> = given();
let is_fast: bool = given();
