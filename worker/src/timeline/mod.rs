//! Records what this process spends its time on, for the timeline file and for whoever watches.
//!
//! While neither is wanted, a span costs one load of a flag.

mod layer;
mod recorder;

pub use self::layer::timeline_layer;
pub(crate) use self::layer::trace_unless_the_user_does;
pub use self::recorder::now;
pub(crate) use self::recorder::{flush, is_on, record, record_metric, send_through, watch};
