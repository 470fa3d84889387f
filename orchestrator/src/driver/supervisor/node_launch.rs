//! One replica's ranks on one node, which its agent starts and stops together.

use std::sync::Arc;

use rankwise_core::group::Reach;
use rankwise_proto::error::{ErrorKind, RankLocation, Report, list_of};
use rankwise_proto::exit_cause::{ExitCause, signal_name};
use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::agent::{Answer, Ask, LeaveCause, RankEnded};

use crate::driver::agent_link::AgentLink;

/// The result of one step of a start.
pub(super) type LaunchResult<T> = Result<T, Box<Report>>;

/// The end of a rank, or of all contact with it.
pub(super) struct RankLoss {
    pub replica: usize,
    pub cause: Report,
    pub reach: Reach,
    /// How its process ended, if that is known.
    pub exit_cause: Option<ExitCause>,
    /// The signal, if the rank is still there and has only been asked to end.
    pub signal: Option<i32>,
    /// Whether a process is known not to have ended in order.
    pub is_crash: bool,
}

/// May be called under the group's lock.
pub(super) type OnLoss = Arc<dyn Fn(RankLoss) + Send + Sync>;

#[derive(Clone)]
pub(super) struct NodeLaunch {
    pub id: LaunchId,
    pub group: String,
    /// Always 0 where the group is restarted whole.
    pub replica: usize,
    pub restart_count: usize,
    pub agent: Arc<AgentLink>,
    /// Ascending, and at least one.
    pub ranks: Vec<usize>,
}

impl NodeLaunch {
    /// Names its first rank and its node.
    pub fn blame(&self, message: String) -> Report {
        let mut report =
            Report::new(ErrorKind::WorkerLost, message).in_group(&self.group).on_rank(self.ranks[0]);
        report.place = Some(RankLocation { node: self.agent.contact.name.clone(), pid: None, log: None });
        if self.ranks.len() > 1 {
            report.notes.push(format!("that node has {}", list_of("rank", self.ranks.iter().copied())));
        }
        report
    }

    /// `why` is what the agent did.
    pub fn node_lost(&self, why: &str) -> Report {
        self.blame(match self.agent.head_loss() {
            Some(cause) => format!("was lost with its cluster: {cause}"),
            None => format!("was lost with node {}, whose agent {why}", self.agent.contact.name),
        })
    }

    /// For a fault of the whole node.
    pub fn node_loss(&self, cause: Report) -> RankLoss {
        self.loss_with_node(&self.agent, cause)
    }

    /// For a fault of that agent's node: its own, or one that its calls go through.
    pub fn loss_with_node(&self, agent: &AgentLink, cause: Report) -> RankLoss {
        let reach = if agent.head_loss().is_some() { Reach::Cluster } else { Reach::Node(agent.contact.id) };
        RankLoss { reach, ..self.loss(cause) }
    }

    pub fn node_leaving(&self, LeaveCause { signal, is_of_head }: LeaveCause) -> RankLoss {
        let who =
            if is_of_head { "the head".to_owned() } else { format!("node {}", self.agent.contact.name) };
        let cause = self.blame(format!("was stopped, because {who} got {}", signal_name(signal)));
        RankLoss { signal: Some(signal), ..self.node_loss(cause) }
    }

    /// A scheduler signals all ranks of a node at once, so that counts as one fault.
    pub fn rank_signalled(&self, rank: usize, signal: i32) -> RankLoss {
        let cause = Report {
            notes: Vec::new(),
            ..self.blame(format!("was stopped, because it got {}", signal_name(signal)))
        };
        RankLoss { signal: Some(signal), ..self.node_loss(cause.on_rank(rank)) }
    }

    pub fn loss(&self, cause: Report) -> RankLoss {
        RankLoss {
            replica: self.replica,
            cause,
            reach: Reach::Rank,
            exit_cause: None,
            signal: None,
            is_crash: false,
        }
    }

    pub fn rank_ended(
        &self,
        RankEnded { rank, exit_cause, place, output, gpu_errors }: RankEnded,
    ) -> RankLoss {
        let kind = if exit_cause == ExitCause::Overdue { ErrorKind::Stopped } else { ErrorKind::WorkerLost };
        let mut message = exit_cause.to_string();
        if !gpu_errors.is_empty() {
            message += &format!(", after {}", gpu_errors.join(", and "));
        }
        let report = Report::new(kind, message).in_group(&self.group).on_rank(rank);
        RankLoss {
            exit_cause: Some(exit_cause),
            is_crash: !matches!(exit_cause, ExitCause::Exited(0) | ExitCause::Overdue),
            ..self.loss(Report { place: Some(place), output, ..report })
        }
    }

    /// Sends now. The error says what the node did.
    pub fn ask(&self, ask: Ask) -> impl Future<Output = Result<Answer, String>> + Send + use<> {
        self.agent.ask(self.id, ask)
    }

    /// `expected` picks the answer out.
    pub async fn request<T>(&self, ask: Ask, expected: fn(Answer) -> Option<T>) -> LaunchResult<T> {
        let failure = match self.ask(ask).await {
            Err(why) => self.node_lost(&why),
            Ok(Answer::Refused(why)) => self.blame(why),
            Ok(Answer::NotStarted(rank, why)) => self.blame(why).on_rank(rank),
            Ok(answer) => match expected(answer) {
                Some(value) => return Ok(value),
                None => self.node_lost("gave an answer that makes no sense"),
            },
        };
        Err(Box::new(failure))
    }
}
