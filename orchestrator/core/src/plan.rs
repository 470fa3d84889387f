//! From a function's options and a group's shape to the calls that its ranks get.

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{FunctionId, ObjectId};
use rankwise_proto::mesh::{Axis, Mesh, REPLICA_AXIS};
use rankwise_proto::messages::call::{Action, CollectiveScope};
use rankwise_proto::schema::{FunctionSchema, Targets};

use crate::group::{CallKind, Deadline, Issuer, Part, PerRank, Scheduling, Submission};

/// A chunk is this fraction of one taker's share of what is left. So a stretch of slow items is spread over all
/// ranks wherever it lies, and the last chunks, which decide how evenly the ranks end, are single items.
const CHUNKS_PER_SHARE: usize = 32;

/// How a call's arguments are divided among its takers, which are replicas with `over`, and else ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Division {
    /// One piece for each.
    Even { takers: usize },
    /// Many pieces, of this many items if that is given, which takers get as they fall idle.
    Chunks { takers: usize, items: Option<usize> },
}

impl Division {
    pub fn takers(self) -> usize {
        let (Self::Even { takers } | Self::Chunks { takers, .. }) = self;
        takers
    }

    /// How many of `count` items each piece gets. There is at least one piece.
    pub fn item_counts(self, count: usize) -> Vec<usize> {
        let takers = self.takers();
        let Self::Chunks { items, .. } = self else {
            return (0..takers).map(|taker| count / takers + usize::from(taker < count % takers)).collect();
        };
        let mut counts = Vec::new();
        let mut left = count;
        while left > 0 || counts.is_empty() {
            let chunk = items.unwrap_or(left.div_ceil(takers * CHUNKS_PER_SHARE)).min(left);
            counts.push(chunk);
            left -= chunk;
        }
        counts
    }
}

/// Which ranks get one call of a function.
pub struct CallPlan<'a> {
    id: FunctionId,
    function: &'a FunctionSchema,
    world_size: usize,
    /// Each coordinate along it is one taker.
    axis: Axis,
    is_mesh_axis: bool,
    on_rank: Option<usize>,
}

