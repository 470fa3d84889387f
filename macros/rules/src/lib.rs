//! Which options of a function go together, and what they mean. Rust's macros and Python's decorators both ask here.
//!
//! This crate is an implementation detail of `rankwise`, and has no stable API.
#![allow(missing_docs, reason = "only what `rankwise` re-exports is for users")]

/// How many calls of one `concurrent` function a rank runs at once, unless it says.
pub const CONCURRENT_CALLS: usize = 256;

fn word_in<T: Copy + PartialEq>(words: &[(&'static str, T)], mode: T) -> &'static str {
    words.iter().find(|(_, known)| *known == mode).map_or("custom", |(word, _)| word)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    All,
    Slice,
    Balance,
    /// By a function of the user's.
    Custom,
}

impl Dispatch {
    pub const WORDS: [(&str, Self); 3] =
        [("all", Self::All), ("slice", Self::Slice), ("balance", Self::Balance)];

    /// As a schema has it.
    pub fn word(self) -> &'static str {
        word_in(&Self::WORDS, self)
    }

    pub fn cuts(self) -> bool {
        matches!(self, Self::Slice | Self::Balance)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Execute {
    #[default]
    All,
    First,
    Any,
}

impl Execute {
    pub const WORDS: [(&str, Self); 3] = [("all", Self::All), ("first", Self::First), ("any", Self::Any)];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Collect {
    #[default]
    None,
    Flatten,
    First,
    Sum,
    Mean,
    /// By a function of the user's.
    Custom,
}

impl Collect {
    pub const WORDS: [(&str, Self); 5] = [
        ("none", Self::None),
        ("flatten", Self::Flatten),
        ("first", Self::First),
        ("sum", Self::Sum),
        ("mean", Self::Mean),
    ];

    /// As a schema has it.
    pub fn word(self) -> &'static str {
        word_in(&Self::WORDS, self)
    }
}

/// Which ranks run a function, and whose results travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runners {
    All,
    FirstAnswers,
    FirstRuns,
    AnyRuns,
    Chunks,
}

/// A function's options as they were written, and what its signature says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Declaration {
    pub dispatch: Option<Dispatch>,
    pub execute: Execute,
    pub collect: Collect,
    pub has_over: bool,
    pub has_chunk: bool,
    pub is_concurrent: bool,
    pub skip_empty: bool,
    pub retry: bool,
    pub is_async: bool,
    pub is_stream: bool,
}

/// The part of a declaration that is to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Dispatch,
    Collect,
    Over,
    Chunk,
    Concurrent,
    SkipEmpty,
    Retry,
    Stream,
}

impl Declaration {
    /// `over` alone means slices.
    pub fn dispatch(&self) -> Dispatch {
        let slices = self.has_over && self.execute == Execute::All;
        self.dispatch.unwrap_or(if slices { Dispatch::Slice } else { Dispatch::All })
    }

    /// Where one rank runs, its result is the call's.
    pub fn collect(&self) -> Collect {
        if self.execute == Execute::All { self.collect } else { Collect::First }
    }

    pub fn runners(&self) -> Runners {
        match self.execute {
            Execute::First => Runners::FirstRuns,
            Execute::Any => Runners::AnyRuns,
            Execute::All if self.dispatch() == Dispatch::Balance => Runners::Chunks,
            Execute::All if self.collect == Collect::First => Runners::FirstAnswers,
            Execute::All => Runners::All,
        }
    }

    /// The first thing that makes no sense, with its fix.
    pub fn mistake(&self) -> Option<(Part, &'static str)> {
        let dispatch = self.dispatch();
        let is_balanced = dispatch == Dispatch::Balance;
        let is_joined = !matches!(self.collect, Collect::None | Collect::First);
        let runs_on_one = self.execute != Execute::All;
        let has_use_for_over = match self.execute {
            Execute::All => dispatch != Dispatch::All,
            Execute::First => false,
            Execute::Any => true,
        };
        let rules = [
            (self.has_chunk && !is_balanced, Part::Chunk, "`chunk` needs `dispatch = \"balance\"`"),
            (
                is_balanced && self.collect == Collect::First,
                Part::Collect,
                "each chunk has a result of its own; use `collect = \"flatten\"`",
            ),
            (
                self.is_concurrent && is_balanced,
                Part::Concurrent,
                "`balance` gives a chunk to a rank that is idle; remove `concurrent`",
            ),
            (
                self.is_concurrent && !self.is_async && !self.is_stream,
                Part::Concurrent,
                "a `concurrent` function interleaves where it awaits; make it `async`",
            ),
            (
                self.is_stream && is_balanced,
                Part::Stream,
                "`balance` joins whole results; return a list, or use `dispatch = \"slice\"`",
            ),
            (
                self.is_stream && self.retry,
                Part::Retry,
                "a stream that ran again would repeat its items; remove `retry`",
            ),
            (
                self.is_stream && is_joined,
                Part::Collect,
                "a stream's items come one by one; remove `collect`, or use `collect = \"first\"`",
            ),
            (
                self.has_over && !has_use_for_over,
                Part::Over,
                "`over` deals parts along an axis, or picks a replica with `execute = \"any\"`; remove it, or remove `dispatch` and `execute`",
            ),
            (
                runs_on_one && dispatch != Dispatch::All,
                Part::Dispatch,
                "only one rank runs, with whole arguments; remove `dispatch`, or use `execute = \"all\"`",
            ),
            (
                runs_on_one && is_joined,
                Part::Collect,
                "only one rank runs, so there is nothing to collect; remove `collect`, or use `execute = \"all\"`",
            ),
            (
                self.skip_empty && dispatch != Dispatch::Slice,
                Part::SkipEmpty,
                "`skip_empty` needs `dispatch = \"slice\"`",
            ),
        ];
        rules.into_iter().find(|(is_broken, ..)| *is_broken).map(|(_, part, message)| (part, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_slices_unless_it_picks_a_replica() {
        let over = Declaration { has_over: true, ..Declaration::default() };
        assert_eq!((over.dispatch(), over.runners(), over.mistake()), (Dispatch::Slice, Runners::All, None));
        let any = Declaration { execute: Execute::Any, ..over };
        assert_eq!((any.dispatch(), any.collect(), any.mistake()), (Dispatch::All, Collect::First, None));
        let first = Declaration { execute: Execute::First, ..over };
        assert_eq!(first.mistake().map(|(part, _)| part), Some(Part::Over));
    }
}
