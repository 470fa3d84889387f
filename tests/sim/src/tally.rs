//! What a run has covered.

use std::collections::BTreeMap;
use std::fmt;

/// What a count is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    /// Faults that hit something, by kind.
    Fault,
    /// Those of them that hit at once, by what the group was doing.
    Phase,
    /// Calls, by kind. One call can be of several.
    Call,
    /// Calls, by how they ended.
    Outcome,
    /// Restarts, of the group or of a replica.
    Restart,
    /// Resizes, by how they ended.
    Resize,
    /// Calls from ranks and outside programs, by who made them, how they were waited for and what became of them.
    Client,
    /// Circles of waiting calls, by what they led through and how they were judged.
    Circle,
    /// Rare states that checks depend on, such as a full window.
    Reached,
}

/// The counts of a run, and the digest of its trace. It displays as the summary line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    counts: BTreeMap<(Section, &'static str), u64>,
    episodes: u64,
    digest: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, section: Section, name: &'static str) {
        *self.counts.entry((section, name)).or_default() += 1;
    }

    pub(crate) fn end_episode(&mut self, digest: u64) {
        self.episodes += 1;
        self.digest = (self.digest.rotate_left(5) ^ digest).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    /// The names that have been counted in a section, in order, each with its count.
    pub fn counts(&self, section: Section) -> impl Iterator<Item = (&'static str, u64)> {
        let of_section = self.counts.iter().filter(move |((of, _), _)| *of == section);
        of_section.map(|(&(_, name), &count)| (name, count))
    }

    /// The sum of a section's counts.
    pub fn total(&self, section: Section) -> u64 {
        self.counts(section).map(|(_, count)| count).sum()
    }

    /// A section's counts, as `name count, name count`.
    pub fn list(&self, section: Section) -> String {
        let counts: Vec<String> =
            self.counts(section).map(|(name, count)| format!("{name} {count}")).collect();
        counts.join(", ")
    }

    /// Of every line of every episode's trace, whether or not that was printed.
    pub fn digest(&self) -> u64 {
        self.digest
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} episodes", self.episodes)?;
        for (section, noun) in
            [(Section::Fault, "faults"), (Section::Outcome, "calls"), (Section::Restart, "restarts")]
        {
            write!(f, "; {} {noun} ({})", self.total(section), self.list(section))?;
        }
        write!(f, "; digest {:016x}", self.digest)
    }
}
