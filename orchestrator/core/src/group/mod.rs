//! One device group as a state machine: its calls, its objects and its restarts.
//!
//! [`GroupState`] is told what happens and when, and says what to do. `P` is a payload, which it never looks into.
//! Each module below uses only those before it:
//!
//! | Module | Owns |
//! |---|---|
//! | `submission`, `io` | Nothing: they say what goes in and what comes out |
//! | `notice` | Which callers have yet to hear of a restart |
//! | `stream`, `call` | One pending call |
//! | `loads`, `overtaking`, `admission` | The queue, the calls in flight, and which call goes next |
//! | `blame`, `table`, `stragglers`, `hangs` | All pending calls and their deadlines |
//! | `snapshot`, `objects` | What each spawn needs to be built again |
//! | `loss` | Nothing: it decides what a loss does to each call |
//! | `restart`, `rebuilds`, `starts` | The budget of restarts, and how far each start of processes has come |
//! | `hook_runs` | Which hooks each restarted rank has yet to wait for |
//! | `resize` | How far a change of size has come |
//! | `waits` | Nothing: it says what each pending call waits for |
//! | `state` | The group's phase, and all of the above |

mod admission;
mod blame;
mod call;
#[cfg(test)]
pub(crate) mod fixtures;
mod hangs;
mod hook_runs;
mod io;
mod loads;
mod loans;
mod loss;
mod notice;
mod objects;
mod overtaking;
mod rebuilds;
mod resize;
mod restart;
mod snapshot;
mod starts;
mod state;
mod stragglers;
mod stream;
mod submission;
mod table;
mod waits;

pub use self::admission::WINDOW;
pub use self::blame::overdue_warning;
pub use self::call::PendingCall;
pub use self::io::{
    CallAction, GroupEvent, GroupSettings, ProcessAction, RankEvent, Reach, StartId, StopReason,
};
pub use self::loans::Loans;
pub use self::notice::UnreadNotice;
pub use self::objects::{Blueprint, StatefulObject};
pub(crate) use self::resize::bound_to_ranks;
pub use self::restart::RestartPolicy;
pub use self::snapshot::{Snapshot, StateCodec, snapshot_call};
pub use self::state::GroupState;
pub use self::state::HeldCall;
pub use self::stragglers::RankBacklog;
pub use self::submission::{
    CallKey, CallKind, Completed, Deadline, Issuer, Items, MakeChunk, Outcome, Part, PerRank, Scheduling,
    Submission,
};
