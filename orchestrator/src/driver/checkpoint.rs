//! Writes a checkpoint: every rank its own state, and the driver its value and last the manifest.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures::future::{join, join_all, try_join_all};
use rankwise_core::checkpoint::{Manifest, PlacedObject, SavedObject, SavedState};
use rankwise_core::group::{Completed, Snapshot, Submission, snapshot_call};
use rankwise_proto::error::{Error, ErrorKind, Report, error, list_of};
use rankwise_proto::messages::call::Action;
use rankwise_proto::state::{StateFile, StateLayout};
use rankwise_proto::version::Version;
use rankwise_transport::payload::{CodecError, Payload, shards};

use super::calls::{STATE_CODEC, SharedGroup, Taken};
use super::device_group::DeviceGroup;
use super::job::Job;
use crate::checkpoints::{Checkpoint, Draft};

/// The objects with a `#[snapshot]`, in the order of their spawns, each once for every device group that has it.
pub(super) fn stateful_objects(job: &Job) -> Result<Vec<(Arc<DeviceGroup>, PlacedObject)>, Error> {
    let mut objects = Vec::new();
    for group in job.groups()? {
        let ranks = group.world_size();
        let mesh = group.spec.mesh.resized(ranks).unwrap_or_default();
        for object in group.shared.with_state(|state| state.stateful_objects()) {
            objects.push((group.clone(), PlacedObject { object, ranks, mesh: mesh.clone() }));
        }
    }
    objects.sort_by_key(|(_, placed)| placed.object.id);
    Ok(objects)
}

/// What keeps the change of state that is called `own`, as the end of a warning. It may be empty.
pub(super) fn obstacle(job: &Job, own: &str) -> String {
    if let Some(holder) = job.services().state_changes.holder().filter(|holder| holder != own) {
        return format!("; it waits for {holder}");
    }
    let busy_ranks = |group: &Arc<DeviceGroup>| {
        let backlogs = group.shared.backlogs();
        let busy: Vec<usize> = (0..backlogs.len()).filter(|&rank| backlogs[rank].calls > 0).collect();
        (!busy.is_empty()).then(|| format!("{} of `{}`", list_of("rank", busy), group.spec.name()))
    };
    let busy: Vec<String> = job.groups().unwrap_or_default().iter().filter_map(busy_ranks).collect();
    match busy.is_empty() {
        true => String::new(),
        false => format!(
            "; it comes after earlier calls and open streams, and there are calls on {}",
            busy.join(", and on ")
        ),
    }
}

/// What takes an object's ranks to their states in `checkpoint`.
pub(super) fn snapshot_in(checkpoint: &Checkpoint, object: &SavedObject) -> Snapshot<Payload> {
    let describe = |state: &SavedState| {
        let file =
            Payload::of(&checkpoint.file_of(state)).expect("a file's description can always be encoded");
        match state.items {
            Some(item_count) => shards::shard(item_count, file),
            None => file,
        }
    };
    Snapshot::stored(STATE_CODEC, object.layout, object.states.iter().map(describe).collect())
}

fn saved_state(StateFile { path, size, blake3 }: StateFile, items: Option<usize>) -> SavedState {
    let file = Path::new(&path).file_name().unwrap_or_default().display().to_string();
    SavedState { file, size, blake3, items }
}

fn saved_object(
    PlacedObject { object, ranks, mesh }: &PlacedObject,
    written: &Completed<Payload>,
) -> Result<SavedObject, CodecError> {
    let state_of = |(_, answer): &(usize, Payload)| match object.layout {
        StateLayout::Sharded => {
            let (item_count, file) = shards::open(answer.clone())?;
            Ok(saved_state(file.value()?, Some(item_count)))
        }
        StateLayout::PerRank | StateLayout::Replicated => Ok(saved_state(answer.value()?, None)),
    };
    Ok(SavedObject {
        worker: object.schema.name.to_string(),
        language: object.schema.language,
        roles: object.roles.clone(),
        layout: object.layout,
        ranks: *ranks,
        mesh: mesh.clone(),
        states: written.results.iter().map(state_of).collect::<Result<_, CodecError>>()?,
    })
}

