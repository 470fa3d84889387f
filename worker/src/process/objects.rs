//! The user's objects in one worker process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::codec::{Decoder, Payload};
use crate::comm::fabric::{Fabric, Sequence};
use crate::context::{Context, Rank, Scope};
use crate::error::ErrorKind;
use crate::failure::{Failure, guard};
use crate::ids::ObjectId;
use crate::lane::Frame;
use crate::protocol::{Action, Reply, Request};
use crate::registry::{Invocation, Object};

struct Built {
    object: Box<dyn Object>,
    scope: Arc<Scope>,
}

impl Built {
    fn destroy(self, fabric: &Fabric) -> Result<Payload, Failure> {
        // First, so that a `Drop` which joins a background thread sees it end.
        self.scope.dropped.store(true, Ordering::Relaxed);
        fabric.end(Sequence::Object(self.scope.object), None);
        guard(|| {
            drop(self.object);
            Ok(Payload::default())
        })
    }
}

pub(super) struct Objects<'a> {
    rank: Arc<Rank>,
    fabric: Arc<Fabric>,
    runtime: &'a tokio::runtime::Runtime,
    built: BTreeMap<ObjectId, Built>,
}

impl<'a> Objects<'a> {
    pub fn new(rank: Arc<Rank>, fabric: Arc<Fabric>, runtime: &'a tokio::runtime::Runtime) -> Self {
        Self { rank, fabric, runtime, built: BTreeMap::new() }
    }

    /// Carries out one request. Whatever user code does, short of ending the process, there is a reply.
    pub fn run(&mut self, Frame { header, payload }: Frame<Request>) -> (Reply, Payload) {
        let call = header.call;
        let limit = self.rank.identity.group.max_message;
        let failure = match self.act(header, &payload) {
            Ok(result) if result.size() <= limit => return (Reply { call, failure: None }, result),
            Ok(result) => Failure::too_large("the result takes", result.size(), limit),
            Err(failure) => failure,
        };
        (Reply { call, failure: Some(Box::new(failure)) }, Payload::default())
    }

    fn act(&mut self, request: Request, arguments: &Payload) -> Result<Payload, Failure> {
        let Request { call, object, action, answer, is_everywhere } = request;
        let runtime = self.runtime;
        let invocation =
            |context| Invocation { context, arguments: Decoder::new(arguments), runtime, answer };
        match action {
            Action::Create { kind, roles } => {
                let unknown =
                    || Failure::new(ErrorKind::Spawn, "this executable has no such worker type".to_owned());
                let construct = kind.constructor().ok_or_else(unknown)?;
                let dropped = AtomicBool::new(false);
                let scope = Arc::new(Scope { rank: self.rank.clone(), object, roles: Some(roles), dropped });
                let made = guard(|| construct(&mut invocation(Context::new(scope.clone(), None, true))))
                    .map_err(|mut failure| {
                        scope.dropped.store(true, Ordering::Relaxed);
                        self.fabric.end(Sequence::Object(object), Some(&mut failure));
                        failure
                    })?;
                self.built.insert(object, Built { object: made, scope });
                Ok(Payload::default())
            }
            Action::Invoke(function) => {
                let missing = || Failure::new(ErrorKind::Stopped, "the object does not exist".to_owned());
                let built = self.built.get_mut(&object).ok_or_else(missing)?;
                let context = Context::new(built.scope.clone(), Some(call), is_everywhere);
                self.fabric.begin(call);
                let mut result = guard(|| built.object.invoke(function, &mut invocation(context)));
                self.fabric.end(Sequence::Call(call), result.as_mut().err());
                result
            }
            Action::Destroy => {
                self.built.remove(&object).map_or(Ok(Payload::default()), |built| built.destroy(&self.fabric))
            }
        }
    }
}

impl Drop for Objects<'_> {
    fn drop(&mut self) {
        // Newest first, as locals are dropped. A panic has been printed, and nobody is left to tell.
        while let Some((_, built)) = self.built.pop_last() {
            let _ = built.destroy(&self.fabric);
        }
    }
}
