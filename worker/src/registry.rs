//! The worker types of this executable, and the interface through which their glue is run.
#![allow(unsafe_code)] // `linkme` places the list in a linker section.

use std::borrow::Cow;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::WorkerSchema;
use rankwise_transport::payload::Payload;

use crate::invocation::Invocation;

/// Runs a worker type's `new`.
pub type Constructor = fn(&mut Invocation) -> Result<Box<dyn Object>, Failure>;

/// Gives the rank's own schema and constructor for the type that a driver means.
pub type FindType = fn(&WorkerSchema) -> Result<(Cow<'static, WorkerSchema>, Constructor), Failure>;

/// One worker type.
pub struct WorkerType {
    /// Its `occurrence` is set only by [`Self::identified`].
    pub schema: WorkerSchema,
    /// One or more.
    pub roles: &'static [&'static str],
    /// Builds it.
    pub construct: Constructor,
}

/// Every worker type that was linked in.
#[linkme::distributed_slice]
pub static RANKWISE_WORKER_TYPES: [WorkerType];

/// A `concurrent` function that is running.
pub type Started = futures::future::LocalBoxFuture<'static, Result<Payload, Failure>>;

/// A user's object, as the macros present it.
pub trait Object: 'static {
    /// Decodes the arguments, runs the function and encodes its result.
    ///
    /// # Errors
    /// When any of the three fails.
    fn invoke(&mut self, function: FunctionId, call: &mut Invocation) -> Result<Payload, Failure>;

    /// The same for a `concurrent` function.
    fn start(self: std::rc::Rc<Self>, function: FunctionId, call: Invocation) -> Started;
}

fn of_same_name<'a>(all: &'a [WorkerType], schema: &WorkerSchema) -> impl Iterator<Item = &'a WorkerType> {
    all.iter().filter(|worker| worker.schema.module == schema.module && worker.schema.name == schema.name)
}

impl WorkerType {
    /// The schema by which ranks find this type.
    pub fn identified(&self) -> WorkerSchema {
        let earlier =
            of_same_name(&RANKWISE_WORKER_TYPES, &self.schema).take_while(|one| !std::ptr::eq(*one, self));
        WorkerSchema { occurrence: earlier.count(), ..self.schema.clone() }
    }
}

/// A [`FindType`] for the types of this executable.
///
/// # Errors
/// When it lacks the type, or declares it differently.
pub fn find_linked(wanted: &WorkerSchema) -> Result<(Cow<'static, WorkerSchema>, Constructor), Failure> {
    find(&RANKWISE_WORKER_TYPES, wanted).map(|worker| (Cow::Borrowed(&worker.schema), worker.construct))
}

/// The type among `all` that a driver means. Its functions must be the ones that the driver will call.
fn find<'a>(all: &'a [WorkerType], wanted: &WorkerSchema) -> Result<&'a WorkerType, Failure> {
    let refuse = |problem: String| {
        let message = format!("{problem}; build the driver and its workers from the same source");
        Failure::new(ErrorKind::Spawn, message)
    };
    let worker = of_same_name(all, wanted).nth(wanted.occurrence);
    let worker = worker
        .ok_or_else(|| refuse(format!("this rank has no worker `{}::{}`", wanted.module, wanted.name)))?;
    let own = &worker.schema.functions;
    match wanted.functions.iter().enumerate().find(|(id, function)| own.get(*id) != Some(function)) {
        Some((_, function)) => {
            Err(refuse(format!("this rank lacks `{}`, or declares it differently", function.name)))
        }
        None => Ok(worker),
    }
}

#[cfg(test)]
mod tests {
    use rankwise_proto::schema::FunctionSchema;

    use super::*;

    fn worker(module: &'static str, function: FunctionSchema) -> WorkerType {
        let schema = WorkerSchema {
            module: module.into(),
            name: "W".into(),
            occurrence: 0,
            language: rankwise_proto::schema::Language::Rust,
            functions: vec![function].into(),
            snapshot_functions: None,
        };
        WorkerType { schema, roles: &[], construct: |_| unreachable!("nothing is built") }
    }

    #[test]
    fn a_worker_is_found_by_name_wherever_it_was_linked_and_only_with_the_same_functions() {
        let plain = FunctionSchema::plain("W::f");
        let all = ["b", "a", "a"].map(|module| worker(module, plain.clone()));
        let found = |schema: WorkerSchema| match find(&all, &schema) {
            Ok(found) => Ok(all.iter().position(|one| std::ptr::eq(one, found)).unwrap()),
            Err(failure) => Err(failure.message),
        };
        assert_eq!(found(all[1].schema.clone()), Ok(1));
        assert_eq!(found(WorkerSchema { occurrence: 1, ..all[1].schema.clone() }), Ok(2));
        assert!(
            found(worker("c", plain.clone()).schema)
                .unwrap_err()
                .starts_with("this rank has no worker `c::W`")
        );
        let concurrent = worker("a", FunctionSchema { concurrent: Some(2), ..plain.clone() });
        assert!(found(concurrent.schema).unwrap_err().contains("`W::f`, or declares it differently"));
    }
}
