let (gradient, bucket, mine): (Tensor<2>, Vec<f32>, TensorData) = given();
let compute_something_else: fn() = given();
let url: &str = given();
let download_and_open: fn(&str) -> std::io::Result<InMemDataset<f32>> = given();
let save: fn(&Linear) = given();
let my_sum: fn(&ProcessGroup) -> u32 = given();
