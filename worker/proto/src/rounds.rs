//! Who talks to whom in a collective. A rank is known here by its position in the communicator.

use std::ops::Range;

/// Up to so many ranks, each tells every other what it has entered. More compare that over a tree.
pub const COMPARED_DIRECTLY: usize = 8;

/// How many children a rank has in that tree, at most.
pub const TREE_WIDTH: usize = 32;

/// Up to so many ranks, each sends its data straight to every other. More pass it on, over [`distances`].
pub const SENT_DIRECTLY: usize = 32;

pub fn parent(position: usize) -> Option<usize> {
    position.checked_sub(1).map(|before| before / TREE_WIDTH)
}

pub fn children(position: usize, size: usize) -> Range<usize> {
    let first = position * TREE_WIDTH + 1;
    first.min(size)..(first + TREE_WIDTH).min(size)
}

pub fn tree_neighbours(position: usize, size: usize) -> impl Iterator<Item = usize> {
    children(position, size).chain(parent(position))
}

/// Whether a rank is the one to warn when its neighbour in the tree is late: its parent, or its first child.
pub fn warns_of(position: usize, neighbour: usize) -> bool {
    neighbour > position || position == neighbour * TREE_WIDTH + 1
}

/// One for each round, in which every rank sends to the one that is so far ahead of it. Any distance is a sum of some.
pub fn distances(size: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2))
        .take_while(move |distance| *distance < size)
}

/// How many ranks each node has, if that is the same for all and each has a run of them. `nodes` is by position.
pub fn ranks_per_node<T: PartialEq>(nodes: &[T]) -> Option<usize> {
    let mut runs = nodes.chunk_by(|one, next| one == next).map(<[T]>::len);
    runs.next().filter(|first| runs.all(|len| len == *first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_but_the_first_is_the_child_of_its_parent_and_of_no_other() {
        for size in [1, 2, TREE_WIDTH + 1, TREE_WIDTH + 2, 2000] {
            let edges =
                (0..size).flat_map(|position| children(position, size).map(move |child| (position, child)));
            assert!(edges.eq((1..size).map(|child| (parent(child).unwrap(), child))));
        }
    }

    #[test]
    fn rounds_grow_with_the_logarithm() {
        assert_eq!([1, 2, 33, 1024, 100_000].map(|size| distances(size).count()), [0, 1, 6, 10, 17]);
    }

    #[test]
    fn only_equal_runs_of_ranks_count_as_nodes() {
        let layouts = ["aabbcc", "aaaa", "abab", "aabbc", ""];
        assert_eq!(
            layouts.map(|nodes| ranks_per_node(nodes.as_bytes())),
            [Some(2), Some(4), Some(1), None, None]
        );
    }
}
