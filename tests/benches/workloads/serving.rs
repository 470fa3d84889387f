//! Streams, load balancing, and results that stay on the workers.

use std::time::{Duration, Instant};

use rankwise_tests::processes::status_field;

use crate::calls::spawn;
use crate::{cluster, median, micros, report, timings};

fn peak_mib(pid: u32) -> f64 {
    status_field(pid, "VmHWM").unwrap() as f64 / 1024.0
}

pub async fn run(is_far: bool) {
    let report = |workload: &str, value, unit| {
        report(&format!("{}{workload}", if is_far { "hosts_" } else { "" }), value, unit)
    };
    let cluster = cluster(&[1, 2, 3, 4]).await;
    let (one, two, three) = (spawn(&cluster, 1).await, spawn(&cluster, 2).await, spawn(&cluster, 3).await);
    let (driver, worker) = (std::process::id(), one.pid().await.unwrap()[0]);

    let (third, before, start) = ((1_usize << 30).div_ceil(3), peak_mib(driver), Instant::now());
    assert_eq!(two.add(three.keep(third).await.unwrap()).await.unwrap(), 6 * third as u64);
    report("remote_1gib", micros(start.elapsed()) / 1e3, "ms");
    report("remote_1gib_driver_growth", peak_mib(driver) - before, "MiB");
    futures::future::try_join(two.stop(), three.stop()).await.unwrap();

    let read = async |end: u64, pause_every: u64| {
        let (mut numbers, mut count) = (one.count(end).await.unwrap(), 0);
        while let Some(number) = numbers.next().await {
            assert_eq!(number.unwrap(), count);
            count += 1;
            if count % pause_every == 0 {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        assert_eq!(count, end);
    };
    let before = peak_mib(driver) + peak_mib(worker);
    read(10_000_000, 200_000).await;
    report("stream_10m_slow_reader_growth", peak_mib(driver) + peak_mib(worker) - before, "MiB");
    report("stream", 1e12 / median(timings(3, async || read(1_000_000, u64::MAX).await).await), "items/s");

    let four = spawn(&cluster, 4).await;
    let items: Vec<Duration> =
        (0..400).map(|item| Duration::from_micros(if item < 100 { 20_000 } else { 1000 })).collect();
    report("uneven_ideal", micros(items.iter().sum::<Duration>() / 4) / 1e3, "ms");
    let balanced = async || assert_eq!(four.balanced(items.clone()).await.unwrap(), items);
    report("uneven_balance", median(timings(3, balanced).await) / 1e3, "ms");
    let sliced = async || assert_eq!(four.sliced(items.clone()).await.unwrap(), items);
    report("uneven_slice", median(timings(1, sliced).await) / 1e3, "ms");
}
