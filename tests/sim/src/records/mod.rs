//! What really happened in an episode. The core's words are checked against this, and never against its own state.

mod call;
mod history;
mod knowledge;
mod losses;
mod objects;
mod processes;
mod resizes;
mod traffic;

pub use self::call::CallSpec;
pub use self::history::History;
pub use self::knowledge::LossNews;
pub use self::losses::{Cause, LossRecord};
pub use self::objects::Instance;
pub use self::resizes::Step;
pub use self::traffic::{Order, SentCall, Traffic};
