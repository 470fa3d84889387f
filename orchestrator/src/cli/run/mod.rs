//! `rankwise run`: a stand-in for torchrun. One node has the head and drives the job, and the others serve it.

mod drive;
mod election;
mod flags;
mod meeting;
mod script;
mod spelling;
mod start;
mod values;

pub(super) use self::flags::Options;
pub(super) use self::spelling::spell_out;
pub(super) use self::start::run;
