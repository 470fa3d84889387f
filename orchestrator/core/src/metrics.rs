//! Keeps a job's metrics in bounded memory: each rank's latest value, and a history that coarsens as it grows.

use std::collections::BTreeMap;

use rankwise_proto::messages::metric::{MAX_METRIC_NAME, MAX_METRICS, MetricView, Summary};

const MAX_POINTS: usize = 240;

/// In microseconds, as are all times here. It spans several reports of each rank, or the mean would jump between theirs.
const FINEST_INTERVAL: u64 = 1_000_000;

struct Series {
    latest: BTreeMap<usize, f64>,
    /// At most one for each interval, with the time of its last value.
    points: Vec<(u64, Summary)>,
    interval: u64,
}

impl Series {
    fn push(&mut self, time: u64, summary: Summary) {
        match self.points.last_mut() {
            Some(last) if last.0 / self.interval == time / self.interval => {
                *last = (time, last.1.followed_by(summary));
            }
            _ => self.points.push((time, summary)),
        }
    }

    fn add(&mut self, time: u64, rank: usize, summary: Summary) {
        self.latest.insert(rank, summary.latest);
        self.push(time, summary);
        while self.points.len() > MAX_POINTS {
            self.interval *= 2;
            for (time, summary) in std::mem::take(&mut self.points) {
                self.push(time, summary);
            }
        }
    }
}

#[derive(Default)]
struct GroupMetrics {
    by_name: BTreeMap<String, Series>,
    has_warned: bool,
}

#[derive(Default)]
pub struct Metrics {
    by_group: BTreeMap<String, GroupMetrics>,
}

impl Metrics {
    /// `now` never goes back. Gives a warning, once for each group, if a name finds no room.
    pub fn add(&mut self, now: u64, group: &str, rank: usize, new: Vec<(String, Summary)>) -> Option<String> {
        let metrics = self.by_group.entry(group.to_owned()).or_default();
        let mut dropped = None;
        for (name, summary) in new.into_iter().filter(|(name, _)| name.len() <= MAX_METRIC_NAME) {
            if metrics.by_name.len() == MAX_METRICS && !metrics.by_name.contains_key(&name) {
                dropped.get_or_insert(name);
                continue;
            }
            let empty = || Series { latest: BTreeMap::new(), points: Vec::new(), interval: FINEST_INTERVAL };
            metrics.by_name.entry(name).or_insert_with(empty).add(now, rank, summary);
        }
        let name = dropped.filter(|_| !metrics.has_warned)?;
        metrics.has_warned = true;
        Some(format!(
            "group `{group}` drops the metric {name:?}, and any more like it: it keeps {MAX_METRICS} names; use the \
             same names on all ranks"
        ))
    }

    pub fn remove_group(&mut self, group: &str) {
        self.by_group.remove(group);
    }

    /// Forgets the latest values of the ranks that a resize has removed.
    pub fn resize_group(&mut self, group: &str, world_size: usize) {
        for series in
            self.by_group.get_mut(group).into_iter().flat_map(|metrics| metrics.by_name.values_mut())
        {
            series.latest.retain(|&rank, _| rank < world_size);
        }
    }

    pub fn views(&self, with_history: bool) -> Vec<MetricView> {
        let mut views = Vec::new();
        for (group, metrics) in &self.by_group {
            views.extend(metrics.by_name.iter().map(|(name, series)| MetricView {
                group: group.clone(),
                name: name.clone(),
                latest: series.latest.iter().map(|(&rank, &value)| (rank, value)).collect(),
                mean: series.latest.values().sum::<f64>() / series.latest.len() as f64,
                history: if with_history { series.points.clone() } else { Vec::new() },
            }));
        }
        views
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(name: &str, value: f64) -> Vec<(String, Summary)> {
        vec![(name.to_owned(), Summary::of(value))]
    }

    #[test]
    fn a_long_history_is_bounded_and_loses_no_value() {
        for gap in [1, 100_000, 3_600_000_000] {
            let mut metrics = Metrics::default();
            for step in 0..10_000_u32 {
                let value = if step == 777 { -5.0 } else { f64::from(step) };
                assert_eq!(
                    metrics.add(u64::from(step) * gap, "g", step as usize % 2, one("loss", value)),
                    None
                );
            }
            let MetricView { latest, history, .. } = metrics.views(true).remove(0);
            assert_eq!(latest, [(0, 9998.0), (1, 9999.0)]);
            assert!(history.len() <= MAX_POINTS && (gap == 1 || history.len() > MAX_POINTS / 2));
            assert!(history.is_sorted_by(|a, b| a.0 < b.0));
            let all = history.iter().map(|point| point.1).reduce(Summary::followed_by).unwrap();
            let sum = 9999.0 * 5000.0 - 782.0;
            assert_eq!(all, Summary { latest: 9999.0, sum, min: -5.0, max: 9999.0, count: 10_000 });
        }
    }

    #[test]
    fn names_beyond_the_limit_are_dropped_with_one_warning() {
        let mut metrics = Metrics::default();
        let warnings: Vec<_> =
            (0..300).filter_map(|rank| metrics.add(0, "g", rank, one(&format!("m{rank}"), 1.0))).collect();
        assert!(warnings.len() == 1 && warnings[0].contains("\"m256\""), "{warnings:?}");
        metrics.add(0, "g", 0, one("m0", 2.0));
        metrics.add(0, "h", 0, one("m299", 3.0));
        metrics.resize_group("g", 1);
        let views = metrics.views(false);
        assert_eq!(views.len(), MAX_METRICS + 1);
        assert_eq!((&views[0].latest[..], &views[1].latest[..]), (&[(0, 2.0)][..], &[][..]));
        metrics.remove_group("g");
        assert_eq!(metrics.views(false)[0].latest, [(0, 3.0)]);
    }

    #[test]
    fn a_nan_shows_in_its_own_point_alone() {
        let mut metrics = Metrics::default();
        for (time, value) in [(0, 1.0), (1, f64::NAN), (FINEST_INTERVAL, 2.0)] {
            metrics.add(time, "g", 0, one("loss", value));
        }
        let history = metrics.views(true).remove(0).history;
        assert!(history[0].1.mean().is_nan());
        assert_eq!((history[0].1.max, history[1].1.mean()), (1.0, 2.0));
    }
}
