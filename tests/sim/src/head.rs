//! The real ledger, beside a record of its own of who was given which device.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_core::ledger::{Decision, Ledger, Node};
use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{
    Accelerators, Demand, Device, Hardware, Health, Inventory, Placed, PlacementRequest, RankPlacement, Ranks,
};

use crate::check::{check, violation};
use crate::context::{Context, millis, time_of};
use crate::event::{Event, HeadEvent};
use crate::tally::Section;

/// A job's claim on one GPU.
struct Holder {
    job: JobId,
    /// The group and its rank. `None` once that has moved away, though its process may still be there.
    rank: Option<(String, usize)>,
}

struct Question {
    job: JobId,
    deadline: Duration,
    /// For a move, the nodes that the job cannot reach.
    unreachable: Option<Vec<NodeId>>,
    /// For a resize, the same.
    resize: Option<Vec<NodeId>>,
}

pub struct Head {
    ledger: Ledger,
    gpus_per_node: usize,
    nodes: BTreeSet<NodeId>,
    holders: BTreeMap<(NodeId, usize), Holder>,
    /// By request id.
    questions: BTreeMap<u64, Question>,
    last_request: u64,
    /// Of each group, as it was last granted.
    placements: BTreeMap<(JobId, String), Vec<RankPlacement>>,
}

pub fn want_groups(groups: Vec<Demand>) -> Want {
    Want::Groups(PlacementRequest { nproc_per_node: None, groups })
}

impl Head {
    pub fn new(node_count: usize, gpus_per_node: usize) -> Self {
        Self {
            ledger: Ledger::new(node_count, true),
            gpus_per_node,
            nodes: BTreeSet::new(),
            holders: BTreeMap::new(),
            questions: BTreeMap::new(),
            last_request: 0,
            placements: BTreeMap::new(),
        }
    }

    pub fn add_node(&mut self, cx: &mut Context<'_>, id: NodeId) {
        let gpus = Accelerators::numbered(vec![Hardware::Unknown; self.gpus_per_node], String::new());
        self.ledger.add_node(Node {
            id,
            name: format!("n{}", id.0),
            node_rank: Some(id.0 as usize),
            inventory: Inventory::imagined((gpus, Accelerators::default())),
            health: Health::default(),
        });
        self.nodes.insert(id);
        self.decide(cx);
    }

    /// [`Event::Answer`] or [`Event::Resized`] follows, unless the job is closed first.
    pub fn ask(&mut self, cx: &mut Context<'_>, job: JobId, want: Want, timeout: Duration) {
        self.last_request += 1;
        let unreachable =
            if let Want::Move { unreachable, .. } = &want { Some(unreachable.clone()) } else { None };
        let resize =
            if let Want::Resize { unreachable, .. } = &want { Some(unreachable.clone()) } else { None };
        self.questions
            .insert(self.last_request, Question { job, deadline: cx.now() + timeout, unreachable, resize });
        self.ledger.open(job, format!("job {}", job.0));
        self.ledger.ask(job, RequestId(self.last_request), want, timeout, cx.instant());
        self.decide(cx);
    }

    pub fn release(&mut self, cx: &mut Context<'_>, job: JobId, group: &str) {
        self.ledger.release(job, group);
        let is_of_group = |holder: &Holder| holder.rank.as_ref().is_some_and(|(name, _)| name == group);
        self.holders.retain(|_, holder| holder.job != job || !is_of_group(holder));
        self.decide(cx);
    }

    /// The job keeps its devices on each node until that has ended its processes.
    pub fn close(&mut self, cx: &mut Context<'_>, job: JobId) {
        self.questions.retain(|_, question| question.job != job);
        for node in self.ledger.close(job) {
            cx.within(millis(1500), Event::Head(HeadEvent::Vacated(job, node)));
        }
        self.decide(cx);
    }

    pub fn handle(&mut self, cx: &mut Context<'_>, event: HeadEvent) {
        match event {
            HeadEvent::NodeLost(lost) => {
                self.ledger.remove_node(lost);
                self.nodes.remove(&lost);
                self.holders.retain(|&(node, _), _| node != lost);
            }
            HeadEvent::Vacated(job, vacated) => {
                self.ledger.vacated(job, vacated);
                self.holders.retain(|&(node, _), holder| (holder.job, node) != (job, vacated));
            }
        }
        self.decide(cx);
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.ledger.next_deadline().map(time_of)
    }

