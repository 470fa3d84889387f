//! Finds the CPUs near each GPU, for torchrun's `--numa-binding`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rankwise_proto::resources::{Accelerators, Hardware};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::nvidia::open_nvml;

/// Which CPUs a rank gets, of those near its GPU.
#[derive(Clone, Copy, Debug)]
pub enum NumaBinding {
    /// All of the NUMA node.
    Node,
    /// All of the socket.
    Socket,
    /// An even share of the NUMA node's cores.
    Exclusive,
    /// Those that share one last-level cache.
    CoreComplex,
}

/// The CPUs for each of the first `ranks` GPUs.
pub fn cpus_near(gpus: &Accelerators, ranks: usize, binding: NumaBinding) -> Result<Vec<Vec<usize>>, String> {
    if ranks > gpus.ids.len() {
        return Err(format!(
            "it needs a GPU for each of {ranks} ranks, and there are {}: {}",
            gpus.ids.len(),
            gpus.explanation()
        ));
    }
    let nvml = open_nvml();
    let folder = |(id, hardware): (&String, &Hardware)| match (hardware, &nvml) {
        (Hardware::Amd(folder), _) => Ok(folder.clone()),
        (Hardware::Nvidia(uuid), Ok(nvml)) => {
            let pci = nvml.device_by_uuid(uuid.as_str()).and_then(|gpu| gpu.pci_info());
            let pci = pci.map_err(|cause| format!("NVML gives no PCI address for GPU {id}: {cause}"))?;
            Ok(PathBuf::from(format!(
                "/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0",
                pci.domain, pci.bus, pci.device
            )))
        }
        _ => Err(format!("it is not known where GPU {id} is")),
    };
    // A machine with one NUMA node says -1.
    let numa_node = |gpu| Ok(read(&folder(gpu)?.join("numa_node"))?.parse().unwrap_or(0));
    let numa_nodes =
        gpus.ids.iter().zip(&gpus.hardware).map(numa_node).collect::<Result<Vec<usize>, String>>()?;
    let topology = Topology { system: Path::new("/sys/devices/system"), allowed: allowed_cpus() };
    (0..ranks).map(|gpu| topology.choose(&numa_nodes, gpu, binding)).collect()
}

/// Those that this thread may run on.
pub fn allowed_cpus() -> BTreeSet<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

fn read(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    Ok(text.trim().to_owned())
}

struct Topology<'a> {
    system: &'a Path,
    allowed: BTreeSet<usize>,
}

impl Topology<'_> {
    fn cpus_of(&self, numa_node: usize) -> Result<Vec<usize>, String> {
        let list = read(&self.system.join(format!("node/node{numa_node}/cpulist")))?;
        let has = |cpu: usize, run: &str| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            first.parse().is_ok_and(|first: usize| first <= cpu)
                && last.parse().is_ok_and(|last: usize| cpu <= last)
        };
        Ok(self.allowed.iter().copied().filter(|&cpu| list.split(',').any(|run| has(cpu, run))).collect())
    }

    fn of_cpu(&self, cpu: usize, file: &str) -> Result<String, String> {
        read(&self.system.join(format!("cpu/cpu{cpu}/{file}")))
    }

    /// The list of the CPUs that share its highest cache of data.
    fn last_cache(&self, cpu: usize) -> Result<String, String> {
        let field = |index: usize, name| self.of_cpu(cpu, &format!("cache/index{index}/{name}"));
        let caches = (0..).map_while(|index| Some((index, field(index, "type").ok()?)));
        let of_data = caches.filter(|(_, kind)| kind != "Instruction").map(|(index, _)| index);
        field(of_data.max_by_key(|&index| field(index, "level").ok()).unwrap_or(0), "shared_cpu_list")
    }

    /// `numa_nodes` has that of each GPU.
    fn choose(&self, numa_nodes: &[usize], gpu: usize, binding: NumaBinding) -> Result<Vec<usize>, String> {
        let numa_node = numa_nodes[gpu];
        let near = self.cpus_of(numa_node)?;
        let Some(&first) = near.first() else {
            return Err(format!("this process may use no CPU of NUMA node {numa_node}, which has GPU {gpu}"));
        };
        let count = |numa_nodes: &[usize]| numa_nodes.iter().filter(|&&other| other == numa_node).count();
        let (place, neighbours) = (count(&numa_nodes[..gpu]), count(numa_nodes));
        Ok(match binding {
            NumaBinding::Node => near,
            NumaBinding::Socket => {
                let sockets = group_by(self.allowed.iter().copied(), |cpu| {
                    self.of_cpu(cpu, "topology/physical_package_id")
                })?;
                sockets.into_iter().find(|cpus| cpus.contains(&first)).unwrap_or(near)
            }
            NumaBinding::Exclusive => {
                let cores = group_by(near, |cpu| self.of_cpu(cpu, "topology/thread_siblings_list"))?;
                if cores.len() < neighbours {
                    return Err(format!(
                        "NUMA node {numa_node} has {neighbours} GPUs, and only {} cores",
                        cores.len()
                    ));
                }
                let start =
                    |place: usize| place * (cores.len() / neighbours) + place.min(cores.len() % neighbours);
                cores[start(place)..start(place + 1)].concat()
            }
            NumaBinding::CoreComplex => {
                let mut complexes = group_by(near, |cpu| self.last_cache(cpu))?;
                complexes.sort_by_key(|cpus| std::cmp::Reverse(cpus.len()));
                complexes.swap_remove(place % complexes.len())
            }
        })
    }
}

