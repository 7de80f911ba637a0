use burn::data::dataloader::DataLoaderBuilder;

fn score(_: Linear, _: impl Iterator) -> (u64, u64) {
    given()
}

let step: Step = given();
let test_sampler: DistributedSampler<Tensor<2>> = given();
let is_fast: bool = given();
