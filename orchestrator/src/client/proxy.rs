//! One spawn, as another process than its driver knows it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{FunctionId, JobId};
use rankwise_proto::messages::gateway::{Description, HandleId};
use rankwise_proto::schema::{Language, WorkerSchema};
use rankwise_worker::client::{Session, connected_session, own_job, own_session};

/// The jobs that this process has attached to. A connection outlasts its handles, for the `Remote`s and the handles
/// that have come by it.
static ATTACHED: Mutex<BTreeMap<JobId, Arc<Session>>> = Mutex::new(BTreeMap::new());

pub(super) fn attached_session(job: JobId) -> Option<Arc<Session>> {
    ATTACHED.lock().get(&job).cloned()
}

pub(super) fn note_attached(job: JobId, session: &Arc<Session>) {
    let mut attached = ATTACHED.lock();
    attached.retain(|_, earlier| earlier.is_open());
    attached.insert(job, session.clone());
}

enum Access {
    /// This process is one of the job's ranks.
    OwnJob,
    Attached(Arc<Session>),
    /// What its calls fail with.
    None(Box<Report>),
}

pub(crate) struct Proxy {
    pub id: HandleId,
    /// Absent in Python, which takes the functions from the job.
    declared: Option<&'static WorkerSchema>,
    access: Access,
    /// The job's function for each that is declared.
    functions: OnceLock<Result<Vec<FunctionId>, String>>,
}

impl Proxy {
    /// It asks nobody until it is used.
    pub fn new(id: HandleId, declared: Option<&'static WorkerSchema>) -> Self {
        let access = match attached_session(id.job) {
            _ if own_job() == Some(id.job) => Access::OwnJob,
            Some(session) => Access::Attached(session),
            None => {
                let problem = format!(
                    "this handle of `{}` is from a job that has ended, or that this process is no part of; pass one of \
                     this job's, or `attach` to that job here",
                    id.worker
                );
                Access::None(Box::new(Report::new(ErrorKind::Stopped, problem)))
            }
        };
        Self { id, declared, access, functions: OnceLock::new() }
    }

    /// One whose calls all fail with `cause`.
    pub fn failing(id: HandleId, declared: Option<&'static WorkerSchema>, cause: Report) -> Self {
        Self { id, declared, access: Access::None(Box::new(cause)), functions: OnceLock::new() }
    }

    /// It may block, until the driver has connected.
    pub(super) fn session(&self) -> Result<Arc<Session>, Box<Report>> {
        match &self.access {
            Access::OwnJob => own_session(),
            Access::Attached(session) => Ok(session.clone()),
            Access::None(cause) => Err(cause.clone()),
        }
    }

    /// What its callers are written in.
    pub(super) fn language(&self) -> Language {
        if self.declared.is_some() { Language::Rust } else { Language::Python }
    }

    /// As this process has declared it, if it has.
    pub(super) fn function_name(&self, function: FunctionId) -> Option<&str> {
        Some(&self.declared?.function(function)?.name)
    }

    /// For each function that is declared here, the job's. `None` in Python.
    fn functions(&self, description: &Description) -> Result<Option<&[FunctionId]>, Box<Report>> {
        let Some(declared) = self.declared else { return Ok(None) };
        match self.functions.get_or_init(|| description.schema.match_functions(declared)) {
            Ok(functions) => Ok(Some(functions)),
            Err(problem) => {
                Err(Box::new(Report::new(ErrorKind::Config, problem).note("declare it as the job does")))
            }
        }
    }

    /// The job's id for one of this handle's.
    pub(super) fn function_in(
        &self,
        description: &Description,
        own: FunctionId,
    ) -> Result<FunctionId, Box<Report>> {
        Ok(self
            .functions(description)?
            .and_then(|functions| functions.get(usize::from(own.0)).copied())
            .unwrap_or(own))
    }

    /// Blocks while the driver is asked, unless it is known as it is now. It fails if the declaration here differs.
    pub fn describe(&self) -> Result<Arc<Description>, Box<Report>> {
        let description = self.session()?.begin_cutting(&self.id, |_| true)?.description.clone();
        self.functions(&description)?;
        Ok(description)
    }

    /// Whether a call would be sent without waiting for the driver.
    pub fn is_described(&self) -> bool {
        match &self.access {
            Access::OwnJob => connected_session().is_some_and(|session| session.knows(&self.id)),
            Access::Attached(session) => session.knows(&self.id),
            Access::None(_) => true,
        }
    }

    /// As it was when the handle was sent, if the driver cannot be asked.
    pub fn world_size(&self) -> usize {
        let now = self.describe().ok().and_then(|description| Some(description.groups.first()?.world_size));
        now.unwrap_or(self.id.world_size)
    }
}