/// In the order of their keys' first numbers, which name each group's first CPU, allowed or not.
fn group_by(
    cpus: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> Result<String, String>,
) -> Result<Vec<Vec<usize>>, String> {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    for cpu in cpus {
        groups.entry(key(cpu)?).or_default().push(cpu);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(key, _)| key.split([',', '-']).next().and_then(|first| first.parse::<usize>().ok()));
    Ok(groups.into_iter().map(|(_, cpus)| cpus).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One socket with two NUMA nodes. Each has two caches with two cores each, and core N has CPUs N and N + 8.
    #[test]
    fn each_binding_takes_its_cpus_from_those_that_are_allowed() {
        let system = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = system.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text + "\n").unwrap();
        };
        write("node/node0/cpulist".into(), "0-3,8-11".into());
        write("node/node1/cpulist".into(), "4-7,12-15".into());
        for cpu in 0..16 {
            let (core, complex) = (format!("{},{}", cpu % 8, cpu % 8 + 8), (cpu % 8 / 2).to_string());
            write(format!("cpu/cpu{cpu}/topology/physical_package_id"), "0".into());
            write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), core.clone());
            for (index, (kind, level, shared)) in
                [("Data", "1", core), ("Unified", "3", complex)].into_iter().enumerate()
            {
                for (name, text) in [("type", kind), ("level", level), ("shared_cpu_list", &shared)] {
                    write(format!("cpu/cpu{cpu}/cache/index{index}/{name}"), text.into());
                }
            }
        }
        let topology = Topology { system: system.path(), allowed: (0..16).filter(|&cpu| cpu != 4).collect() };
        let cpus = |gpu, binding| topology.choose(&[0, 1, 1, 1], gpu, binding).unwrap();
        assert_eq!(cpus(1, NumaBinding::Node), [5, 6, 7, 12, 13, 14, 15]);
        assert_eq!(cpus(0, NumaBinding::Socket).len(), 15);
        assert_eq!(
            [1, 2, 3].map(|gpu| cpus(gpu, NumaBinding::Exclusive)),
            [vec![12, 5, 13], vec![6, 14], vec![7, 15]]
        );
        assert_eq!(
            [1, 2].map(|gpu| cpus(gpu, NumaBinding::CoreComplex)),
            [vec![6, 7, 14, 15], vec![5, 12, 13]]
        );
        assert!(topology.choose(&[0; 5], 0, NumaBinding::Exclusive).unwrap_err().contains("only 4 cores"));
    }
}
