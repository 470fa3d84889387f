//! Values that stay on the workers, and numbers inside other values.

use std::time::Instant;

use rankwise_tests::processes::peak_mib;

use crate::calls::spawn;
use crate::subject::Columns;
use crate::{cluster, median, micros, report, timings};

pub async fn run(prefix: &str) {
    let report = |workload: &str, value, unit| report(&format!("{prefix}{workload}"), value, unit);
    let millis = |times: Vec<f64>| median(times) / 1e3;
    let cluster = cluster(&[1, 2, 3, 4]).await;
    let (one, two, three) = (spawn(&cluster, 1).await, spawn(&cluster, 2).await, spawn(&cluster, 3).await);

    let (third, before, start) = ((1_usize << 30).div_ceil(3), peak_mib(std::process::id()), Instant::now());
    let kept = three.keep(third).await.unwrap();
    assert_eq!(two.add(kept.clone()).await.unwrap(), 6 * third as u64);
    report("remote_1gib", micros(start.elapsed()) / 1e3, "ms");
    report("remote_1gib_driver_growth", peak_mib(std::process::id()) - before, "MiB");
    let sliced = async || assert_eq!(two.fetch_slice(kept.clone()).await.unwrap(), 3 * third);
    report("remote_1gib_slice", millis(timings(3, sliced).await), "ms");
    let balanced = async || assert_eq!(two.fetch_chunk(kept.clone()).await.unwrap(), 3 * third);
    report("remote_1gib_balance", millis(timings(3, balanced).await), "ms");
    for (name, parts) in [("whole", 1), ("64_parts", 64)] {
        let in_parts = async || assert_eq!(two.fetch_in_parts(kept.clone(), parts).await.unwrap(), 3 * third);
        report(&format!("remote_1gib_{name}"), millis(timings(3, in_parts).await), "ms");
    }
    drop(kept);

    let (four, len) = (spawn(&cluster, 4).await, 1 << 24);
    // A batch of its own for each run, since reading one in parts changes how it is kept.
    let mut times = [(); 4].map(|()| Vec::new());
    for run in 0..20 {
        let (kept, start) = (one.keep_columns(len).await.unwrap(), Instant::now());
        let read = match run % 4 {
            0 => two.read_in_parts(kept, 1).await.unwrap(),
            1 => two.read_in_parts(kept, 64).await.unwrap(),
            2 => four.read_slice(kept).await.unwrap(),
            _ => four.read_chunk(kept).await.unwrap(),
        };
        times[run % 4].push(micros(start.elapsed()));
        assert_eq!(read, len);
    }
    for (name, times) in ["whole", "64_parts", "slice", "balance"].into_iter().zip(times) {
        report(&format!("remote_columns_{name}"), millis(times), "ms");
    }

    for (size, runs) in [(1, 100), (64, 10)] {
        let floats = vec![1.5_f32; size << 18];
        let (mut plain, mut inside) =
            (floats.clone(), Columns { values: floats.clone(), labels: Vec::new() });
        let echo = async || plain = one.echo_floats(std::mem::take(&mut plain)).await.unwrap().remove(0);
        report(&format!("echo_{size}mib_floats"), median(timings(runs, echo).await), "us");
        let echo = async || inside = one.echo_columns(std::mem::take(&mut inside)).await.unwrap().remove(0);
        report(&format!("echo_{size}mib_floats_in_struct"), median(timings(runs, echo).await), "us");
        assert!(plain == floats && inside.values == floats);
    }
}
