//! What a checkpoint's manifest says, whether a program fits it, and which checkpoints are kept.

use std::collections::BTreeSet;

use rankwise_proto::mesh::Mesh;
use rankwise_proto::schema::Language;
use rankwise_proto::state::StateLayout;
use serde::{Deserialize, Serialize};

use crate::group::{StatefulObject, bound_to_ranks};

/// The version of the format that this release writes. docs/checkpoints.md describes it.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// When it was begun, as in RFC 3339.
    pub time: String,
    /// The release of Rankwise that wrote it.
    pub release: String,
    pub driver: SavedState,
    /// In the order of their spawns. One that has roles in several device groups is here once for each.
    pub objects: Vec<SavedObject>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedObject {
    pub worker: String,
    pub language: Language,
    pub roles: Vec<String>,
    pub layout: StateLayout,
    pub ranks: usize,
    pub mesh: Mesh,
    /// By rank, or the one that is replicated.
    pub states: Vec<SavedState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedState {
    /// Its name in the checkpoint's folder.
    pub file: String,
    pub size: u64,
    pub blake3: String,
    /// Of a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub items: Option<usize>,
}

impl Manifest {
    pub fn states(&self) -> impl Iterator<Item = &SavedState> {
        std::iter::once(&self.driver).chain(self.objects.iter().flat_map(|object| &object.states))
    }

    /// What no release would have written, if it has any such thing.
    pub fn contradiction(&self) -> Option<String> {
        if let Some(state) = self.states().find(|state| state.file.contains(['/', '\0'])) {
            return Some(format!("it names the file {:?}, which is not in its folder", state.file));
        }
        let is_sound = |object: &&SavedObject| {
            let count = if object.layout == StateLayout::Replicated { 1 } else { object.ranks };
            let has_items =
                |state: &SavedState| state.items.is_some() == (object.layout == StateLayout::Sharded);
            object.ranks > 0 && object.states.len() == count && object.states.iter().all(has_items)
        };
        let unsound = self.objects.iter().find(|object| !is_sound(object))?;
        Some(format!("the states of `{}` do not fit its ranks", unsound.worker))
    }

    /// The saved object for each of the program's, which come in the order of their spawns. Else all that differs.
    ///
    /// They are known by their worker's name and their roles. Of several that share both, the first gets the first's.
    pub fn pair(&self, objects: &[PlacedObject]) -> Result<Vec<&SavedObject>, Vec<String>> {
        let mut unpaired: Vec<&SavedObject> = self.objects.iter().collect();
        let (mut paired, mut differences) = (Vec::new(), Vec::new());
        for placed in objects {
            let StatefulObject { schema, roles, .. } = &placed.object;
            let is_it = |saved: &&SavedObject| {
                saved.worker == schema.name && BTreeSet::from_iter(&saved.roles) == BTreeSet::from_iter(roles)
            };
            match unpaired.iter().position(is_it).map(|at| unpaired.remove(at)) {
                Some(saved) => {
                    differences.extend(saved.difference(placed));
                    paired.push(saved);
                }
                None => differences.push(format!(
                    "the program has {}, and the checkpoint has no state for it; spawn it after `resume`",
                    describe(&schema.name, roles)
                )),
            }
        }
        differences.extend(unpaired.iter().map(|saved| {
            format!(
                "the checkpoint has {}, and the program has no such object with a snapshot; spawn it before `resume`",
                describe(&saved.worker, &saved.roles)
            )
        }));
        if differences.is_empty() { Ok(paired) } else { Err(differences) }
    }
}

fn describe(worker: &str, roles: &[String]) -> String {
    format!("a `{worker}` in the role `{}`", roles.join("` and `"))
}

/// One of the program's objects, with its device group's shape.
#[derive(Clone, Debug)]
pub struct PlacedObject {
    pub object: StatefulObject,
    pub ranks: usize,
    pub mesh: Mesh,
}

impl SavedObject {
    fn difference(&self, PlacedObject { object, ranks, mesh }: &PlacedObject) -> Option<String> {
        let (name, language) = (&self.worker, object.schema.language);
        let axes = |mesh: &Mesh| {
            Vec::from_iter(mesh.0.iter().map(|(axis, size)| format!("{axis}: {size}"))).join(", ")
        };
        if self.language != language {
            Some(format!("`{name}` was a {} worker, and is now a {language} one", self.language))
        } else if self.layout != object.layout {
            Some(format!("the state of `{name}` was {}, and is now {}", self.layout, object.layout))
        } else if self.layout != StateLayout::PerRank {
            None
        } else if self.ranks != *ranks {
            Some(bound_to_ranks(object, self.ranks, *ranks))
        } else {
            let (was, is) = (axes(&self.mesh), axes(mesh));
            (was != is).then(|| {
                format!("`{name}` has one state for each rank of the mesh {{{was}}}, which is now {{{is}}}")
            })
        }
    }
}

/// Those of the `committed` checkpoints that are older than the newest `keep`. The `damaged` do not count as kept.
pub fn outdated(committed: &BTreeSet<u64>, damaged: &BTreeSet<u64>, keep: usize) -> Vec<u64> {
    let oldest_kept = committed.iter().rev().filter(|number| !damaged.contains(number)).take(keep).min();
    oldest_kept.map_or(Vec::new(), |oldest| committed.range(..oldest).copied().collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rankwise_proto::ids::ObjectId;
    use rankwise_proto::schema::WorkerSchema;

    use super::*;

    type Shape = (&'static str, &'static str, StateLayout, usize);

    fn manifest(objects: &[Shape]) -> Manifest {
        let state = SavedState { file: "f".to_owned(), size: 0, blake3: String::new(), items: None };
        let saved = |&(worker, role, layout, ranks): &Shape| SavedObject {
            worker: worker.to_owned(),
            language: Language::Rust,
            roles: vec![role.to_owned()],
            layout,
            ranks,
            mesh: Mesh::default(),
            states: vec![state.clone(); ranks],
        };
        let objects = objects.iter().map(saved).collect();
        Manifest { time: String::new(), release: String::new(), driver: state, objects }
    }

    /// The ranks that each object was saved with, or the differences.
    fn pair(saved: &[Shape], program: &[Shape]) -> Result<Vec<usize>, String> {
        let placed = |&(name, role, layout, ranks): &Shape| {
            let schema = Arc::new(WorkerSchema {
                module: "m".into(),
                name: name.into(),
                occurrence: 0,
                language: Language::Rust,
                functions: Vec::new().into(),
                snapshot_functions: None,
            });
            let object = StatefulObject { id: ObjectId(0), schema, roles: vec![role.to_owned()], layout };
            PlacedObject { object, ranks, mesh: Mesh::default() }
        };
        let (manifest, program) = (manifest(saved), Vec::from_iter(program.iter().map(placed)));
        let paired = manifest.pair(&program).map_err(|differences| differences.join("\n"))?;
        Ok(paired.iter().map(|saved| saved.ranks).collect())
    }

    #[test]
    fn objects_pair_by_worker_and_role_and_then_by_order() {
        let [a, b] = ["a", "b"].map(|role| move |ranks| ("W", role, StateLayout::Sharded, ranks));
        assert_eq!(pair(&[a(1), a(2), b(3)], &[b(9), a(9), a(9)]), Ok(vec![3, 1, 2]));
    }

    #[test]
    fn every_difference_is_named() {
        let saved = [
            ("A", "r", StateLayout::PerRank, 4),
            ("B", "r", StateLayout::Sharded, 4),
            ("C", "r", StateLayout::Sharded, 4),
        ];
        let program = [
            ("A", "r", StateLayout::PerRank, 3),
            ("B", "r", StateLayout::Replicated, 4),
            ("D", "r", StateLayout::Sharded, 4),
        ];
        let said = pair(&saved, &program).unwrap_err();
        for part in [
            "`A` has one state for each of 4 ranks",
            "was sharded, and is now replicated",
            "program has a `D`",
            "checkpoint has a `C`",
        ] {
            assert!(said.contains(part), "{said}");
        }
    }

    #[test]
    fn a_manifest_that_contradicts_itself_is_noticed() {
        let mut sound = manifest(&[("W", "r", StateLayout::PerRank, 2)]);
        assert_eq!(sound.contradiction(), None);
        sound.driver.file = "../f".to_owned();
        assert!(sound.contradiction().is_some());
        for (layout, ranks) in
            [(StateLayout::Replicated, 2), (StateLayout::Sharded, 2), (StateLayout::PerRank, 0)]
        {
            assert!(manifest(&[("W", "r", layout, ranks)]).contradiction().is_some());
        }
    }

    #[test]
    fn a_damaged_checkpoint_does_not_push_a_whole_one_out() {
        let outdated =
            |damaged: &[u64], keep| outdated(&[4, 5, 6, 7].into(), &damaged.iter().copied().collect(), keep);
        assert_eq!(outdated(&[], 2), [4, 5]);
        assert_eq!(outdated(&[6], 2), [4]);
        assert_eq!(outdated(&[6], 1), [4, 5, 6]);
        assert_eq!(outdated(&[], 9), []);
    }
}
