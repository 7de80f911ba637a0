use std::f64::consts::PI;

use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};

/// Rises in a line over the first 3% of the steps, and then falls along a cosine to a tenth of its peak.
#[derive(Clone)]
pub(crate) struct WarmUpThenCosine {
    peak: f64,
    steps: u64,
    taken: u64,
}

impl WarmUpThenCosine {
    pub(crate) fn new(peak: f64, steps: u64) -> Self {
        Self { peak, steps, taken: 0 }
    }
}

impl LrScheduler for WarmUpThenCosine {
    fn step(&mut self) -> f64 {
        self.taken += 1;
        let (step, warm_up) = (self.taken as f64, (self.steps as f64 * 0.03).ceil().max(1.0));
        let fall = ((step - warm_up) / (self.steps as f64 - warm_up).max(1.0)).clamp(0.0, 1.0);
        self.peak * (step / warm_up).min(1.0) * (0.55 + 0.45 * (PI * fall).cos())
    }

    fn to_record(&self) -> LrSchedulerRecord {
        LrSchedulerRecord::new().with_scalar("taken", self.taken)
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        self.taken = record.scalar("taken").expect("the record is of this schedule");
    }
}
