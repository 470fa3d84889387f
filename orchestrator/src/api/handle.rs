//! How a worker's handle travels: as the name of its spawn, which any process of the job can call through.

use std::sync::Arc;

use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::messages::gateway::HandleId;
use rankwise_proto::schema::WorkerSchema;
use rankwise_transport::payload::stubs;
use serde::{Deserialize, Deserializer, Serializer, de, ser};

use super::group::Group;
use crate::client::Proxy;
use crate::driver::exit::find_job;
use crate::driver::raw_call::Objects;
use crate::driver::spawn::Spawn;

/// What `#[worker]` writes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no worker's handle",
    note = "a handle's name is that of a `#[worker]` followed by `Group`"
)]
pub trait Handle: Sized {
    /// As this program has declared it.
    fn schema() -> &'static WorkerSchema;

    /// Its functions must be those of [`Self::schema`].
    fn of(group: Group) -> Self;
}

/// What stands for it in a value.
pub(crate) fn stub_of(group: &Group) -> Result<Vec<u8>, String> {
    Ok([&stubs::HANDLE[..], &encode_message(&group.handle_id()).map_err(|cause| cause.to_string())?].concat())
}

/// Back in its own driver, it can do all that it could before. Python declares nothing.
pub(crate) fn group_in(stub: &[u8], declared: Option<&'static WorkerSchema>) -> Result<Group, String> {
    let id = stub.strip_prefix(&stubs::HANDLE).and_then(|id| decode_message::<HandleId>(id).ok());
    let id = id.ok_or("it is no worker's handle")?;
    let proxy = match find_job(id.job).map(|job| Spawn::find(&job, &id)) {
        Some(Ok(spawn)) if declared.is_none_or(|declared| declared.functions == spawn.schema.functions) => {
            return Ok(Group(Objects::Own(spawn)));
        }
        Some(Ok(_)) => {
            let wanted = declared.map(|declared| &*declared.name).unwrap_or_default();
            return Err(format!("it is a handle of `{}`, and one of `{wanted}` is declared", id.worker));
        }
        Some(Err(stopped)) => Proxy::failing(id, declared, stopped.into()),
        None => Proxy::new(id, declared),
    };
    Ok(Group(Objects::Proxy(Arc::new(proxy))))
}

/// A handle's `Serialize`.
///
/// # Errors
/// When the serializer fails.
pub fn serialize_handle<S: Serializer>(group: &Group, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(&stub_of(group).map_err(ser::Error::custom)?)
}

/// A handle's `Deserialize`.
///
/// # Errors
/// When the value is no handle.
pub fn deserialize_handle<'de, H: Handle, D: Deserializer<'de>>(deserializer: D) -> Result<H, D::Error> {
    let stub = serde_bytes::ByteBuf::deserialize(deserializer)?;
    group_in(&stub, Some(H::schema())).map(H::of).map_err(de::Error::custom)
}
