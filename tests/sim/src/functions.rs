//! The simulated worker's functions, and which ranks the manual says a call of each goes to.

use std::borrow::Cow;

use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{FunctionSchema, Language, SnapshotFunctions, Targets, WorkerSchema};
use rankwise_proto::state::StateLayout;

use crate::scenario::Scenario;

pub const SNAPSHOT: FunctionId = FunctionId(0);
pub const RESTORE: FunctionId = FunctionId(1);
/// The functions from here on are the user's to call.
pub const FIRST_CALLABLE: usize = 2;

/// Without a layout, the worker has no `#[snapshot]`.
pub fn schema(language: Language, layout: Option<StateLayout>) -> WorkerSchema {
    let plain = |name, targets| FunctionSchema { targets, ..FunctionSchema::plain(name) };
    let over = |function| FunctionSchema { over: Some(Cow::Borrowed("dp")), ..function };
    let retry = |function| FunctionSchema { retry: true, ..function };
    let skip_empty = |function| FunctionSchema { skip_empty: true, ..function };
    let stream = |function| FunctionSchema { is_stream: true, ..function };
    let concurrent = |limit, function| FunctionSchema { concurrent: Some(limit), ..function };
    let functions = vec![
        plain("snapshot", Targets::All),
        plain("restore", Targets::All),
        plain("all", Targets::All),
        plain("first answers", Targets::FirstAnswers),
        plain("first runs", Targets::FirstRuns),
        plain("any", Targets::AnyRuns),
        plain("balance", Targets::Chunks(None)),
        skip_empty(plain("skip_empty", Targets::All)),
        over(plain("all over", Targets::All)),
        over(plain("any over", Targets::AnyRuns)),
        over(skip_empty(plain("skip_empty over", Targets::All))),
        retry(plain("retry", Targets::All)),
        retry(plain("retry any", Targets::AnyRuns)),
        retry(over(plain("retry balance over", Targets::Chunks(Some(2))))),
        retry(plain("retry balance", Targets::Chunks(Some(2)))),
        concurrent(2, plain("concurrent", Targets::All)),
        concurrent(1, plain("concurrent any", Targets::AnyRuns)),
        concurrent(2000, retry(plain("concurrent retry", Targets::All))),
        stream(plain("stream", Targets::All)),
        stream(plain("stream first answers", Targets::FirstAnswers)),
        stream(over(plain("stream over", Targets::All))),
        stream(concurrent(2, plain("concurrent stream", Targets::All))),
        stream(concurrent(3, over(plain("concurrent stream any over", Targets::AnyRuns)))),
    ];
    WorkerSchema {
        module: "simulated".into(),
        name: "Worker".into(),
        occurrence: 0,
        language,
        functions: functions.into(),
        snapshot_functions: layout.map(|layout| SnapshotFunctions {
            snapshot: SNAPSHOT,
            restore: RESTORE,
            layout,
        }),
    }
}

/// What one rank is to get of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipient {
    pub rank: usize,
    pub piece: usize,
    pub answers: bool,
}

/// A call's options, as far as they choose its ranks.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub targets: Targets,
    pub is_over_dp: bool,
    pub on_rank: Option<usize>,
    /// With `skip_empty`, how many items there are to share out.
    pub items: Option<usize>,
}

impl Routing {
    pub const ALL: Self = Self { targets: Targets::All, is_over_dp: false, on_rank: None, items: None };

    pub fn is_free_to_choose(&self) -> bool {
        self.on_rank.is_none() && matches!(self.targets, Targets::AnyRuns | Targets::Chunks(_))
    }

    pub fn suits_any_size(&self, scenario: &Scenario) -> bool {
        self.is_free_to_choose() && (!self.is_over_dp || scenario.is_dp_outermost())
    }

    /// `chosen` is a rank that got the call, which settles the rest if any replica may take it.
    pub fn recipients(&self, scenario: &Scenario, chosen: usize) -> Vec<Recipient> {
        if let Some(rank) = self.on_rank {
            return vec![Recipient { rank, piece: 0, answers: true }];
        }
        let taker_of = |rank| if self.is_over_dp { scenario.dp_of(rank) } else { rank };
        let mut recipients = Vec::new();
        for rank in 0..scenario.world_size() {
            let taker = taker_of(rank);
            let (runs, piece) = match self.targets {
                Targets::All | Targets::FirstAnswers => {
                    (self.items.is_none_or(|items| taker < items.max(1)), taker)
                }
                Targets::FirstRuns => (taker == 0, 0),
                Targets::AnyRuns | Targets::Chunks(_) => (taker == taker_of(chosen), 0),
            };
            let is_first_of_taker = (0..rank).all(|earlier| taker_of(earlier) != taker);
            let answers = is_first_of_taker && (self.targets != Targets::FirstAnswers || taker == 0);
            if runs {
                recipients.push(Recipient { rank, piece, answers });
            }
        }
        recipients
    }
}
