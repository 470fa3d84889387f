//! How a call's arguments are dealt to the ranks, and their answers joined. The macros' glue is written against this.

pub mod arguments;
pub mod collect;
pub mod columns;
pub mod probe;
pub mod reading;
pub mod send;
pub mod spec;
