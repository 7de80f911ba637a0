//! Prints a line for each half of an epoch, where Burn's plain renderer prints one for each batch.

use std::collections::HashMap;

use burn::train::logger::{EvaluationProgressLogger, TrainingProgressLogger};
use burn::train::metric::{MetricDefinition, MetricId, MetricName, NumericEntry};
use burn::train::renderer::{
    EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
    MetricsRendererTraining,
};

#[derive(Default)]
pub(crate) struct Lines {
    names: HashMap<MetricId, MetricName>,
    epoch: usize,
    line: String,
}

impl MetricsRenderer for Lines {
    fn manual_close(&mut self) {}

    fn register_metric(&mut self, definition: MetricDefinition) {
        self.names.insert(definition.metric_id, definition.name);
    }
}

impl MetricsRendererTraining for Lines {
    fn update_train(&mut self, state: MetricState) {
        if let MetricState::Numeric(entry, Some(NumericEntry::Final(value))) = state {
            self.line += &format!("  {} {value:.3}", self.names[&entry.metric_id]);
        }
    }

    fn update_valid(&mut self, state: MetricState) {
        self.update_train(state);
    }
}

impl TrainingProgressLogger for Lines {
    fn start(&mut self, _: usize, first_epoch: usize, _: Option<usize>, _: Option<&str>) {
        self.epoch = first_epoch;
    }

    fn update_epoch(&mut self, finished: usize) {
        self.epoch = finished + 1;
    }

    fn start_split(&mut self, split: &str, pictures: usize) {
        self.line = format!("epoch {}, {split} on {pictures} pictures:", self.epoch);
    }

    fn end_split(&mut self) {
        println!("{}", self.line);
    }

    fn update_split(&mut self, _: usize) {}
    fn end(&mut self) {}
    fn log_event_training(&mut self, _: String) {}
}

impl MetricsRendererEvaluation for Lines {
    fn update_test(&mut self, _: EvaluationName, _: MetricState) {}
}

impl EvaluationProgressLogger for Lines {
    fn start_global_progress(&mut self, _: usize) {}
    fn start_test(&mut self, _: &str, _: usize) {}
    fn update_test_progress(&mut self, _: usize) {}
    fn end_test(&mut self) {}
    fn end_global_progress(&mut self) {}
    fn log_event_evaluation(&mut self, _: String) {}
}
