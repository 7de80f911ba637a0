use burnring::device::{Kind, Options};
use burnring::router::RouterDevice;

let gradients: Vec<Tensor<1>> = given();
