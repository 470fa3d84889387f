//! The numbers that a job records about itself.

use serde::{Deserialize, Serialize};

/// How many names a process keeps, and a device group too.
pub const MAX_METRICS: usize = 256;

/// In bytes.
pub const MAX_METRIC_NAME: usize = 128;

/// One or more values under one name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub latest: f64,
    pub sum: f64,
    /// NaN counts in neither this nor `max`, unless all values are.
    pub min: f64,
    pub max: f64,
    pub count: u64,
}

impl Summary {
    pub fn of(value: f64) -> Self {
        Self { latest: value, sum: value, min: value, max: value, count: 1 }
    }

    pub fn followed_by(self, later: Self) -> Self {
        Self {
            latest: later.latest,
            sum: self.sum + later.sum,
            min: self.min.min(later.min),
            max: self.max.max(later.max),
            count: self.count.saturating_add(later.count),
        }
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }
}

/// What a device group has recorded under one name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MetricView {
    pub group: String,
    pub name: String,
    /// Of each rank that has one, in rank order.
    pub latest: Vec<(usize, f64)>,
    /// Of all ranks' latest values. NaN if there is none.
    pub mean: f64,
    /// Of all ranks together, oldest first, if it was asked for. Each with the time of its last value, in
    /// microseconds since 1970.
    pub history: Vec<(u64, Summary)>,
}
