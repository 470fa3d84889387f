//! A Python worker of a Rust driver, beside a Rust worker. They take turns, so that both meet the same machine.

use rankwise::Buffer;

use crate::calls::spawn;
use crate::subject::EchoGroup;
use crate::{cluster, median, report, timings};

pub async fn run() {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/workloads")).unwrap();
    let clusters = [cluster(&[1]).await, cluster(&[1]).await];
    let rust = spawn(&clusters[0], 1).await;
    let python = match EchoGroup::spawn_in(&clusters[1], "r1").await {
        Ok(python) => python,
        Err(cause) => return eprintln!("the part Python was not measured: {cause}"),
    };
    let call = async || assert_eq!(python.echo(7).await.unwrap(), [7]);
    report("python_call_p50", median(timings(2000, call).await), "us");

    let mut bytes = vec![0; 64 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let to_rust = async || rust.echo_buffer(Buffer::from_slice(&bytes)).await.unwrap();
    let to_python = async || python.echo_buffer(Buffer::from_slice(&bytes)).await.unwrap();
    assert!(to_rust().await[0][..] == bytes && to_python().await[0][..] == bytes);
    let (mut in_rust, mut in_python) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        in_rust.extend(timings(10, &to_rust).await);
        in_python.extend(timings(10, &to_python).await);
    }
    report("rust_echo_64mib", median(in_rust), "us");
    report("python_echo_64mib", median(in_python), "us");
}
