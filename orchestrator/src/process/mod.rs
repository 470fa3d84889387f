//! Starting this executable again in another role, and ending processes with all their descendants.

pub(crate) mod keeper;
pub(crate) mod ladder;
pub(crate) mod role;
pub(crate) mod tree;

use rustix::process::{Resource, getrlimit, setrlimit};

/// A rank costs its agent eight descriptors and the driver two, and the usual soft limit is 1024.
pub(crate) fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.max(Some(limit.maximum.unwrap_or(u64::MAX).min(1 << 16)));
    let _ = setrlimit(Resource::Nofile, limit);
}
