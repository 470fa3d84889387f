//! Streams and load balancing.

use std::time::Duration;

use rankwise_tests::processes::peak_mib;

use crate::calls::spawn;
use crate::{cluster, median, micros, report, timings};

pub async fn run(prefix: &str) {
    let report = |workload: &str, value, unit| report(&format!("{prefix}{workload}"), value, unit);
    let cluster = cluster(&[1, 4]).await;
    let one = spawn(&cluster, 1).await;
    let (driver, worker) = (std::process::id(), one.pid().await.unwrap()[0]);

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
