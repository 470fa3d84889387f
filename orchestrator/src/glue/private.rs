//! What the macros' glue and the `rankwise` command need. None of it is stable.

use std::pin::Pin;

use rankwise_proto::program::EntryPoint;
use rankwise_worker::invocation::to_completion;

use crate::boot;

pub use crate::api::handle::{Handle, deserialize_handle, serialize_handle};
pub use crate::batch::arguments::{Arguments, Packer};
pub use crate::batch::columns::{Field, common_count};
#[cfg(feature = "cli")]
pub use crate::cli::main as cli;
pub use crate::driver::supervisor::limit_relays;
pub use crate::glue::checks::{
    Fallible, NO_ROLES, by_default, constructed, has_role, roles_or_default, snapshot_functions,
};
pub use crate::glue::embedded;
pub use crate::glue::probe::{Probe, Whole};
pub use crate::glue::send::{PythonType, call, launch, spawn, spawn_python};
pub use crate::glue::shards::{Shards, shards};
pub use linkme;
pub use rankwise_proto::failure::Failure;
pub use rankwise_proto::ids::FunctionId;
pub use rankwise_proto::schema::{
    ClassDeclaration, FunctionSchema, Language, MethodDeclaration, SnapshotFunctions, Targets, WorkerSchema,
};
pub use rankwise_proto::signature::{FunctionSignature, Parameter};
pub use rankwise_proto::state::StateLayout;
pub use rankwise_transport::payload::Payload;
pub use rankwise_worker::invocation::Invocation;
pub use rankwise_worker::raised::Raised;
pub use rankwise_worker::registry::{Object, RANKWISE_WORKER_TYPES, Started, WorkerType};
pub use rankwise_worker::value::{codec, python_codec};
pub use serde;

/// The `collect` modes.
pub mod collect {
    pub use crate::batch::collect::{all, custom, first, flatten, mean};
}

/// How replies become a result.
pub mod reading {
    pub use crate::api::reading::{items, joined, ranked_items};
}

/// The traits that the glue's method calls resolve through. They have no names here, so they hide none of the user's.
pub mod glue {
    pub use rankwise_worker::raised::{DescribeChain as _, DescribeDebug as _, DescribeDisplay as _};

    pub use crate::glue::checks::NoRolesOnTheStruct as _;
    pub use crate::glue::probe::{
        HasNoSum as _, HasOwnSum as _, IsBatch as _, IsNumeric as _, IsPlain as _, IsSharedBatch as _,
    };
}

/// As `init`, in a test. Children reach it by running that test again.
pub fn init_test(module: &str, function: &str) {
    // The harness names a test by its path without the crate.
    let name =
        module.split_once("::").map_or(function.to_owned(), |(_, module)| format!("{module}::{function}"));
    boot::assume_role(EntryPoint::Test(name));
}

/// Runs an entry point's body.
///
/// # Panics
/// When the process cannot start a runtime, as with `#[tokio::main]`.
pub fn block_on<T>(body: impl Future<Output = T>) -> T {
    to_completion(body, run_on_new_runtime)
}

fn run_on_new_runtime(body: Pin<&mut dyn Future<Output = ()>>) {
    tokio::runtime::Runtime::new().expect("a tokio runtime should start").block_on(body);
}
