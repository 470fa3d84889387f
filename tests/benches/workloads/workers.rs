//! Calls from workers, beside the same calls from the driver.

use std::time::Instant;

use rankwise::ErrorKind;

use crate::calls::spawn;
use crate::{cluster, median, report, timings};

const ROUNDS: usize = 9;

pub async fn run(prefix: &str) {
    let report = |workload: &str, value, unit| report(&format!("{prefix}{workload}"), value, unit);
    let cluster = cluster(&[1, 2, 8]).await;
    let (callee, caller) = (spawn(&cluster, 1).await, spawn(&cluster, 2).await);
    // In turns, so that both meet the same noise.
    let (mut of_driver, mut of_worker) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        of_driver.extend(timings(2000, async || assert_eq!(callee.echo(7).await.unwrap(), [7])).await);
        of_worker.extend(caller.time_echoes(callee.clone(), 2000).await.unwrap());
    }
    of_worker.sort_by(f64::total_cmp);
    report("driver_call_p50", median(of_driver), "us");
    report("worker_call_p50", of_worker[of_worker.len() / 2], "us");
    report("worker_call_p99", of_worker[of_worker.len() * 99 / 100], "us");
    report("worker_echo_64mib", median(caller.time_bulk(callee.clone(), 64 << 20, 10).await.unwrap()), "us");

    let callers = spawn(&cluster, 8).await;
    let all_at_once = async || {
        futures::future::try_join_all(
            (0..8).map(|rank| callers.time_echoes(callee.clone(), 1000).on_rank(rank)),
        )
        .await
    };
    report("worker_calls_8", 8.0 * 1100.0 * 1e6 / median(timings(5, all_at_once).await), "calls/s");

    for names in [1, 200] {
        let times = futures::future::try_join_all((0..5).map(|_| callee.time_metrics(names))).await;
        report(&format!("metric_{names}"), median(times.unwrap()), "ns");
    }

    let mut verdicts = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        assert_eq!(caller.call_itself(caller.clone()).await.unwrap_err().kind(), ErrorKind::Deadlock);
        verdicts.push(start.elapsed().as_secs_f64() * 1e3);
    }
    report("notice_circle_slowest", verdicts.into_iter().fold(0.0, f64::max), "ms");
}
