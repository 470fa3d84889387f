//! How a call's arguments are dealt to the ranks, and their answers joined.

pub(crate) mod arguments;
pub(crate) mod collect;
pub(crate) mod columns;
pub(crate) mod split;
pub(crate) mod stored;
