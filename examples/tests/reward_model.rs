//! `reward_model`, on the real model.

use std::process::Command;

#[test]
#[ignore = "needs the Python package with transformers, and the model from huggingface.co"]
fn the_python_model_picks_the_right_answers() {
    let output = Command::new(env!("CARGO_BIN_EXE_reward_model")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(
        printed.contains("France? Paris is") && printed.contains("have? Spiders have eight"),
        "{printed}"
    );
}
