//! What the unit tests build their cases from. A payload is a number.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallNumber, ClientCall, ClientId, FunctionId, ObjectId};
use rankwise_proto::messages::call::{Action, ClientNeeds};
use rankwise_proto::schema::{FunctionSchema, Language, SnapshotFunctions, WorkerSchema};
use rankwise_proto::state::StateLayout;

use super::admission::Gate;
use super::objects::Blueprint;
use super::snapshot::StateCodec;
use super::submission::{CallKey, CallKind, Issuer, Part, Submission};
use super::table::CallTable;

pub const OBJECT: ObjectId = ObjectId(1);
pub const OTHER: ObjectId = ObjectId(2);

/// A shard is its number of items, and takes as many bytes.
pub const CODEC: StateCodec<u32> = StateCodec {
    item_count: |shard| *shard as usize,
    of_shards: |items, _| items.len() as u32,
    size: |state| u64::from(*state),
};

pub fn millis(count: u64) -> Instant {
    // There is no other way to get an `Instant`. Only differences from it are used.
    #[allow(clippy::disallowed_methods)]
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    *ORIGIN + Duration::from_millis(count)
}

pub fn seconds(count: u64) -> Instant {
    millis(count * 1000)
}

pub fn call_to(ranks: &[usize]) -> Submission<u32> {
    let parts = Part::for_ranks(ranks.iter().copied(), &7, true);
    Submission::plain(OBJECT, Action::Invoke(FunctionId(0)), "W::f".into(), CallKind::Once, parts, 2)
}

pub fn from_hook(mut call: Submission<u32>) -> Submission<u32> {
    call.scheduling.is_from_hook = true;
    call
}

pub fn from_client(client: u64, number: u64, call: Submission<u32>) -> Submission<u32> {
    let needs = ClientNeeds { language: Language::Rust, fetches_bulk: false };
    Submission { issuer: Issuer::Client(ClientCall(ClientId(client), CallNumber(number)), needs), ..call }
}

pub fn retry_to(ranks: &[usize]) -> Submission<u32> {
    Submission { kind: CallKind::Retry, ..call_to(ranks) }
}

pub fn concurrent_to(ranks: &[usize], function: u16, limit: usize) -> Submission<u32> {
    let mut call = call_to(ranks);
    call.action = Action::InvokeConcurrently(FunctionId(function));
    call.function = "W::concurrent".into();
    call.scheduling.concurrent = Some(limit);
    call
}

pub fn blueprint() -> Blueprint<u32> {
    blueprint_with(StateLayout::PerRank)
}

pub fn blueprint_with(layout: StateLayout) -> Blueprint<u32> {
    let schema = WorkerSchema {
        module: "tests".into(),
        name: "W".into(),
        occurrence: 0,
        language: Language::Rust,
        functions: ["W::f", "W::save", "W::load"].map(FunctionSchema::plain).to_vec().into(),
        snapshot_functions: Some(SnapshotFunctions {
            snapshot: FunctionId(1),
            restore: FunctionId(2),
            layout,
        }),
    };
    Blueprint { schema: Arc::new(schema), roles: Vec::new(), arguments: 1, size: 0 }
}

pub fn failure(message: &str) -> Failure {
    Failure::new(ErrorKind::Method, message.to_owned())
}

pub fn loss_of(rank: usize) -> Report {
    Report::new(ErrorKind::WorkerLost, "died").on_rank(rank)
}

pub(super) fn open_table(world_size: usize) -> CallTable<u32> {
    let mut table = CallTable::new("g", world_size);
    table.admission.gate = Gate::Open;
    table
}

pub(super) fn offer(table: &mut CallTable<u32>, submission: Submission<u32>) -> CallKey {
    let key = table.insert(submission);
    table.offer(key);
    key
}

/// The kind of the call's error, if it has one by now.
pub(super) fn error_of(table: &mut CallTable<u32>, key: CallKey) -> Option<ErrorKind> {
    table.take_outcome(key).map(|(outcome, _)| outcome.unwrap_err().kind)
}
