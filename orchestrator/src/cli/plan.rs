//! `rankwise plan`.

use std::path::PathBuf;

use rankwise_core::placement::{Supply, environment, place};
use rankwise_node::probe::StandIn;
use rankwise_proto::env_names::Variables;
use rankwise_proto::error::{Error, Report};
use rankwise_proto::ids::NodeId;
use rankwise_proto::resources::{
    Demand, Device, Inventory, MAX_RANKS, Placed, PlacementRequest, Ranks, Strategy,
};
use serde::{Serialize, Serializer};

use super::output::{print, print_json};
use super::table;
use crate::config::Config;

#[derive(clap::Args)]
pub(super) struct Options {
    /// A YAML or JSON file with `device_groups`
    config: PathBuf,
    /// How many nodes there are [default: as many as the config needs]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    nodes: Option<u32>,
    /// Each node's devices, like `gpu:8` [default: RANKWISE_DEVICES, or what the config needs]
    #[arg(long)]
    devices: Option<StandIn>,
    /// Print JSON, with each rank's variables
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    group: &'a str,
    rank: usize,
    node: u64,
    devices: Vec<String>,
    env: Variables,
}

/// Written row by row, since a million ranks' variables would not fit in memory.
struct Rows<'a> {
    config: &'a Config,
    placed: &'a [Placed],
    inventory: &'a Inventory,
}

impl<'a> Rows<'a> {
    fn iter(&self) -> impl Iterator<Item = (Device, Row<'a>)> + use<'a> {
        let Self { config, placed, inventory } = *self;
        config.groups.iter().zip(placed).flat_map(move |(group, placed)| {
            environment::setups(
                config.experiment.as_deref(),
                &config.env,
                group,
                &placed.placements,
                move |_| inventory,
                |_| true,
            )
            .map(|setup| {
                let row = Row {
                    group: group.name(),
                    rank: setup.position.rank,
                    node: setup.node.0,
                    devices: setup.devices,
                    env: setup.env,
                };
                (group.demand.device, row)
            })
        })
    }
}

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|(_, row)| row))
    }
}

/// How many devices of a kind the groups span, if they all stand in one line.
fn span(groups: &[Demand], kind: Device) -> usize {
    let own = || groups.iter().filter(|group| group.device == kind && group.colocate_with.is_none());
    let mut next = 0;
    let mut end = 0;
    for group in own().filter(|group| group.takes_slots()) {
        next = match &group.ranks {
            Ranks::Slots(slots) => slots.iter().max().map_or(next, |last| last + 1),
            Ranks::Count(_) => next + group.device_count(),
        };
        end = end.max(next);
    }
    end + own().filter(|group| !group.takes_slots()).map(Demand::device_count).sum::<usize>()
}

/// The least number from `low` to `high` for which `works` holds, or else `high`.
fn least(mut low: usize, mut high: usize, works: impl Fn(usize) -> bool) -> usize {
    let mut step = 0;
    while low < high {
        let guess = (low + step).min(low.midpoint(high));
        if works(guess) {
            high = guess
        } else {
            low = guess + 1
        }
        step = 2 * step + 1;
    }
    high
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let config = Config::load(&options.config)?;
    config.settings()?;
    let request = PlacementRequest {
        nproc_per_node: config.nproc_per_node,
        groups: config.groups.iter().map(|group| group.demand.clone()).collect(),
    };
    let attempt = |nodes: usize, inventory: &Inventory| {
        let names: Vec<String> = (0..nodes).map(|node| node.to_string()).collect();
        place(
            &request,
            names.iter().zip(0..).map(|(name, node)| Supply::idle(NodeId(node), name, inventory)).collect(),
            &[],
        )
    };
    let spread = request.groups.iter().filter(|group| group.strategy == Some(Strategy::StrictSpread));
    let fewest = spread.map(Demand::world_size).max().unwrap_or(1);
    let spans = [Device::Gpu, Device::Npu].map(|kind| span(&request.groups, kind));
    let up_to = |count: usize| {
        let [gpus, npus] = spans.map(|span| if span == 0 { 0 } else { count });
        Inventory::imagined(StandIn { gpus, npus }.unmasked())
    };
    let given = options.nodes.map(|nodes| nodes as usize);
    let inventory = match (
        options.devices.map_or_else(StandIn::from_environment, |devices| Ok(Some(devices)))?,
        config.nproc_per_node,
    ) {
        (Some(devices), _) => Inventory::imagined(devices.under_inherited_masks()),
        (None, Some(per_node)) => up_to(per_node),
        (None, None) => {
            let nodes = given.unwrap_or(fewest);
            let widest = spans[0].max(spans[1]);
            up_to(least(widest.div_ceil(nodes), widest, |count| attempt(nodes, &up_to(count)).is_ok()))
        }
    };
    let nodes = given.unwrap_or_else(|| {
        let per_node = |kind| inventory.ids(kind).len().min(config.nproc_per_node.unwrap_or(usize::MAX));
        let needed = |(kind, span): (Device, usize)| {
            if per_node(kind) == 0 { 1 } else { span.div_ceil(per_node(kind)) }
        };
        let low = [Device::Gpu, Device::Npu].into_iter().zip(spans).map(needed).fold(fewest, usize::max);
        // Gaps can at most double the nodes. If more do not help either, the refusal is for the fewest.
        let found = least(low, 2 * low + request.groups.len(), |nodes| attempt(nodes, &inventory).is_ok());
        if found == low || attempt(found, &inventory).is_ok() { found } else { low }
    });
    let placed = attempt(nodes, &inventory).map_err(Report::from)?;
    let ranks = Rows { config: &config, placed: &placed, inventory: &inventory };
    if options.json {
        #[derive(Serialize)]
        struct Plan<'a> {
            ranks: Rows<'a>,
        }
        return print_json(&Plan { ranks });
    }
    let cells = |(kind, row): (Device, Row<'_>)| {
        let devices = format!("{kind} {}", row.devices.join(","));
        [row.group.to_owned(), row.rank.to_string(), row.node.to_string(), devices]
    };
    print(|out| table::write(out, ["GROUP", "RANK", "NODE", "DEVICES"], ranks.iter().map(cells)))
}
