use burn::remote::RemoteHost;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation};
use burn::train::{ExecutionStrategy, TrainingStrategy};
use burnring::router::Gateway;

let gateway: Gateway = given();
let token: String = given();