    pub fn decide(&mut self, cx: &mut Context<'_>) {
        for decision in self.ledger.decide(cx.instant()) {
            let Decision::Answer(job, RequestId(id), answer) = decision else {
                cx.count(Section::Reached, "wait for devices");
                continue;
            };
            let Some(question) = self.questions.remove(&id) else {
                violation!(Devices, "request {id} of {job:?} is answered twice, or after the job's end")
            };
            check!(Ends, cx.now() <= question.deadline, "request {id} is answered after its timeout");
            for group in answer.iter().flatten() {
                self.on_granted(cx, &question, group);
            }
            let event =
                if question.resize.is_some() { Event::Resized(answer) } else { Event::Answer(job, answer) };
            cx.after(millis(1), event);
        }
    }

    fn on_granted(&mut self, cx: &mut Context<'_>, question: &Question, group: &Placed) {
        let (job, name) = (question.job, &group.demand.name);
        let is_whole = group.placements.len() == group.demand.world_size();
        check!(Devices, is_whole, "`{name}` of {job:?} gets {:?}", group.placements);
        let unreachable = question.unreachable.as_deref().or(question.resize.as_deref()).unwrap_or_default();
        let before =
            self.placements.insert((job, name.clone()), group.placements.clone()).unwrap_or_default();
        let mut kept = 0;
        if question.resize.is_some() {
            kept = before.len().min(group.placements.len());
            check!(Devices, before[..kept] == group.placements[..kept], "a resize moves ranks of `{name}`");
            let is_gone = |(of, rank): &(String, usize)| of == name && *rank >= kept;
            self.holders.retain(|_, holder| holder.job != job || !holder.rank.as_ref().is_some_and(is_gone));
        }
        for (rank, RankPlacement { node, devices }) in group.placements.iter().enumerate().skip(kept) {
            let is_usable = self.nodes.contains(node) && !unreachable.contains(node);
            check!(Devices, is_usable, "{job:?} is put on the lost {node:?}");
            let (device, rank) = ((*node, devices[0]), Some((name.clone(), rank)));
            let old = self.holders.iter_mut().find(|(_, holder)| holder.job == job && holder.rank == rank);
            if let Some((&old_device, holder)) = old {
                if old_device == device {
                    continue;
                }
                check!(Devices, unreachable.contains(&old_device.0), "{rank:?} is moved off a sound node");
                holder.rank = None;
            }
            if let Some(holder) = self.holders.insert(device, Holder { job, rank }) {
                violation!(Devices, "{device:?} goes to {job:?} while {:?} has it", holder.job);
            }
            if question.unreachable.is_some() {
                cx.count(Section::Reached, "rank moved");
            }
        }
    }

    /// Once all jobs have ended, a new one gets every device at once.
    pub fn check_all_returned(&mut self, cx: &Context<'_>) {
        check!(Devices, self.holders.is_empty(), "a job is not evicted from a node that it has used");
        let jobs = self.ledger.overview(|_| None, &BTreeMap::new()).jobs;
        check!(Devices, jobs.is_empty(), "the ledger still has `{}`", jobs[0].name);
        let gpus = self.nodes.len() * self.gpus_per_node;
        if gpus > 0 {
            let (job, all) = (JobId(u64::MAX), Demand::new("all", Device::Gpu, Ranks::Count(gpus)));
            self.ledger.open(job, "last".to_owned());
            self.ledger.ask(job, RequestId(0), want_groups(vec![all]), Duration::ZERO, cx.instant());
            let is_granted = matches!(self.ledger.decide(cx.instant())[..], [Decision::Answer(_, _, Ok(_))]);
            check!(Devices, is_granted, "not all {gpus} GPUs have come back");
        }
    }

    pub fn check_all_answered(&self) {
        check!(Ends, self.questions.is_empty(), "requests {:?} are never answered", self.questions.keys());
    }
}
