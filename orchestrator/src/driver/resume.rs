//! Takes all of a job's objects back to its latest whole checkpoint.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::{join_all, try_join_all};
use rankwise_core::checkpoint::{PlacedObject, SavedObject};
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::messages::call::Action;
use rankwise_proto::state::StateFile;
use rankwise_transport::payload::file::{self, FileError};
use rankwise_transport::payload::{CodecError, Payload};

use super::checkpoint::{obstacle, snapshot_in, stateful_objects};
use super::device_group::DeviceGroup;
use super::job::Job;
use crate::checkpoints::Checkpoint;

type Objects = [(Arc<DeviceGroup>, PlacedObject)];

/// What the driver has saved in a checkpoint.
pub struct DriverState {
    /// One value.
    pub payload: Payload,
    checkpoint: PathBuf,
}

impl DriverState {
    /// For a value that is not of the type that the program now has.
    pub fn unreadable(&self, cause: &CodecError) -> Error {
        let checkpoint = self.checkpoint.display();
        let problem = format!(
            "the driver's state in {checkpoint} cannot be read: {cause}; resume with the type that was saved"
        );
        Report::new(ErrorKind::Checkpoint, problem).into()
    }
}

enum Failed {
    /// With what is wrong with the checkpoint. No object has been changed.
    Damaged(String),
    Otherwise(Error),
}

impl From<Error> for Failed {
    fn from(failure: Error) -> Self {
        Self::Otherwise(failure)
    }
}

impl From<FileError> for Failed {
    fn from(cause: FileError) -> Self {
        match cause {
            FileError::Damaged(problem) => Self::Damaged(problem),
            FileError::Unreadable(problem) => {
                Self::Otherwise(Report::new(ErrorKind::Checkpoint, problem).into())
            }
        }
    }
}

/// Call it on the control runtime.
pub(crate) async fn resume(job: &Job) -> Result<Option<DriverState>, Error> {
    let services = job.services();
    let work = async {
        let _turn = services.state_changes.take("`resume`").await;
        let groups = job.groups()?;
        let awaits_resume =
            |group: &Arc<DeviceGroup>| group.shared.with_state(|state| !state.awaiting_resume().is_empty());
        // Each further round follows a restart that could not read its checkpoint, and so a loss.
        let state = loop {
            groups.iter().try_for_each(|group| group.prepare_to_resume())?;
            match go_to_latest(job, &stateful_objects(job)?).await {
                Err(_) if groups.iter().any(awaits_resume) => {}
                outcome => break outcome?,
            }
        };
        let is_first = !services.has_resumed.swap(true, Ordering::Relaxed);
        let is_untouched = is_first
            && !groups.iter().any(|group| group.shared.with_state(|state| state.has_been_restarted()));
        if state.is_none() && !is_untouched {
            try_join_all(groups.iter().map(|group| group.start_afresh())).await?;
        }
        // Or the program's next `across` could come before a hook's call, and wait for that hook.
        try_join_all(groups.iter().map(|group| group.finish_resuming())).await?;
        Ok(state)
    };
    services
        .warn_while(work, |waited| format!("`resume` has taken {waited} so far{}", obstacle(job, "`resume`")))
        .await
}

async fn go_to_latest(job: &Job, objects: &Objects) -> Result<Option<DriverState>, Error> {
    let services = job.services();
    let dir = &services.checkpoint_dir;
    let folder = dir.open(services.nodes_with_ranks()).await?.folder.clone();
    let listing = dir
        .on_disk({
            let folder = folder.clone();
            move || folder.list()
        })
        .await?;
    let mut damage = Vec::new();
    for &number in listing.committed.iter().rev() {
        let path = folder.committed(number);
        match go_to(job, objects, path.clone()).await {
            Ok(state) => {
                dir.has_had_checkpoint.store(true, Ordering::Relaxed);
                for problem in damage {
                    services.console.warn(format_args!("{problem}; resuming from {}", path.display()));
                }
                return Ok(Some(state));
            }
            Err(Failed::Damaged(problem)) => {
                dir.damaged.lock().insert(number);
                damage.push(format!("{} is damaged: {problem}", path.display()));
            }
            Err(Failed::Otherwise(failure)) => return Err(failure),
        }
    }
    if damage.is_empty() && !dir.has_had_checkpoint.load(Ordering::Relaxed) {
        return Ok(None);
    }
    if damage.is_empty() {
        damage.push("this job has had one there, and it is gone".to_owned());
    }
    let problem = format!(
        "no checkpoint in {} is whole; bring a copy back, or move them away to start afresh",
        folder.0.display()
    );
    Err(Report { notes: damage, ..Report::new(ErrorKind::Checkpoint, problem) }.into())
}

