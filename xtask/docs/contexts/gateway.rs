use burn::remote::RemoteHost;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation};
use burn::train::{ExecutionStrategy, TrainingStrategy};
use burnring::router::{Channel, Flex, FlexDevice, Gateway, RouterDevice, Runner};
use burnring::testkit::runners::{self, Options};

type MyBackend = Flex;
type MyDevice = FlexDevice;

let gateway: Gateway = given();
let token: String = given();
