use burn::train::metric::{AccuracyMetric, LossMetric};
use burnring::learner::PortableOutput;

struct Scores {
    loss: Tensor<1>,
    correct: Tensor<1, Int>,
}
