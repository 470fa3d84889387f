//! `embed`, on the real model.

use std::path::Path;
use std::process::Command;

const LINES: &str = "The kitten fell asleep on the warm windowsill.
Interest rates rose for the third quarter in a row.
Whisk the eggs with sugar until they turn pale.
The compiler rejected the program because of a type error.
Heavy rain is expected along the coast tomorrow.
";

fn embed(ranks: &str) -> (String, Vec<f32>) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (text, vectors) = (folder.join("lines.txt"), folder.join("vectors.json"));
    std::fs::write(&text, LINES).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_embed"));
    let output = command
        .arg(text)
        .args(["how to bake a cake", "--top", "1", "--ranks", ranks, "--vectors"])
        .arg(&vectors)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let vectors: Vec<Vec<f32>> = serde_json::from_slice(&std::fs::read(vectors).unwrap()).unwrap();
    (String::from_utf8(output.stdout).unwrap(), vectors.concat())
}

#[test]
#[ignore = "needs the model from huggingface.co"]
fn two_ranks_give_the_vectors_of_one_and_a_sensible_neighbour() {
    let ((nearest, two), (_, one)) = (embed("2"), embed("1"));
    assert!(nearest.contains("Whisk the eggs"), "{nearest}");
    assert_eq!((two.len(), one.len()), (5 * 384, 5 * 384));
    assert!(two.iter().zip(one).all(|(a, b)| (a - b).abs() < 1e-5));
}
