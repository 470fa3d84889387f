//! A group's ranks as a grid with named axes. The last axis varies fastest.

use serde::{Deserialize, Serialize};

/// Replicas lie along this axis, and it is the one that changes with the group's size.
pub const REPLICA_AXIS: &str = "dp";

/// The axes, and their sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh(pub Vec<(String, usize)>);

/// One axis of a [`Mesh`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its position among the axes.
    pub index: usize,
    /// How many ranks lie along it.
    pub size: usize,
    /// How far apart their numbers are.
    pub stride: usize,
}

impl Mesh {
    /// The axis of this name.
    ///
    /// # Errors
    /// With a message that gives the fix, when there is none.
    pub fn axis(&self, name: &str) -> Result<Axis, String> {
        let Some(index) = self.0.iter().position(|(axis, _)| axis == name) else {
            let names: Vec<&str> = self.0.iter().map(|(axis, _)| axis.as_str()).collect();
            let has = if names.is_empty() {
                "no `mesh`".to_owned()
            } else {
                format!("the axes `{}`", names.join("`, `"))
            };
            return Err(format!(
                "there is no axis `{name}`, for the group has {has}; add it to the group's `mesh` in the config"
            ));
        };
        Ok(Axis {
            index,
            size: self.0[index].1,
            stride: self.0[index + 1..].iter().map(|(_, size)| size).product(),
        })
    }

    /// As [`Self::axis`], in a group that has been resized to `world_size` ranks.
    ///
    /// # Errors
    /// With a message that gives the fix, when there is none.
    pub fn axis_among(&self, name: &str, world_size: usize) -> Result<Axis, String> {
        if self.size() == world_size { self.axis(name) } else { self.resized(world_size)?.axis(name) }
    }

    fn size(&self) -> usize {
        self.0.iter().map(|(_, size)| size).product()
    }

    /// The mesh of `world_size` ranks that differs from this one only along [`REPLICA_AXIS`].
    ///
    /// # Errors
    /// With a message that gives the fix, when there is none.
    pub fn resized(&self, world_size: usize) -> Result<Self, String> {
        let mut resized = self.clone();
        if self.0.is_empty() || self.size() == world_size {
            return Ok(resized);
        }
        let Ok(replicas) = self.axis(REPLICA_AXIS) else {
            return Err(
                "only the axis `dp` changes its size, and the group's `mesh` has none; add it".to_owned()
            );
        };
        let width = self.size() / replicas.size;
        if !world_size.is_multiple_of(width) {
            return Err(format!(
                "the mesh has {width} ranks for each step along `dp`; ask for a multiple of that"
            ));
        }
        resized.0[replicas.index].1 = world_size / width;
        Ok(resized)
    }
}

impl Axis {
    /// Where `rank` is along it.
    pub fn coordinate(self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    /// The first rank of the line along it through `rank`.
    pub fn origin(self, rank: usize) -> usize {
        rank - self.coordinate(rank) * self.stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_replica_axis_follows_the_size() {
        let mesh = Mesh(vec![("tp".to_owned(), 2), ("dp".to_owned(), 3)]);
        assert_eq!(mesh.axis_among("dp", 10), Ok(Axis { index: 1, size: 5, stride: 1 }));
        assert_eq!(mesh.axis_among("tp", 10), Ok(Axis { index: 0, size: 2, stride: 5 }));
        assert!(mesh.resized(7).unwrap_err().contains("2 ranks for each step"));
        assert!(Mesh(vec![("tp".to_owned(), 2)]).resized(4).unwrap_err().contains("has none"));
        assert_eq!(Mesh::default().resized(4), Ok(Mesh::default()));
    }
}
