use burn::train::metric::{AccuracyMetric, LossMetric};
