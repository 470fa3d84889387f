//! What a rank spent its time on.

use serde::{Deserialize, Serialize};

/// What a span is of.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpanKind {
    /// A function, a constructor or a drop.
    Call,
    /// A function that may overlap with others.
    Concurrent,
    /// A collective.
    Collective,
    /// A `tracing` span of the user's.
    User,
    /// A metric took this value. It has no length.
    Metric(f64),
}

/// A stretch of time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// What it is of.
    pub kind: SpanKind,
    /// The function's, collective's or span's name.
    pub name: String,
    /// A span's fields, as text.
    pub detail: String,
    /// In microseconds since 1970, by its node's clock.
    pub start: u64,
    /// In microseconds.
    pub length: u64,
    /// The thread's id, or 0 for the one that runs the functions.
    pub thread: u32,
    /// How many short spans it stands for.
    pub count: u64,
}
