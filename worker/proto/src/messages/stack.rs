//! Where the threads of ranks are.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    /// The file and the line, unless the code was built without them.
    pub source: Option<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ThreadStack {
    /// Absent for the main thread.
    pub thread: Option<String>,
    /// Innermost first. There are none if it runs only Rankwise's own code.
    pub frames: Vec<Frame>,
}

/// A rank has one for its main thread and for each other that is not idle, or else one that is unreadable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stack {
    Read(ThreadStack),
    /// With the reason.
    Unreadable(String),
}

impl Stack {
    pub fn read(&self) -> Option<&ThreadStack> {
        if let Self::Read(stack) = self { Some(stack) } else { None }
    }

    pub fn frames(&self) -> &[Frame] {
        self.read().map_or(&[], |stack| &stack.frames)
    }

    pub fn is_of_main_thread(&self) -> bool {
        self.read().is_some_and(|stack| stack.thread.is_none())
    }
}

/// A stack that one or more ranks have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedStack {
    /// Ascending.
    pub ranks: Vec<usize>,
    /// If they are all on one.
    pub node: Option<String>,
    /// The function that they were called for, if they are workers.
    pub function: Option<String>,
    /// The collective or the call of Rankwise's that they wait in.
    pub wait: Option<String>,
    pub stack: Stack,
}

/// Whose stacks are wanted. What is absent chooses all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StackFilter {
    pub job: Option<crate::ids::JobId>,
    pub group: Option<String>,
    pub rank: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStacks {
    pub group: String,
    /// Main threads first, and the rarest first.
    pub stacks: Vec<SharedStack>,
}
