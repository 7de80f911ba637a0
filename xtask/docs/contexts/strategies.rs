fn score(_: &Linear, _: impl Iterator) -> CommResult<Vec<u64>> {
    given()
}

let plan: plan::Plan = given();
let mut batches: Batches<[Tensor<2, Int>; 2]> = given();
let test_sampler: DistributedSampler<Tensor<2>> = given();
