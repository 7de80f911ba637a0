use burnring::device::{Kind, Options};

let gradients: Vec<Tensor<1>> = given();
let (address, len, stream): (u64, usize, *mut std::ffi::c_void) = given();
