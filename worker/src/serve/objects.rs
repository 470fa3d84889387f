//! The user's objects in one worker process. Whatever their code does, short of ending the process, there is a reply.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Instant;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, FunctionId, ObjectId};
use rankwise_proto::messages::call::{Action, ReplyKind, Request};
use rankwise_proto::messages::peer::Sequence;
use rankwise_proto::messages::span::SpanKind;
use rankwise_proto::schema::{Name, SnapshotFunctions, WorkerSchema};
use rankwise_transport::lane::Frame;
use rankwise_transport::payload::{Decoder, Indirect, Payload};
use rankwise_transport::runtime::block_thread_on;

use super::panics::guard;
use super::state_files;
use crate::context::Context;
use crate::invocation::{Executor, Invocation, to_completion};
use crate::nccl;
use crate::peers::Fabric;
use crate::registry::{FindType, Object};
use crate::remote::bulk;
use crate::running_call::RunningCall;
use crate::scope::{CallScope, DROPPING, ObjectScope, RankScope};
use crate::timeline;

struct Built {
    /// Only concurrent calls have clones.
    object: Rc<dyn Object>,
    schema: Cow<'static, WorkerSchema>,
    scope: Arc<ObjectScope>,
}

impl Built {
    fn destroy(self, fabric: &Fabric) -> Result<Payload, Failure> {
        // First, so that a `Drop` which joins a background thread sees it end.
        self.scope.dropped.store(true, Ordering::Relaxed);
        let id = self.scope.id;
        fabric.end(Sequence::Object(id), None);
        // What the object's own context has in flight may be waiting for ranks that are already in their `Drop`.
        nccl::release(Sequence::Object(id));
        DROPPING.set(Some(id));
        let mut dropped = guard(|| {
            drop(self.object);
            nccl::synchronize(Sequence::Drop(id)).map(|()| Payload::default()).map_err(Failure::passed_on)
        });
        DROPPING.set(None);
        fabric.await_delivery(Sequence::Drop(id));
        fabric.end(Sequence::Drop(id), dropped.as_mut().err());
        nccl::release(Sequence::Drop(id));
        dropped
    }
}

/// A call between its start and its reply.
struct Running {
    call: CallId,
    name: Name,
    start: Instant,
}

impl Running {
    fn end(self, executor: &Executor, kind: SpanKind, mut result: Result<Payload, Failure>) {
        let sequence = Sequence::Call(self.call);
        if result.is_ok() {
            result = nccl::complete(self.call).map_err(Failure::passed_on).and(result);
        }
        // First, so that the other ranks learn of a failure, and abort when this one does.
        executor.fabric.end(sequence, result.as_mut().err());
        nccl::release(sequence);
        if result.is_err() {
            // What it left in an object's context, which outlives it. Its own failure is the one to report.
            let _ = nccl::complete(self.call);
        }
        if timeline::is_on() {
            timeline::record(kind, self.name.into_owned(), String::new(), self.start);
            timeline::flush();
        }
        match result {
            Ok(result) => executor.lane.send(ReplyKind::Done(self.call), &result),
            Err(failure) => {
                executor.lane.send(ReplyKind::Failed(self.call, Box::new(failure)), &Payload::default())
            }
        }
    }
}

fn missing() -> Failure {
    Failure::new(ErrorKind::Stopped, "the object does not exist".to_owned())
}

/// It blocks, so that concurrent calls too begin in their order.
fn fetch_if_indirect(arguments: Payload) -> Result<Payload, Failure> {
    if Indirect::of(&arguments).is_none() {
        return Ok(arguments);
    }
    let fetched = to_completion(bulk::resolve(vec![arguments]), block_thread_on);
    Ok(fetched.map_err(|report| Failure::passed_on((*report).into()))?.swap_remove(0))
}

pub(super) struct Objects {
    rank: Arc<RankScope>,
    executor: Rc<Executor>,
    find_type: FindType,
    built: BTreeMap<ObjectId, Built>,
}

impl Objects {
    pub fn new(rank: Arc<RankScope>, executor: Rc<Executor>, find_type: FindType) -> Self {
        Self { rank, executor, find_type, built: BTreeMap::new() }
    }

    fn begin(&self, request: &Request) -> Running {
        let schema = self.built.get(&request.object).map(|built| &*built.schema);
        let name = match &request.action {
            Action::Create { schema, .. } => Some(schema.constructor_name()),
            Action::Invoke(id) | Action::InvokeConcurrently(id) => {
                schema.map(|schema| schema.function_name(*id))
            }
            Action::Destroy => schema.map(WorkerSchema::drop_name),
            Action::Save { .. } => {
                schema.and_then(|own| Some(own.function_name(own.snapshot_functions?.snapshot)))
            }
            Action::Load => schema.and_then(|own| Some(own.function_name(own.snapshot_functions?.restore))),
            Action::Verify => Some("resume".into()),
            Action::Ping => Some("restart".into()),
        };
        self.rank.world_size.store(request.world_size, Ordering::Relaxed);
        let running = Running { call: request.call, name: name.unwrap_or_default(), start: Instant::now() };
        self.executor.fabric.begin(request.call, running.name.clone(), request.epoch, running.start);
        running
    }

