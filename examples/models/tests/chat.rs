//! The examples on SmolLM2.

use std::process::Command;

/// They take turns, since each fills the cores, and the first downloads the model.
fn run(command: &mut Command) -> String {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let output = command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the model from huggingface.co"]
fn the_split_model_gives_the_tokens_of_the_unsplit_one() {
    let output = run(Command::new(env!("CARGO_BIN_EXE_tensor_parallel")).arg("--check"));
    assert!(
        output.contains("blue") && output.contains("all 48 tokens are those of the unsplit model"),
        "{output}"
    );
}

#[test]
#[ignore = "needs the model from huggingface.co"]
fn the_best_of_four_answers_is_right() {
    let output = run(Command::new(env!("CARGO_BIN_EXE_best_of_n")).args(["-n", "4"]));
    assert!(output.lines().count() == 4 && output.lines().next().unwrap().contains("Paris"), "{output}");
}

#[test]
#[ignore = "needs the model from huggingface.co, and Python with the openai package"]
fn the_openai_client_streams_and_a_killed_replica_fails_only_its_own_requests() {
    let output =
        run(Command::new("python3")
            .args(["examples/models/tests/serve_client.py", env!("CARGO_BIN_EXE_serve")]));
    assert_eq!(output, "all checks passed\n");
}
