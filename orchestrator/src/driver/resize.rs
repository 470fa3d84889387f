//! Changes a device group's size: its reservation around what its state machine does.

use std::sync::Arc;

use rankwise_node::os::limits;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::RankPlacement;

use super::checkpoint::obstacle;
use super::device_group::DeviceGroup;
use super::job::Job;

/// Call it on the control runtime.
pub(crate) async fn resize(job: &Job, name: &str, ranks: usize) -> Result<(), Error> {
    let services = job.services();
    let _resizing = services.resizing.lock().await;
    let group = job.group_named(name)?;
    let from = group.world_size();
    check(job, &group, ranks).map_err(|problem| {
        Report::new(ErrorKind::Config, format!("it cannot have {ranks} ranks: {problem}")).in_group(name)
    })?;
    if ranks == from {
        return Ok(());
    }
    let work = async {
        if ranks > from {
            services.agents.forget_failed_dials();
            reserve(&group, ranks).await?;
            limits::make_room_for_ranks(services.ranks_by_node().values().sum());
        }
        // Only now, so that a wait for devices holds up no checkpoint.
        let own = format!("the resize of `{name}` to {ranks} ranks");
        let resized = async {
            let _turn = services.state_changes.take(&own).await;
            group.shared.resize(ranks).await
        };
        let resized = services
            .warn_while(resized, |waited| format!("{own} has taken {waited} so far{}", obstacle(job, &own)));
        let Err(report) = resized.await else { return Ok(()) };
        let outcome = match group.shared.with_state(|state| state.check_none_lost()) {
            Ok(()) => format!("the group keeps its {from} ranks"),
            Err(loss) => format!("the group is lost at its old size too: {}", loss.message),
        };
        let group_name = report.group.clone().or_else(|| Some(name.to_owned()));
        Err(group.explain(Report { group: group_name, ..report.note(outcome) }).await)
    };
    let result = work.await;
    let is_there = job.group_named(name).is_ok_and(|now| Arc::ptr_eq(&now, &group));
    if is_there && services.placements(name).len() > group.world_size() {
        return result.and(reserve(&group, group.world_size()).await);
    }
    result
}

fn check(job: &Job, group: &DeviceGroup, ranks: usize) -> Result<(), String> {
    if ranks == 0 {
        return Err("use `remove_group`".to_owned());
    }
    group.spec.mesh.resized(ranks)?;
    let services = job.services();
    let placements = services.placements(group.spec.name());
    let is_given_up = |shared: &RankPlacement| {
        let has_it = |own: &RankPlacement| {
            own.node == shared.node && own.devices.iter().any(|at| shared.devices.contains(at))
        };
        placements.iter().skip(ranks).any(has_it)
    };
    for guest in job.groups().unwrap_or_default() {
        let name = guest.spec.name();
        if guest.spec.demand.colocate_with.as_deref() == Some(group.spec.name())
            && services.placements(name).iter().any(is_given_up)
        {
            return Err(format!(
                "group `{name}` shares the devices that it would give up; resize that first"
            ));
        }
    }
    Ok(())
}

async fn reserve(group: &DeviceGroup, ranks: usize) -> Result<(), Error> {
    let services = &group.services;
    let (nproc_per_node, unreachable) = (services.config.nproc_per_node, services.agents.unreachable());
    services
        .reserve(Want::Resize { group: group.spec.name().to_owned(), ranks, nproc_per_node, unreachable })
        .await
}
