//! Device masks, read as the vendors' runtimes read them.

/// The devices that a mask can name.
pub(crate) enum Installed<'a> {
    /// Their UUIDs, in NVML's order.
    Known(&'a [String]),
    /// Only their number.
    Counted(usize),
}

impl Installed<'_> {
    fn count(&self) -> usize {
        match self {
            Self::Known(uuids) => uuids.len(),
            Self::Counted(count) => *count,
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Named<'a> {
    Index(usize),
    Opaque(&'a str),
}

fn index(entry: &str, count: usize) -> Option<usize> {
    entry.parse().ok().filter(|index| *index < count)
}

/// The entries of `CUDA_VISIBLE_DEVICES` that take effect, unchanged.
///
/// A bad entry ends the list, and a repeated one empties it.
pub(crate) fn cuda<'a>(mask: &'a str, installed: &Installed<'_>) -> Vec<&'a str> {
    let name = |entry: &'a str| match installed {
        _ if installed.count() == 0 => None,
        _ if entry.starts_with("MIG-") => Some(Named::Opaque(entry)),
        Installed::Known(uuids) if entry.starts_with("GPU-") => {
            let mut matches = uuids.iter().enumerate().filter(|(_, uuid)| uuid.starts_with(entry));
            matches.next().filter(|_| matches.next().is_none()).map(|(index, _)| Named::Index(index))
        }
        Installed::Counted(_) if entry.starts_with("GPU-") => Some(Named::Opaque(entry)),
        _ => index(entry, installed.count()).map(Named::Index),
    };
    let mut seen = std::collections::HashSet::new();
    let mut entries = Vec::new();
    for (entry, named) in mask.split(',').map(str::trim).map_while(|entry| Some((entry, name(entry)?))) {
        if !seen.insert(named) {
            return Vec::new();
        }
        entries.push(entry);
    }
    entries
}

/// The entries of `ASCEND_RT_VISIBLE_DEVICES` that take effect: logical ids, for as long as they ascend.
pub(crate) fn ascend(mask: &str, count: usize) -> Vec<&str> {
    let mut last = None;
    let ascends =
        |entry: &&str| index(entry, count).is_some_and(|id| last.replace(id).is_none_or(|last| last < id));
    mask.split(',').map(str::trim).take_while(ascends).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuda_masks_are_read_as_cuda_reads_them() {
        let uuids = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"].map(String::from);
        let cases: [(&str, &[&str]); 11] = [
            ("3,1", &["3", "1"]),
            (" 0 , 2,", &["0", "2"]),
            ("", &[]),
            ("-1", &[]),
            ("NoDevFiles", &[]),
            ("1,1", &[]),
            ("2,GPU-bb", &[]),
            ("0,9,1", &["0"]),
            ("GPU-bb,GPU-aa11", &["GPU-bb", "GPU-aa11"]),
            ("GPU-cc44,GPU-aa", &["GPU-cc44"]),
            ("MIG-1f,MIG-GPU-aa11/1/0", &["MIG-1f", "MIG-GPU-aa11/1/0"]),
        ];
        for (mask, entries) in cases {
            assert_eq!(cuda(mask, &Installed::Known(&uuids)), entries, "{mask}");
        }
    }

    #[test]
    fn ascend_masks_end_where_they_stop_ascending() {
        assert_eq!(ascend("1, 3,10", 16), ["1", "3", "10"]);
        assert_eq!(ascend("2,1", 16), ["2"]);
        assert_eq!(ascend("0,8", 8), ["0"]);
    }
}
