//! Each process: what it was started as, and what it must wait for before it serves.

use rankwise_proto::ids::ObjectId;

pub struct ProcessRecord {
    pub rank: usize,
    /// As it was told at its start.
    pub world_size: usize,
    /// The group has begun to end it. After a signal, that holds only once the loss is recorded.
    pub is_given_up: bool,
    /// The objects that were built again in it, and whose hooks have yet to end.
    pub awaited_hooks: Vec<ObjectId>,
}