    fn invocation(&self, request: &Request, arguments: Payload, scope: CallScope) -> Invocation {
        Invocation {
            call: request.call,
            context: Context(scope),
            arguments: Decoder::new(arguments),
            executor: self.executor.clone(),
            answer: request.answer,
            client: request.client,
            is_saving: matches!(request.action, Action::Save { .. }),
            snapshot_functions: None,
        }
    }

    fn call_of(&self, request: &Request, arguments: Payload) -> Result<Invocation, Failure> {
        let built = self.built.get(&request.object).ok_or_else(missing)?;
        let arguments = if request.client.is_some() { fetch_if_indirect(arguments)? } else { arguments };
        let scope = CallScope::new(built.scope.clone(), Some(request.call), request.collective_scope);
        let snapshot_functions = built.schema.snapshot_functions;
        Ok(Invocation { snapshot_functions, ..self.invocation(request, arguments, scope) })
    }

    fn invoke(
        &mut self,
        request: &Request,
        function: FunctionId,
        arguments: Payload,
    ) -> Result<Payload, Failure> {
        let mut call = self.call_of(request, arguments)?;
        let object = self.built.get_mut(&request.object).and_then(|built| Rc::get_mut(&mut built.object));
        guard(|| object.ok_or_else(missing)?.invoke(function, &mut call))
    }

    fn snapshot_functions(&self, request: &Request) -> Result<SnapshotFunctions, Failure> {
        self.built.get(&request.object).and_then(|built| built.schema.snapshot_functions).ok_or_else(missing)
    }

    /// Carries out an exclusive request.
    pub fn run(&mut self, Frame { header: request, payload }: Frame<Request>) {
        let running = self.begin(&request);
        let result = RunningCall::of(&request).run(|| match &request.action {
            Action::Create { schema, roles } => self.create(&request, schema, roles, payload),
            &(Action::Invoke(function) | Action::InvokeConcurrently(function)) => {
                self.invoke(&request, function, payload)
            }
            Action::Save { prefix } => {
                let SnapshotFunctions { snapshot, layout, .. } = self.snapshot_functions(&request)?;
                let state = self.invoke(&request, snapshot, payload)?;
                let rank = self.rank.identity.position.rank;
                if request.answer { state_files::save(state, layout, prefix, rank) } else { Ok(state) }
            }
            Action::Load => {
                let SnapshotFunctions { restore, layout, .. } = self.snapshot_functions(&request)?;
                self.invoke(&request, restore, state_files::load(payload, layout)?)
            }
            Action::Verify => state_files::verify(&payload),
            Action::Ping => Ok(Payload::default()),
            Action::Destroy => self
                .built
                .remove(&request.object)
                .map_or(Ok(Payload::default()), |built| built.destroy(&self.executor.fabric)),
        });
        running.end(&self.executor, SpanKind::Call, result);
    }

    /// Begins a concurrent request.
    pub fn start(
        &self,
        Frame { header: request, payload }: Frame<Request>,
    ) -> impl Future<Output = ()> + use<> {
        let (running, executor) = (self.begin(&request), self.executor.clone());
        let function = self.call_of(&request, payload).and_then(|call| {
            match (&request.action, self.built.get(&request.object)) {
                (Action::InvokeConcurrently(function), Some(built)) => {
                    Ok(built.object.clone().start(*function, call))
                }
                _ => Err(missing()),
            }
        });
        let on_thread = RunningCall::of(&request);
        async move {
            let result = match function {
                Ok(mut function) => {
                    let mut step = |cx: &mut std::task::Context<'_>| {
                        on_thread.run(|| guard(|| Ok(function.as_mut().poll(cx))))
                    };
                    std::future::poll_fn(|cx| step(cx).unwrap_or_else(|panic| Poll::Ready(Err(panic)))).await
                }
                Err(failure) => Err(failure),
            };
            running.end(&executor, SpanKind::Concurrent, result);
        }
    }

    fn create(
        &mut self,
        request: &Request,
        schema: &WorkerSchema,
        roles: &[String],
        arguments: Payload,
    ) -> Result<Payload, Failure> {
        let (schema, construct) = (self.find_type)(schema)?;
        let object = request.object;
        let scope = Arc::new(ObjectScope {
            rank: self.rank.clone(),
            id: object,
            roles: Some(roles.to_vec()),
            dropped: AtomicBool::new(false),
        });
        let mut call = self.invocation(
            request,
            arguments,
            CallScope::new(scope.clone(), None, request.collective_scope),
        );
        let made = guard(|| construct(&mut call)).map_err(|mut failure| {
            scope.dropped.store(true, Ordering::Relaxed);
            self.executor.fabric.end(Sequence::Object(object), Some(&mut failure));
            nccl::release(Sequence::Object(object));
            failure
        })?;
        self.built.insert(object, Built { object: made.into(), schema, scope });
        timeline::trace_unless_the_user_does();
        Ok(Payload::default())
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        // Newest first, as locals are dropped. A panic has been printed, and nobody is left to tell.
        while let Some((_, built)) = self.built.pop_last() {
            let _ = built.destroy(&self.executor.fabric);
        }
    }
}
