//! A crate outside the checkout, which depends on `rankwise` alone.

use std::path::Path;
use std::process::Command;

use rankwise_tests::assert_says;
use rankwise_tests::hosts::run;

const MAIN: &str = r#"
#![forbid(unsafe_code)]
#![deny(warnings)]
use rankwise::{Cluster, Config, Error, worker};

#[derive(Default)]
struct Doubler;

#[worker]
impl Doubler {
    #[function(dispatch = "slice", collect = "flatten")]
    fn double(&self, numbers: Vec<u32>) -> Vec<u32> {
        numbers.iter().map(|number| number * 2).collect()
    }
}

async fn doubled(ranks: usize) -> Result<(Cluster, Vec<u32>), Error> {
    let cluster = Cluster::start(Config::cpu(ranks)).await?;
    let numbers = DoublerGroup::spawn(&cluster).await?.double(vec![1, 2, 3]).await?;
    Ok((cluster, numbers))
}

#[rankwise::main]
async fn main() -> Result<(), Error> {
    println!("{:?}", doubled(2).await?.1);
    Ok(())
}

#[cfg(test)]
mod tests {
    #[rankwise::test]
    async fn one() -> Result<(), rankwise::Error> {
        Ok(assert_eq!(super::doubled(3).await?.1, [2, 4, 6]))
    }

    #[rankwise::test]
    async fn two_at_once() {
        let (first, second) = (super::doubled(1).await.unwrap(), super::doubled(4).await.unwrap());
        assert_eq!(first.1, second.1);
    }
}
"#;

#[test]
#[ignore = "needs a build of its own, which takes a minute"]
fn defines_runs_and_tests_a_worker() {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let manifest = format!(
        "[package]\nname = 'outsider'\nedition = '2021'\n[dependencies]\nrankwise = {{ path = {:?}, default-features = false }}\n\
         [profile.dev.package.'*']\ndebug = false\n",
        checkout.join("orchestrator")
    );
    std::fs::create_dir(folder.path().join("src")).unwrap();
    std::fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    std::fs::write(folder.path().join("src/main.rs"), MAIN).unwrap();
    std::fs::copy(checkout.join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("outsider");
    let cargo = |command| {
        run(Command::new(env!("CARGO"))
            .args([command, "--offline"])
            .env("CARGO_TARGET_DIR", &target)
            .current_dir(&folder))
    };
    assert_eq!(cargo("run"), "[2, 4, 6]\n");
    assert_says!(cargo("test"), "2 passed; 0 failed");
}