/// Call it on the control runtime.
pub(crate) async fn checkpoint(job: &Job, driver_state: Payload) -> Result<(), Error> {
    if driver_state.handles().next().is_some() {
        let problem =
            "the driver's state has a `Remote`, which ends with the job; fetch it, and save the value";
        return Err(error(ErrorKind::Argument, problem));
    }
    let services = job.services();
    let work = async {
        let _turn = services.state_changes.take("a checkpoint").await;
        let objects = stateful_objects(job)?;
        let dir = &services.checkpoint_dir;
        let locked = dir.open(services.nodes_with_ranks()).await?;
        if !dir.has_had_checkpoint.load(Ordering::Relaxed) {
            let folder = locked.folder.clone();
            if !dir.on_disk(move || folder.list()).await?.committed.is_empty() {
                services.console.warn(format_args!(
                    "{} has an earlier run's checkpoints, and this run's will replace them; to go on from those, call `resume` first",
                    locked.folder.0.display()
                ));
            }
        }
        let draft = dir
            .on_disk({
                let locked = locked.clone();
                move || locked.begin()
            })
            .await?;
        if let Err(failure) = write(job, &objects, &draft, driver_state).await {
            let _ = dir.on_disk(move || draft.discard()).await;
            return Err(failure);
        }
        let (damaged, keep) = (dir.damaged.lock().clone(), services.settings.keep_checkpoints);
        if let Err(failure) = dir.on_disk(move || locked.prune(&damaged, keep)).await {
            services.console.warn(format_args!("an old checkpoint was not removed: {failure}"));
        }
        Ok(())
    };
    services
        .warn_while(work, |waited| {
            format!("a checkpoint has taken {waited} so far{}", obstacle(job, "a checkpoint"))
        })
        .await
}

/// A function that is still running on one object may yet call another, which must not have been saved by then.
async fn await_earlier_calls(objects: &[(Arc<DeviceGroup>, PlacedObject)]) -> Result<(), Error> {
    let mut pings = Vec::new();
    for (group, PlacedObject { object, ranks, .. }) in objects {
        let save = snapshot_call(object.id, &object.schema, *ranks, None);
        pings.extend(save.map(|save| group.run(Submission { action: Action::Ping, ..save })));
    }
    try_join_all(pings).await.map(drop)
}

async fn write(
    job: &Job,
    objects: &[(Arc<DeviceGroup>, PlacedObject)],
    draft: &Draft,
    driver_state: Payload,
) -> Result<(), Error> {
    if objects.len() > 1 && job.services().has_shared_handles.load(Ordering::Relaxed) {
        await_earlier_calls(objects).await?;
    }
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let dir = &job.services().checkpoint_dir;
    let mut saves = Vec::new();
    for (position, (group, PlacedObject { object, ranks, .. })) in objects.iter().enumerate() {
        let call = snapshot_call(object.id, &object.schema, *ranks, Some(draft.prefix(position).into()));
        saves.extend(call.map(|call| group.run(call)));
    }
    let own_save = dir.on_disk({
        let draft = draft.clone();
        move || draft.write_driver_state(&driver_state)
    });
    let (written, driver) = join(join_all(saves), own_save).await;
    let mut taken = Vec::new();
    let mut saved = Vec::new();
    for ((group, placed), written) in objects.iter().zip(written) {
        let completed = written?;
        let unreadable =
            |cause| Report::new(ErrorKind::Checkpoint, format!("a rank's answer cannot be read: {cause}"));
        saved.push(saved_object(placed, &completed).map_err(unreadable)?);
        taken.push(Taken { group: &group.shared, object: placed.object.id, completed });
    }
    let manifest = Manifest {
        time,
        release: Version::ours().release,
        driver: saved_state(driver?, None),
        objects: saved,
    };
    SharedGroup::check_snapshots(&taken).map_err(|report| *report)?;
    let checkpoint = dir
        .on_disk({
            let draft = draft.clone();
            move || draft.commit(manifest)
        })
        .await?;
    dir.has_had_checkpoint.store(true, Ordering::Relaxed);
    let snapshots =
        checkpoint.manifest.objects.iter().map(|object| snapshot_in(&checkpoint, object)).collect();
    SharedGroup::keep_snapshots(&taken, snapshots).map_err(|report| {
        report
            .note(format!("{} was written before that, and `resume` goes to it", checkpoint.path.display()))
            .into()
    })
}
