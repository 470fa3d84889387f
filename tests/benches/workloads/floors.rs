//! What the machine itself needs, with no framework.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::{median, report, timings};

/// Eight bytes to another process and back, over a blocking Unix socket.
pub async fn socket() -> f64 {
    let (mut near, far) = UnixStream::pair().unwrap();
    let mut echo = Command::new("cat")
        .stdin(OwnedFd::from(far.try_clone().unwrap()))
        .stdout(OwnedFd::from(far))
        .spawn()
        .unwrap();
    let round_trip = async || near.write_all(&[7; 8]).and_then(|()| near.read_exact(&mut [0; 8])).unwrap();
    let time = median(timings(2000, round_trip).await);
    drop(near);
    echo.wait().unwrap();
    time
}

pub async fn run() {
    report("floor_socket", socket().await, "us");
    for (mebibytes, runs) in [(1, 100), (64, 10), (1024, 3)] {
        let (source, mut target) = (vec![7_u8; mebibytes << 20], vec![1; mebibytes << 20]);
        let copy = async || std::hint::black_box(&mut target).copy_from_slice(&source);
        report(&format!("floor_memcpy_{mebibytes}mib"), median(timings(runs, copy).await), "us");
    }
    let source = vec![7_u8; 1 << 30];
    report("floor_memcpy_1024mib_to_new_vec", median(timings(3, async || source.clone()).await), "us");
}
