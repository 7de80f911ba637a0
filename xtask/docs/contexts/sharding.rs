use burn::tensor::module::linear;

#[derive(Module, Debug)]
struct Block {
    layer: Linear,
}

impl Block {
    fn forward(&self, _: Tensor<3>, _: Tensor<3, Bool>) -> Tensor<3> {
        given()
    }
}

fn score(_: &Linear, _: impl Iterator) -> CommResult<Vec<u64>> {
    given()
}

let (words, width): (usize, usize) = given();
let test_sampler: DistributedSampler<Tensor<2>> = given();
