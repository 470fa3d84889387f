//! Collectives, which hold each rank until its peers have entered too, and fail if one of them never will.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_proto::ids::CallId;

use crate::context::Context;
use crate::event::{Event, ProcessEvent};
use crate::wire::{ProcessNumber, Request};

const LATENCY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Default)]
struct Progress {
    entered: u64,
    has_left: bool,
}

pub(super) enum Verdict {
    /// For this peer, among others.
    Waiting {
        process: ProcessNumber,
        rank: usize,
    },
    Passed,
    /// This rank has ended the call, or its process, without entering.
    Failed(usize),
}

#[derive(Default)]
pub(super) struct Collectives {
    progress: BTreeMap<(CallId, ProcessNumber), Progress>,
    /// By process: its rank, and whether it has ended.
    processes: Vec<(usize, bool)>,
}

impl Collectives {
    pub fn on_process_started(&mut self, rank: usize) {
        self.processes.push((rank, false));
    }

    pub fn on_process_ended(&mut self, process: ProcessNumber) {
        self.processes[process].1 = true;
    }

    pub fn enter(&mut self, cx: &mut Context<'_>, process: ProcessNumber, request: &Request) {
        self.progress.entry((request.id, process)).or_default().entered += 1;
        wake_peers(cx, request);
    }

    pub fn leave(&mut self, cx: &mut Context<'_>, process: ProcessNumber, request: &Request) {
        self.progress.entry((request.id, process)).or_default().has_left = true;
        wake_peers(cx, request);
    }

    /// Of the collective that this process has entered last.
    pub fn verdict(&self, process: ProcessNumber, request: &Request) -> Verdict {
        let progress_of = |member| self.progress.get(&(request.id, member)).copied().unwrap_or_default();
        let mut verdict = Verdict::Passed;
        for &peer in &request.peers {
            let (progress, (rank, has_ended)) = (progress_of(peer), self.processes[peer]);
            if progress.entered < progress_of(process).entered {
                if progress.has_left || has_ended {
                    return Verdict::Failed(rank);
                }
                if matches!(verdict, Verdict::Passed) {
                    verdict = Verdict::Waiting { process: peer, rank };
                }
            }
        }
        verdict
    }
}

fn wake_peers(cx: &mut Context<'_>, request: &Request) {
    for &peer in &request.peers {
        cx.within(LATENCY, Event::Process(peer, ProcessEvent::Step(request.id)));
    }
}
