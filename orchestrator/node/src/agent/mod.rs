//! The agent: one process on each node, which starts, watches and ends the workers there.
//!
//! It knows nothing of calls or placement. It does what drivers ask, and cleans up when they are gone.

mod accept;
mod actor;
mod disk;
mod gpus;
mod inspection;
mod job_context;
mod lanes;
mod launch;
mod lines;
mod log_files;
mod log_readers;
mod membership;
mod output;
mod port;
mod process;
mod relay;
mod script;
mod script_logs;
mod showing;
mod spec;
mod strays;
mod template;
mod terminal;
mod window;
mod worker;

pub use self::lines::last_traceback;
pub use self::process::run;
pub(crate) use self::spec::Network;
pub use self::spec::{AgentSpec, NodeLifetime, Script, ScriptLogs, StreamSelection};
