//! Outside the checkout, from the packaged crates and from git: the command installs, and a new crate that depends
//! on `rankwise` alone runs a worker.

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

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// All builds keep their intermediate files with the checkout's, so that the dependencies are compiled once.
fn cargo(folder: &Path) -> Command {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .env("CARGO_TARGET_DIR", scratch.join("outsider"))
        .env("CARGO_BUILD_BUILD_DIR", scratch.parent().unwrap())
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .current_dir(folder);
    cargo
}

/// `install` is what `cargo install` is told, and `source` what the new crate's manifest is.
fn use_it(folder: &Path, install: &[&str], source: &str) {
    run(cargo(folder).args(["install", "--debug", "--root", "."]).args(install));
    assert_eq!(
        run(Command::new(folder.join("bin/rankwise")).args(["run", "--no-python", "echo", "installed"])),
        "installed\n"
    );

    let new = folder.join("outsider");
    std::fs::create_dir_all(new.join("src")).unwrap();
    std::fs::write(
        new.join("Cargo.toml"),
        format!("[package]\nname = 'outsider'\nedition = '2021'\n[dependencies]\nrankwise = {source}\n"),
    )
    .unwrap();
    std::fs::write(new.join("src/main.rs"), MAIN).unwrap();
    std::fs::copy(checkout().join("Cargo.lock"), new.join("Cargo.lock")).unwrap();
    assert_eq!(run(cargo(&new).arg("run")), "[2, 4, 6]\n");
    assert_says!(run(cargo(&new).arg("test")), "2 passed; 0 failed");
}

#[test]
#[ignore = "needs builds of its own, which take minutes"]
fn from_the_packaged_crates() {
    let folder = tempfile::tempdir().unwrap();
    let names = [
        "rankwise",
        "rankwise-core",
        "rankwise-macros",
        "rankwise-node",
        "rankwise-proto",
        "rankwise-rules",
        "rankwise-transport",
        "rankwise-worker",
    ];
    let packaged = folder.path().join("packaged");
    run(cargo(checkout())
        .args(["package", "--no-verify", "--allow-dirty", "--target-dir"])
        .arg(&packaged)
        .args(names.map(|name| format!("--package={name}"))));
    // They stand in for what the registry would serve.
    let mut patches = "[patch.crates-io]\n".to_owned();
    for name in names {
        let unpacked = concat!("-", env!("CARGO_PKG_VERSION"));
        run(Command::new("tar")
            .arg("xf")
            .arg(packaged.join(format!("package/{name}{unpacked}.crate")))
            .current_dir(&folder));
        patches += &format!("{name} = {{ path = '{name}{unpacked}' }}\n");
    }
    std::fs::create_dir(folder.path().join(".cargo")).unwrap();
    std::fs::write(folder.path().join(".cargo/config.toml"), patches).unwrap();
    use_it(
        folder.path(),
        &["--locked", "--path", concat!("rankwise-", env!("CARGO_PKG_VERSION"))],
        concat!("'", env!("CARGO_PKG_VERSION"), "'"),
    );
}

#[test]
#[ignore = "needs git, and builds of its own, which take minutes"]
fn from_a_git_url() {
    let folder = tempfile::tempdir().unwrap();
    let repository = folder.path().join("rankwise.git");
    // Of the files as they are now, committed or not.
    let git = |arguments: &[&str]| {
        run(Command::new("git")
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", checkout())
            .current_dir(checkout())
            .args(arguments))
    };
    run(Command::new("git").args(["init", "--bare"]).arg(&repository));
    git(&["add", "--all"]);
    git(&[
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
        "commit",
        "--no-verify",
        "--message=all",
    ]);
    let url = format!("file://{}", repository.display());
    use_it(folder.path(), &["--locked", "--git", &url, "rankwise"], &format!("{{ git = '{url}' }}"));
}
