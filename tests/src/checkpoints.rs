//! Looks into a `checkpoint_dir`, by its documented format.

use std::path::{Path, PathBuf};

use serde_json::Value;

/// The names in a folder, in order.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The committed checkpoints, oldest first.
pub fn committed(folder: &Path) -> Vec<PathBuf> {
    let is_committed = |name: &String| name.starts_with("rankwise-") && !name.ends_with(".partial");
    names(folder).into_iter().filter(is_committed).map(|name| folder.join(name)).collect()
}

/// The latest one's number, or 0.
pub fn latest_number(folder: &Path) -> u64 {
    let number = |path: PathBuf| path.to_str().unwrap().rsplit_once('-').unwrap().1.parse().unwrap();
    committed(folder).pop().map_or(0, number)
}

/// The hashes of the latest one's states, the driver's first. They are equal only if those are, bit for bit.
pub fn latest_hashes(folder: &Path) -> Vec<String> {
    let manifest = std::fs::read(committed(folder).pop().unwrap().join("manifest.json")).unwrap();
    let checkpoint = &serde_json::from_slice::<Value>(&manifest).unwrap()["checkpoint"];
    let of_objects =
        checkpoint["objects"].as_array().unwrap().iter().flat_map(|one| one["states"].as_array().unwrap());
    [&checkpoint["driver"]].into_iter().chain(of_objects).map(|state| state["blake3"].to_string()).collect()
}
