//! The `rankwise` command.

mod checkpoints;
mod command;
mod dashboard;
mod doctor;
mod json;
mod launch;
mod logs;
mod output;
mod overview;
mod plan;
mod run;
mod stack;
mod standing;
mod status;
mod table;

pub use self::command::{main, run_command};
