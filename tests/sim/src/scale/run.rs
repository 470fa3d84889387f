//! The phases of a very large job, and the checks of each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_core::group::{
    Blueprint, CallKey, CallKind, GroupEvent, GroupSettings, Outcome, Part, Scheduling, Submission,
};
use rankwise_proto::error::ErrorKind;
use rankwise_proto::ids::{FunctionId, NodeId, ObjectId};
use rankwise_proto::mesh::{Axis, Mesh};
use rankwise_proto::messages::call::{Action, CollectiveScope};
use rankwise_proto::resources::Restart;
use rankwise_proto::schema::{FunctionSchema, Language, WorkerSchema};

use super::driver::{Driver, RANKS_PER_NODE, Reduces};
use super::network::{Counts, Message, Network, Process};
use super::nodes::Nodes;

const OBJECT: ObjectId = ObjectId(1);

struct Job {
    world_size: usize,
    network: Network,
    driver: Driver,
    nodes: Nodes,
}

impl Job {
    fn deliver_all(&mut self) {
        self.driver.perform_actions(&mut self.network);
        while let Some((from, to, message)) = self.network.receive() {
            match to {
                Process::Driver => self.driver.receive(&mut self.network, from, message),
                Process::Agent(node) => self.nodes.at_agent(&mut self.network, from, node, message),
                Process::Rank(rank) => self.nodes.at_rank(&mut self.network, rank, message),
            }
            self.driver.perform_actions(&mut self.network);
        }
    }

    fn outcome(&mut self, key: CallKey) -> Outcome<Reduces> {
        for _ in 0..100 {
            self.deliver_all();
            if let Some(outcome) = self.driver.group.take_outcome(key) {
                return outcome;
            }
            if !self.nodes.end_holds(&mut self.network) {
                let due = self
                    .driver
                    .group
                    .next_timeout()
                    .expect("a call that has not ended should wait for something");
                self.network.now = self.network.now.max(due);
                self.driver.group.handle(self.network.now, GroupEvent::Timeout);
            }
        }
        panic!("a call never ends")
    }

    fn call_to_all(&self, reduces: Reduces) -> Submission<Reduces> {
        let (action, parts) =
            (Action::Invoke(FunctionId(0)), Part::for_ranks(0..self.world_size, &reduces, true));
        Submission::plain(OBJECT, action, "W::f".into(), CallKind::Once, parts, self.world_size)
    }

    fn call_all(&mut self, reduces: Reduces) {
        let key = self.driver.group.submit(self.call_to_all(reduces));
        assert_eq!(self.outcome(key).expect("the call should succeed").results.len(), self.world_size);
    }

    fn start(&mut self, nodes: impl Iterator<Item = NodeId>) {
        nodes.for_each(|node| self.network.send(Process::Agent(node), Process::Driver, Message::Join));
        self.deliver_all();
        let schema = WorkerSchema {
            module: "scale".into(),
            name: "W".into(),
            occurrence: 0,
            language: Language::Rust,
            functions: vec![FunctionSchema::plain("W::f")].into(),
            snapshot_functions: None,
        };
        let blueprint = Blueprint { schema: Arc::new(schema), roles: Vec::new(), arguments: false, size: 0 };
        let key = self.driver.group.spawn(self.network.now, OBJECT, blueprint);
        self.outcome(key).expect("the spawn should succeed");
    }

    /// Two for each rank are in flight at once, and a third waits its turn.
    fn call_any_concurrently(&mut self) {
        let any = Some(Axis { index: 0, size: self.world_size, stride: 1 });
        let call = Submission {
            action: Action::InvokeConcurrently(FunctionId(0)),
            parts: Part::for_ranks(0..1, &false, true),
            scope: CollectiveScope::Few,
            scheduling: Scheduling { concurrent: Some(2), any, ..Scheduling::default() },
            ..self.call_to_all(false)
        };
        let keys = Vec::from_iter((0..3 * self.world_size).map(|_| self.driver.group.submit(call.clone())));
        assert_eq!(self.driver.group.in_flight_count(), 2 * self.world_size);
        for key in keys {
            self.outcome(key).expect("the call should succeed");
        }
    }

    /// The first call may bring the news of replicas that the failed one did not name.
    fn await_restart(&mut self) {
        let key = self.driver.group.submit(self.call_to_all(false));
        if let Err(report) = self.outcome(key) {
            assert_eq!(report.kind, ErrorKind::Restarted);
            self.call_all(false);
        }
    }

    /// During a call, which fails and names one of the node's ranks. It forwards calls if the whole group restarts.
    fn lose_node(&mut self, restart: Restart) {
        let nodes = self.driver.placements.iter().skip(self.world_size / 2).map(|placement| placement.node);
        let middle = self.driver.placements[self.world_size / 2].node;
        let is_meant = |node: &NodeId| self.driver.forwards(*node) == (restart == Restart::Group);
        let node = nodes.step_by(RANKS_PER_NODE).take(100).find(is_meant).unwrap_or(middle);
        let key = self.driver.group.submit(self.call_to_all(false));
        self.nodes.lose(node);
        self.deliver_all();
        while self.nodes.end_holds(&mut self.network) {
            self.deliver_all();
        }
        self.driver.lose_node(&mut self.network, node);
        let report = self.outcome(key).expect_err("the call should fail");
        let blamed = report.rank.map(|rank| self.driver.placements[rank].node);
        assert_eq!((report.kind, blamed), (ErrorKind::WorkerLost, Some(node)));
    }
}

/// Takes a job of so many ranks, eight to a node, through its phases. `on_phase` gets the name and the counts of each.
///
/// # Panics
/// When a call has a wrong outcome, or none.
pub fn run_at_scale(world_size: usize, restart: Restart, mut on_phase: impl FnMut(&'static str, Counts)) {
    let settings = GroupSettings {
        name: "g".to_owned(),
        world_size,
        mesh: Mesh::default(),
        restarts_replicas: restart == Restart::Replica,
        max_restarts: 1,
        max_message: 1 << 30,
        shutdown_grace: Duration::from_secs(5),
        straggler_warning: Duration::from_secs(60),
        hang_timeout: None,
    };
    // One is a spare.
    let node_count = world_size.div_ceil(RANKS_PER_NODE) + 1;
    let (ids, network) = ((0..node_count as u64).map(NodeId), Network::new(Instant::now()));
    let (driver, nodes) = (Driver::new(settings, node_count, &network), Nodes::new(ids.clone(), world_size));
    let mut job = Job { world_size, network, driver, nodes };
    let mut phase = |name, run: &dyn Fn(&mut Job)| {
        run(&mut job);
        on_phase(name, job.network.take_counts());
    };
    phase("start", &|job| job.start(ids.clone()));
    phase("call to all", &|job| job.call_all(false));
    phase("first all-reduce", &|job| job.call_all(true));
    phase("later all-reduce", &|job| job.call_all(true));
    phase("calls to any", &Job::call_any_concurrently);
    phase("lost node", &|job| job.lose_node(restart));
    phase("restart", &Job::await_restart);
    phase("call after it", &|job| job.call_all(false));
}
