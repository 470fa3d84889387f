//! Every message that one process sends another, by who says it to whom.

pub mod agent;
pub mod call;
pub mod collective;
pub mod directory;
pub mod gateway;
pub mod head;
pub mod link;
pub mod logs;
pub mod metric;
pub mod peer;
pub mod relay;
pub mod span;
pub mod stack;
pub mod status;
pub mod tally;
pub mod worker;
