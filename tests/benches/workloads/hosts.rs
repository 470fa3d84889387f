//! Runs parts between hosts, beside bare TLS and Gloo there.

use std::path::Path;
use std::process::Command;

use rankwise_tests::hosts::Hosts;
use rankwise_tests::puppet::Program;

/// The driver is on the first host. The others are `far`.
pub fn run_part(own: &Path, count: usize, name: &str) -> anyhow::Result<()> {
    let hosts = Hosts::new(count);
    let far = |host| Program::start(hosts.job_node(host, count, own).env("RANKWISE_LABELS", "side=far"));
    let _far: Vec<_> = (1..count).map(far).collect();
    let status = hosts.job_node(0, count, own).args([name, "--inside"]).status()?;
    anyhow::ensure!(status.success(), "{name} failed between hosts");
    Ok(())
}

pub fn bare_tls(own: &Path) -> anyhow::Result<()> {
    let hosts = Hosts::new(2);
    let echo = Program::start(hosts.command(1, own).args(["tls-echo", "--inside"]));
    echo.await_output("listening");
    anyhow::ensure!(hosts.command(0, own).args(["tls", "--inside"]).status()?.success(), "bare TLS failed");
    Ok(())
}

/// Two ranks on each of two hosts.
pub fn gloo() -> anyhow::Result<()> {
    if !Command::new("python")
        .args(["-c", "import torch"])
        .output()
        .is_ok_and(|output| output.status.success())
    {
        eprintln!("Gloo needs a `python` with PyTorch, and was not measured");
        return Ok(());
    }
    let (hosts, path) = (Hosts::new(2), std::env::var("PATH")?);
    let start = |rank: usize| {
        let mut command = hosts.command(rank / 2, "python");
        command.args(["-c", include_str!("gloo.py")]).env("PATH", &path).env("RANK", rank.to_string());
        command.env("MASTER_ADDR", hosts.address(0)).env("MASTER_PORT", "29500").env("WORLD_SIZE", "4");
        command.env("GLOO_SOCKET_IFNAME", "eth0").env("OMP_NUM_THREADS", "1").spawn()
    };
    for mut rank in (0..4).map(start).collect::<Result<Vec<_>, _>>()? {
        anyhow::ensure!(rank.wait()?.success(), "Gloo failed");
    }
    Ok(())
}
