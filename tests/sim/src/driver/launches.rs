//! The supervisor's record of its starts, and of the processes of each.

use rankwise_core::group::StartId;
use rankwise_proto::ids::NodeId;

use crate::event::StartNumber;
use crate::wire::ProcessNumber;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StartStage {
    FindingNodes,
    Launching,
    Connected,
    /// It failed, or was given up, before it was connected.
    Over,
}

#[derive(Clone, Copy)]
pub(super) struct Start {
    pub id: StartId,
    pub replica: Option<usize>,
    pub world_size: usize,
    /// Whether its processes are to get the states of a resize.
    pub inherits: bool,
    pub stage: StartStage,
}

#[derive(Clone, Copy)]
pub(super) struct Launched {
    pub process: ProcessNumber,
    pub start: StartNumber,
    pub rank: usize,
    pub replica: usize,
    pub node: NodeId,
    /// The group has had it ended without its calls, so that whatever is said of it now is stale.
    pub is_abandoned: bool,
    /// The supervisor has heard that it ended, or that its node is lost.
    pub is_gone: bool,
}

#[derive(Default)]
pub(super) struct Launches {
    starts: Vec<Start>,
    /// By process number.
    processes: Vec<Launched>,
}

impl Launches {
    pub fn add_start(&mut self, start: Start) -> StartNumber {
        self.starts.push(start);
        self.starts.len() - 1
    }

    pub fn start(&self, number: StartNumber) -> Start {
        self.starts[number]
    }

    pub fn number_of(&self, id: StartId) -> StartNumber {
        self.starts
            .iter()
            .position(|start| start.id == id)
            .expect("the group names only starts that it asked for")
    }

    pub fn starts_at(&self, stage: StartStage) -> Vec<StartNumber> {
        (0..self.starts.len()).filter(|&number| self.starts[number].stage == stage).collect()
    }

    pub fn set_stage(&mut self, number: StartNumber, stage: StartStage) {
        self.starts[number].stage = stage;
    }

    /// Gives up the starts that are under way: of one replica, or all.
    pub fn give_up(&mut self, replica: Option<usize>) {
        for start in &mut self.starts {
            if start.stage != StartStage::Connected && (replica.is_none() || start.replica == replica) {
                start.stage = StartStage::Over;
            }
        }
    }

    pub fn add_process(&mut self, launched: Launched) {
        self.processes.push(launched);
    }

    pub fn process(&self, process: ProcessNumber) -> Launched {
        self.processes[process]
    }

    pub fn processes_where(&self, is_wanted: impl Fn(&Launched) -> bool) -> Vec<Launched> {
        self.processes.iter().copied().filter(is_wanted).collect()
    }

    pub fn abandon(&mut self, process: ProcessNumber) {
        self.processes[process].is_abandoned = true;
    }

    pub fn mark_gone(&mut self, process: ProcessNumber) {
        self.processes[process].is_gone = true;
    }
}
