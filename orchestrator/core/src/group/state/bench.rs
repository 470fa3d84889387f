//! What the tests of a whole group are built on.

use rankwise_proto::error::ErrorKind;
use rankwise_proto::mesh::Mesh;
use rankwise_proto::state::StateLayout;

use super::super::fixtures::*;
use super::*;

/// A group of two ranks, which answer when they are told to.
pub struct Bench {
    pub group: GroupState<u32>,
    pub start: StartId,
    /// The payloads of the latest call that was sent.
    pub payloads: Vec<u32>,
    /// As the latest start's processes were told it.
    pub started_size: usize,
    pub unanswered: Vec<(usize, CallId)>,
}

impl Bench {
    pub fn serving(max_restarts: usize, by_replica: bool) -> Self {
        Self::with_layout(max_restarts, by_replica, StateLayout::PerRank)
    }

    pub fn with_layout(max_restarts: usize, by_replica: bool, layout: StateLayout) -> Self {
        let group = GroupState::new(
            GroupSettings {
                name: "g".to_owned(),
                world_size: 2,
                mesh: Mesh::default(),
                restarts_replicas: by_replica,
                max_restarts,
                max_message: 1000,
                hang_timeout: Some(Duration::from_secs(1000)),
                shutdown_grace: Duration::from_secs(5),
                straggler_warning: Duration::from_secs(3600),
            },
            CODEC,
        );
        let mut bench =
            Self { group, start: StartId(0), started_size: 0, payloads: Vec::new(), unanswered: Vec::new() };
        let build = bench.group.spawn(millis(0), OBJECT, blueprint_with(layout));
        assert_eq!(bench.actions(), ["start None 0"]);
        assert_eq!(bench.started(), ["send [0, 1]"]);
        bench.answer();
        assert!(bench.group.take_outcome(build).unwrap().is_ok());
        bench
    }

    /// The actions since the last look, in short.
    pub fn actions(&mut self) -> Vec<String> {
        let mut actions = Vec::new();
        while let Some(action) = self.group.next_call_action() {
            match action {
                CallAction::Send { request, parts } => {
                    self.payloads = parts.iter().map(|part| part.payload).collect();
                    self.unanswered.extend(parts.iter().map(|part| (part.rank, request.call)));
                    actions.push(format!("send {:?}", Vec::from_iter(parts.iter().map(|part| part.rank))));
                }
                CallAction::CloseLanes => actions.push("close".to_owned()),
                _ => {}
            }
        }
        while let Some(action) = self.group.next_process_action() {
            match action {
                ProcessAction::Start { start, replica, restart_count, world_size, .. } => {
                    self.started_size = world_size;
                    self.start = start;
                    actions.push(format!("start {replica:?} {restart_count}"));
                }
                ProcessAction::Stop { mode, grace } => actions.push(format!("stop {mode:?} {grace:?}")),
                ProcessAction::StopReplica { replica, .. } => actions.push(format!("stop replica {replica}")),
                ProcessAction::RunHooks { .. } => actions.push("hooks".to_owned()),
                ProcessAction::TraceHang { .. } => actions.push("trace".to_owned()),
                ProcessAction::PauseCutting => actions.push("pause".to_owned()),
                ProcessAction::ResizeEnded(result) => actions.push(format!("resized {}", result.is_ok())),
                ProcessAction::Warn(_) => actions.push("warn".to_owned()),
                _ => {}
            }
        }
        actions
    }

    pub fn tell(&mut self, at: u64, event: GroupEvent) -> Vec<String> {
        self.group.handle(millis(at), event);
        self.actions()
    }

    pub fn started(&mut self) -> Vec<String> {
        self.tell(0, GroupEvent::Started { start: self.start, locations: Vec::new(), is_remote: false })
    }

    pub fn lose(&mut self, rank: usize) -> Vec<String> {
        let replica = self.group.settings.replicas().coordinate(rank);
        self.tell(
            0,
            GroupEvent::Lost { start: self.start, replica, cause: loss_of(rank), reach: Reach::Rank },
        )
    }

    pub fn stopped(&mut self) -> Vec<String> {
        self.tell(0, GroupEvent::Stopped(Ok(Vec::new())))
    }

    pub fn answer(&mut self) -> Vec<String> {
        self.answer_with(0)
    }

    pub fn answer_with(&mut self, result: u32) -> Vec<String> {
        for (rank, call) in std::mem::take(&mut self.unanswered) {
            self.group.handle_rank(millis(0), rank, call, RankEvent::Done(result));
        }
        self.actions()
    }

    /// Up to where the replica's new process has been sent its first call.
    pub fn replace_replica(&mut self, rank: usize) -> Vec<String> {
        let start = self.group.starts.latest_of(rank).unwrap();
        self.tell(0, GroupEvent::Lost { start, replica: rank, cause: loss_of(rank), reach: Reach::Rank });
        self.unanswered.retain(|(of, _)| *of != rank);
        self.tell(0, GroupEvent::ReplicaStopped { start, replica: rank });
        self.tell(1000, GroupEvent::Timeout);
        self.started()
    }

    pub fn error_of(&mut self, call: Submission<u32>) -> Option<ErrorKind> {
        let key = self.group.submit(call);
        self.group.take_outcome(key).map(|outcome| outcome.unwrap_err().kind)
    }
}
