//! Finds calls that wait for each other in a circle, across all groups of a job.
//!
//! Groups say what their pending calls need, and ranks say what their functions wait for. An edge stands only where the
//! wait is certain, so a circle that is found cannot end by itself.

mod graph;
mod search;
mod words;

pub use self::graph::WaitGraph;
pub(crate) use self::graph::{Event, GroupKey, Subject, VertexId};
pub use self::search::{Circle, find_circles};