impl<'a> CallPlan<'a> {
    /// Fails when the group has no such rank, or no axis that the function is `over`.
    #[inline]
    pub fn new(
        (id, function): (FunctionId, &'a FunctionSchema),
        world_size: usize,
        mesh: &Mesh,
        on_rank: Option<usize>,
    ) -> Result<Self, Box<Report>> {
        let over = match (on_rank, &function.over) {
            (Some(rank), _) if rank >= world_size => {
                let problem = format!("there is no rank {rank}; the last is {}", world_size - 1);
                return Err(Box::new(Report::new(ErrorKind::Argument, problem)));
            }
            (None, Some(name)) => Some(
                mesh.axis_among(name, world_size)
                    .map_err(|problem| Report::new(ErrorKind::Config, problem))?,
            ),
            _ => None,
        };
        let axis = over.unwrap_or(Axis { index: 0, size: world_size, stride: 1 });
        Ok(Self { id, function, world_size, axis, is_mesh_axis: over.is_some(), on_rank })
    }

    #[inline]
    pub fn division(&self) -> Division {
        let is_alone = self.on_rank.is_some() || self.function.targets.is_alone();
        let takers = if is_alone { 1 } else { self.axis.size };
        match self.function.targets {
            Targets::Chunks(items) => Division::Chunks { takers, items },
            _ => Division::Even { takers },
        }
    }

    fn may_move(&self) -> bool {
        self.on_rank.is_none() && matches!(self.function.targets, Targets::AnyRuns | Targets::Chunks(_))
    }

    /// The first rank that gets a piece, if that is settled.
    #[inline]
    pub fn rank_of(&self, piece: usize) -> Option<usize> {
        (!self.may_move()).then(|| self.on_rank.unwrap_or(piece * self.axis.stride))
    }

    /// How many of the pieces with these item counts are sent. Empty ones come last, and the first always goes.
    pub fn pieces_to_send(&self, item_counts: &[usize]) -> usize {
        if self.function.skip_empty {
            item_counts.partition_point(|&count| count > 0).max(1)
        } else {
            item_counts.len()
        }
    }

    /// The call that gives `pieces` to the takers from the first on. `size` is their bytes.
    pub fn submission<P: Clone>(
        &self,
        object: ObjectId,
        pieces: &[P],
        size: u64,
        deadline: Option<Deadline>,
    ) -> Submission<P> {
        let function = self.function;
        let parts = self.parts(pieces);
        let scope = match self.is_mesh_axis {
            _ if parts.len() == self.world_size => CollectiveScope::All,
            true => CollectiveScope::Replicas(self.axis.index),
            false => CollectiveScope::Few,
        };
        Submission {
            object,
            action: if function.concurrent.is_some() {
                Action::InvokeConcurrently(self.id)
            } else {
                Action::Invoke(self.id)
            },
            function: function.name.clone(),
            kind: if function.retry { CallKind::Retry } else { CallKind::Once },
            parts,
            world_size: self.world_size,
            size,
            scope,
            scheduling: Scheduling {
                concurrent: function.concurrent,
                is_stream: function.is_stream,
                any: self.may_move().then_some(self.axis),
                suits_any_size: self.may_move()
                    && self.axis.index == 0
                    && function.over.as_ref().is_none_or(|axis| axis == REPLICA_AXIS),
                is_from_hook: false,
            },
            deadline,
            job_losses: None,
            issuer: Issuer::Driver,
        }
    }

    /// A taker that answers does so by its first rank.
    fn parts<P: Clone>(&self, pieces: &[P]) -> PerRank<Part<P>> {
        let first = self.on_rank.unwrap_or(0);
        let ranks = if self.is_mesh_axis { 0..self.world_size } else { first..first + pieces.len() };
        let mut parts = PerRank::with_capacity(pieces.len());
        for rank in ranks {
            let taker = self.axis.coordinate(rank) - first;
            if let Some(piece) = pieces.get(taker) {
                let answer =
                    (taker == 0 || self.function.targets == Targets::All) && self.axis.origin(rank) == 0;
                parts.push(Part { rank, payload: piece.clone(), answer });
            }
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each part as its rank, its piece, and `!` if it answers. The mesh is 2 by 2.
    fn parts(targets: Targets, over: Option<&'static str>, on_rank: Option<usize>) -> Result<String, String> {
        let function = FunctionSchema { targets, over: over.map(Into::into), ..FunctionSchema::plain("f") };
        let mesh = Mesh(vec![("dp".to_owned(), 2), ("tp".to_owned(), 2)]);
        let plan =
            CallPlan::new((FunctionId(0), &function), 4, &mesh, on_rank).map_err(|report| report.message)?;
        let call = plan.submission(ObjectId(1), &['a', 'b', 'c', 'd'][..plan.division().takers()], 0, None);
        let part = |part: &Part<char>| {
            format!("{}{}{}", part.rank, part.payload, if part.answer { "!" } else { "" })
        };
        Ok(format!("{} {:?}", call.parts.iter().map(part).collect::<Vec<_>>().join(" "), call.scope))
    }

    #[test]
    fn the_options_choose_who_runs_and_who_answers() {
        assert_eq!(parts(Targets::All, None, None).unwrap(), "0a! 1b! 2c! 3d! All");
        assert_eq!(parts(Targets::FirstAnswers, None, None).unwrap(), "0a! 1b 2c 3d All");
        assert_eq!(parts(Targets::FirstRuns, None, None).unwrap(), "0a! Few");
        assert_eq!(parts(Targets::All, Some("dp"), None).unwrap(), "0a! 1a 2b! 3b All");
        assert_eq!(parts(Targets::All, Some("tp"), None).unwrap(), "0a! 1b! 2a 3b All");
        assert_eq!(parts(Targets::AnyRuns, Some("dp"), None).unwrap(), "0a! 1a Replicas(0)");
        assert_eq!(parts(Targets::All, Some("dp"), Some(3)).unwrap(), "3a! Few");
    }

    #[test]
    fn a_rank_or_an_axis_that_the_group_lacks_is_refused() {
        assert_eq!(parts(Targets::All, None, Some(4)).unwrap_err(), "there is no rank 4; the last is 3");
        assert!(parts(Targets::All, Some("pp"), None).unwrap_err().contains("no axis `pp`"));
    }

    #[test]
    fn every_item_goes_to_one_piece_and_pieces_never_grow() {
        for count in [0, 1, 5, 64, 1000] {
            for takers in [1, 3, 8] {
                let chunks = [None, Some(7)].map(|items| Division::Chunks { takers, items });
                for division in chunks.into_iter().chain([Division::Even { takers }]) {
                    let counts = division.item_counts(count);
                    assert_eq!(counts.iter().sum::<usize>(), count);
                    assert!(
                        !counts.is_empty() && counts.is_sorted_by(|a, b| a >= b),
                        "{division:?}: {counts:?}"
                    );
                }
            }
        }
        assert_eq!(Division::Even { takers: 3 }.item_counts(7), [3, 2, 2]);
    }
}