async fn go_to(job: &Job, objects: &Objects, path: PathBuf) -> Result<DriverState, Failed> {
    let open = move || {
        let checkpoint = Checkpoint::open(&path)?;
        let payload = file::read(&checkpoint.file_of(&checkpoint.manifest.driver))?;
        Ok::<_, FileError>((checkpoint, payload))
    };
    let (checkpoint, payload) = job.services().checkpoint_dir.on_disk(move || Ok(open())).await??;
    let placed: Vec<PlacedObject> = objects.iter().map(|(_, placed)| placed.clone()).collect();
    let saved = checkpoint.manifest.pair(&placed).map_err(|differences| {
        let problem = format!("the program does not fit {}", checkpoint.path.display());
        Error::from(Report { notes: differences, ..Report::new(ErrorKind::Checkpoint, problem) })
    })?;
    let pairs = || objects.iter().zip(&saved);
    let verified = try_join_all(
        pairs().map(|((group, placed), saved)| verify(group, placed, &checkpoint, saved)).collect::<Vec<_>>(),
    );
    let damage = verified.await?.concat();
    if let Some(first) = damage.first() {
        let more = if damage.len() > 1 {
            format!(" (one of {} damaged files)", damage.len())
        } else {
            String::new()
        };
        return Err(Failed::Damaged(format!("{first}{more}")));
    }
    let restores = pairs()
        .map(|((group, placed), saved)| group.restore(placed.object.id, snapshot_in(&checkpoint, saved)));
    let restored: Result<(), Error> = join_all(restores.collect::<Vec<_>>()).await.into_iter().collect();
    restored.map_err(|failure| {
        let mut report =
            Report::from(failure).note(format!("that was in resuming from {}", checkpoint.path.display()));
        // The state is not of the type that the `#[restore]` takes.
        if report.kind == ErrorKind::Argument {
            report.kind = ErrorKind::Checkpoint;
        }
        Error::from(report)
    })?;
    Ok(DriverState { payload, checkpoint: checkpoint.path })
}

/// Has the ranks read an object's files, before any of them restores one. Gives what is wrong with those.
async fn verify(
    group: &DeviceGroup,
    placed: &PlacedObject,
    checkpoint: &Checkpoint,
    saved: &SavedObject,
) -> Result<Vec<String>, Error> {
    let garbled = |cause: CodecError| Error::from(Report::new(ErrorKind::Checkpoint, cause.to_string()));
    let files_of = |rank| {
        let own = saved.states.iter().skip(rank).step_by(placed.ranks);
        Payload::of(&own.map(|state| checkpoint.file_of(state)).collect::<Vec<StateFile>>())
    };
    let files = (0..placed.ranks).map(files_of).collect::<Result<Vec<_>, _>>().map_err(garbled)?;
    let largest = files
        .iter()
        .map(Payload::size)
        .fold(snapshot_in(checkpoint, saved).largest_part(placed.ranks), u64::max);
    let limit = group.services.settings.max_message;
    if largest > limit {
        let Failure { kind, message, .. } =
            Failure::too_large("the names of a rank's files take", largest, limit);
        return Err(Report::new(kind, message).into());
    }
    let call =
        group.shared.with_state(|state| state.own_call(placed.object.id, Action::Verify, "resume", files));
    let answers = group.run(call).await?.results;
    let damage =
        answers.iter().map(|(_, answer)| answer.value::<Vec<String>>()).collect::<Result<Vec<_>, _>>();
    Ok(damage.map_err(garbled)?.concat())
}
