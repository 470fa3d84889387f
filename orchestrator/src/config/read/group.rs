//! One device group, and the rules within it.

use rankwise_proto::mesh::REPLICA_AXIS;
use rankwise_proto::resources::{Demand, Device, GroupSpec, Ranks, RanksError, Restart, Roles, parse_size};

use super::value;
use crate::config::mistake::{Mistake, quoted};
use crate::config::settings::{SIZE_FIX, parse_period_or_off};
use crate::config::tree::{MapEntry, Node, Shape};

const KEYS: &[&str] = &[
    "device",
    "ranks",
    "workers",
    "devices_per_rank",
    "cpus_per_rank",
    "memory_per_rank",
    "strategy",
    "labels",
    "colocate_with",
    "visibility",
    "mesh",
    "max_restarts",
    "restart",
    "hang_timeout",
    "env",
    "python",
];

/// A group, and where its keys stand.
pub struct Group<'a> {
    pub spec: GroupSpec,
    key: &'a Node,
    entries: Vec<MapEntry<'a>>,
}

impl Group<'_> {
    /// Blames the value of `key`, or else the group's name.
    pub fn mistake(&self, key: &str, problem: impl Into<String>, fix: impl Into<String>) -> Mistake {
        let blamed =
            self.entries.iter().find(|entry| entry.name == key).map_or(self.key, |entry| entry.value);
        blamed.mistake(problem, fix).in_group(self.spec.name())
    }
}

pub fn read<'a>(group: &MapEntry<'a>) -> Result<Group<'a>, Mistake> {
    let name = value::name("a group's name", group.key)?;
    let entries = value::known_keys(group, KEYS)?;
    let require = |key: &str, example: &str| {
        let missing =
            || group.key.mistake(format!("it has no `{key}`"), format!("add it, like `{key}: {example}`"));
        entries.iter().find(|entry| entry.name == key).ok_or_else(missing)
    };
    let demand = Demand::new(&name, value::word(require("device", "GPU")?)?, ranks(require("ranks", "2")?)?);
    let mut spec = GroupSpec::new(demand, roles(require("workers", "[default]")?)?);

    for entry in &entries {
        let demand = &mut spec.demand;
        match entry.name {
            "devices_per_rank" => demand.devices_per_rank = value::count(entry, 1)?,
            "cpus_per_rank" => demand.cpus_per_rank = value::cores(entry)?,
            "memory_per_rank" => {
                demand.memory_per_rank =
                    parse_size(value::text(entry)?).ok_or_else(|| value::invalid(entry, SIZE_FIX))?;
            }
            "strategy" => demand.strategy = Some(value::word(entry)?),
            "labels" => demand.labels = value::labels(entry)?,
            "colocate_with" => demand.colocate_with = Some(value::name("`colocate_with`", entry.value)?),
            "visibility" => spec.visibility = value::word(entry)?,
            "mesh" => spec.mesh.0 = mesh(entry)?,
            "max_restarts" => spec.max_restarts = value::count(entry, 0)?,
            "restart" => spec.restart = value::word(entry)?,
            "hang_timeout" => {
                spec.hang_timeout =
                    parse_period_or_off(value::text(entry)?).map_err(|fix| value::invalid(entry, fix))?;
            }
            "env" => spec.env = value::variables(entry)?,
            "python" => spec.python = Some(interpreter(entry)?),
            _ => {}
        }
    }
    let group = Group { spec, key: group.key, entries };
    check(&group)?;
    Ok(group)
}

fn ranks(entry: &MapEntry<'_>) -> Result<Ranks, Mistake> {
    let parsed = match &*entry.value.shape {
        Shape::Text(text) => Ranks::parse(text),
        Shape::List(members) => Ranks::parse_slots(members.iter().map(|member| member.text().unwrap_or("?"))),
        _ => Err(RanksError::Unreadable),
    };
    parsed.map_err(|fault| {
        entry.value.mistake(format!("`ranks` is {}, and {fault}", entry.value.describe()), fault.fix())
    })
}

fn roles(entry: &MapEntry<'_>) -> Result<Roles, Mistake> {
    let roles = value::members(entry.value).iter().map(|role| value::name("a role", role));
    let roles = roles.collect::<Result<Vec<_>, _>>()?;
    if let Some(role) = roles.iter().find(|role| role.contains(',')) {
        let fix = format!("for several roles write a list: `workers: [{role}]`");
        return Err(entry.value.mistake(format!("the role {} has a comma", quoted(role)), fix));
    }
    if roles.is_empty() {
        return Err(entry.value.mistake("`workers` names no role", "name one, like `workers: [default]`"));
    }
    Ok(Roles::Listed(roles))
}

fn interpreter(entry: &MapEntry<'_>) -> Result<String, Mistake> {
    let path = Some(value::text(entry)?).filter(|path| !path.is_empty());
    path.map(str::to_owned)
        .ok_or_else(|| value::invalid(entry, "write an interpreter's path, like `/opt/venv/bin/python`"))
}

fn mesh(entry: &MapEntry<'_>) -> Result<Vec<(String, usize)>, Mistake> {
    value::mapping(entry)?
        .iter()
        .map(|axis| Ok((value::name("an axis", axis.key)?, value::count(axis, 1)?)))
        .collect()
}

fn check(group: &Group<'_>) -> Result<(), Mistake> {
    let GroupSpec { demand, mesh, .. } = &group.spec;
    let refuse = |key: &str, problem: &str, fix: &str| Err(group.mistake(key, problem, fix));
    if demand.device == Device::Cpu && demand.devices_per_rank > 0 {
        return refuse("devices_per_rank", "CPU ranks have no devices", "remove it, or use `cpus_per_rank`");
    }
    if let Ranks::Slots(slots) = &demand.ranks {
        if demand.device == Device::Cpu {
            let fix = format!("write a count: `ranks: {}`", slots.len());
            return refuse("ranks", "a list names accelerator slots, and CPU ranks have none", &fix);
        }
        if demand.strategy.is_some() {
            return refuse(
                "strategy",
                "a list of slots fixes the placement",
                "remove `strategy`, or give `ranks` as a count",
            );
        }
        if slots.len() % demand.devices_per_rank != 0 {
            let problem = format!(
                "{} slots do not divide into ranks of {} devices",
                slots.len(),
                demand.devices_per_rank
            );
            return refuse("ranks", &problem, "list `devices_per_rank` slots for each rank");
        }
    }
    if demand.colocate_with.is_some() && (demand.strategy.is_some() || !demand.labels.is_empty()) {
        let fix = "move `strategy` and `labels` to the other group";
        return refuse("colocate_with", "a colocated group goes where the other group is", fix);
    }
    if group.spec.restart == Restart::Replica && !mesh.0.is_empty() && mesh.axis(REPLICA_AXIS).is_err() {
        return refuse(
            "restart",
            "replicas lie along the mesh axis `dp`, and the mesh has none",
            "add it, or write `restart: group`",
        );
    }
    let size = mesh.0.iter().fold(1_usize, |size, (_, axis)| size.saturating_mul(*axis));
    if !mesh.0.is_empty() && size != demand.world_size() {
        let problem = format!("the mesh has {size} places, and the group has {} ranks", demand.world_size());
        return refuse("mesh", &problem, "make the axes multiply to the number of ranks");
    }
    Ok(())
}
