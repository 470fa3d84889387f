//! The ledger, for people.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rankwise_proto::ids::{JobId, NodeId};
use rankwise_proto::messages::status::{DeviceView, GroupView, JobDetail, JobView, NodeView, Overview};
use rankwise_proto::resources::{Device, Placed};

use super::accounts::{Ledger, Node};
use crate::placement::Supply;

impl Ledger {
    pub fn overview(
        &self,
        address: impl Fn(NodeId) -> Option<IpAddr>,
        details: &BTreeMap<JobId, JobDetail>,
    ) -> Overview {
        let mut holders = BTreeMap::new();
        for account in self.accounts.values() {
            for Placed { demand, placements, .. } in account.holdings() {
                holders.extend(placements.iter().flat_map(|placement| {
                    placement.devices.iter().map(|&at| ((placement.node, demand.device, at), &account.name))
                }));
            }
        }
        let node = |(supply, Node { inventory, health, .. }): (&Supply<'_>, &Node)| {
            let all = [Device::Gpu, Device::Npu]
                .into_iter()
                .flat_map(|kind| inventory.ids(kind).iter().enumerate().map(move |id| (kind, id)));
            let device = |(kind, (at, id)): (Device, (usize, &String))| DeviceView {
                kind,
                id: id.clone(),
                job: holders.get(&(supply.id, kind, at)).map(|&name| name.clone()),
                usage: health.usage.get(at).filter(|_| kind == Device::Gpu).copied().unwrap_or_default(),
                unwatched: health.unwatched.get(&at).filter(|_| kind == Device::Gpu).cloned(),
                fault: health.faults.get(&at).filter(|_| kind == Device::Gpu).cloned(),
            };
            NodeView {
                name: supply.name.to_owned(),
                address: address(supply.id),
                labels: inventory.labels.clone().unwrap_or_default(),
                devices: all.map(device).collect(),
                left_out: inventory.gpus.left_out.clone(),
                cores: inventory.cores.0 as f64 / 1000.0,
                free_cores: supply.cores.0 as f64 / 1000.0,
                memory: inventory.memory,
                free_memory: supply.memory,
            }
        };
        let group = |placed: &Placed| {
            let used: BTreeSet<NodeId> = placed.placements.iter().map(|placement| placement.node).collect();
            let used = self.nodes.iter().filter(|node| used.contains(&node.id));
            GroupView {
                name: placed.demand.name.clone(),
                ranks: placed.placements.len(),
                nodes: used.map(|node| node.name.clone()).collect(),
            }
        };
        let jobs = self.accounts.iter().map(|(&job, account)| JobView {
            id: job,
            name: account.name.clone(),
            ending: account.vacating.is_some(),
            detail: details.get(&job).cloned(),
            groups: account.groups.iter().map(group).collect(),
            waiting: self
                .queue
                .iter()
                .filter(|waiter| waiter.job == job)
                .map(|waiter| self.missing_nodes().unwrap_or_else(|| waiter.why.clone()))
                .collect(),
        });
        Overview {
            nodes: self.supplies(|_| true).iter().zip(&self.nodes).map(node).collect(),
            jobs: jobs.collect(),
        }
    }
}
