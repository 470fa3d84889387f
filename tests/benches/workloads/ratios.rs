//! Sets each figure against the best of the peers'.

use crate::Figure;

fn figures(lines: &str) -> serde_json::Result<Vec<Figure>> {
    lines.lines().filter(|line| line.starts_with('{')).map(serde_json::from_str).collect()
}

pub fn print(ours: &str, peers: &str) -> anyhow::Result<()> {
    let peers = figures(peers)?;
    println!("\n| Workload | Rankwise | Best peer | Times better |\n|---|---|---|---|");
    for Figure { workload, value, unit, .. } in figures(ours)? {
        let ratio =
            |peer: &Figure| if unit.ends_with("/s") { value / peer.value } else { peer.value / value };
        let rivals = peers.iter().filter(|peer| peer.workload == workload && peer.unit == unit);
        if let Some(best) = rivals.min_by(|a, b| ratio(a).total_cmp(&ratio(b))) {
            println!(
                "| `{workload}` | {value} {unit} | {} {unit} ({}) | {:.1} |",
                best.value,
                best.system,
                ratio(best)
            );
        }
    }
    Ok(())
}
