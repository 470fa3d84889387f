//! Sums up what `ctx.metric` is given, and sends that to the driver now and then.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_proto::messages::metric::{MAX_METRIC_NAME, MAX_METRICS, Summary};
use rankwise_proto::messages::worker::FromWorker;
use tokio::sync::Notify;

use crate::peers::Fabric;
use crate::timeline;

const SEND_EVERY: Duration = Duration::from_millis(250);

/// The ranks of a larger group send less often, so that the driver gets no more than this from all of them.
const MESSAGES_PER_SECOND: f64 = 1000.0;

struct Recorded {
    /// Absent for a name with no new value.
    unsent: BTreeMap<String, Option<Summary>>,
    has_unsent: bool,
    has_warned: bool,
}

static RECORDED: Mutex<Recorded> =
    Mutex::new(Recorded { unsent: BTreeMap::new(), has_unsent: false, has_warned: false });

static FIRST_UNSENT: Notify = Notify::const_new();

pub(crate) fn record(fabric: &Fabric, name: &str, value: f64) {
    let new = Summary::of(value);
    let mut recorded = RECORDED.lock();
    if let Some(unsent) = recorded.unsent.get_mut(name) {
        *unsent = Some(unsent.map_or(new, |earlier| earlier.followed_by(new)));
    } else if recorded.unsent.len() < MAX_METRICS && name.len() <= MAX_METRIC_NAME {
        recorded.unsent.insert(name.to_owned(), Some(new));
    } else {
        if !std::mem::replace(&mut recorded.has_warned, true) {
            let start = &name[..name.floor_char_boundary(MAX_METRIC_NAME)];
            fabric.warn(format!(
                "drops the metric {start:?}, and any more like it: it keeps {MAX_METRICS} names of up to \
                 {MAX_METRIC_NAME} bytes; use a fixed set of short names"
            ));
        }
        return;
    }
    if !std::mem::replace(&mut recorded.has_unsent, true) {
        FIRST_UNSENT.notify_one();
    }
    drop(recorded);
    timeline::record_metric(name, value);
}

/// Call it on the control runtime, which keeps the messages in order.
pub(crate) fn send(fabric: &Fabric) {
    let mut recorded = RECORDED.lock();
    if !std::mem::take(&mut recorded.has_unsent) {
        return;
    }
    let take = |(name, unsent): (&String, &mut Option<Summary>)| unsent.take().map(|new| (name.clone(), new));
    let unsent = recorded.unsent.iter_mut().filter_map(take).collect();
    drop(recorded);
    fabric.tell_agent(&FromWorker::Metrics(unsent));
}

/// It sleeps while nothing is recorded.
pub(crate) async fn keep_sending(fabric: Arc<Fabric>, world_size: usize) {
    let pause = SEND_EVERY.max(Duration::from_secs_f64(world_size as f64 / MESSAGES_PER_SECOND));
    loop {
        FIRST_UNSENT.notified().await;
        send(&fabric);
        tokio::time::sleep(pause).await;
    }
}
