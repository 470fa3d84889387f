//! What shows a job's doings: `status`, `logs`, `doctor`, the timeline and the dashboard.

use rankwise::{Cluster, Context, worker};
use rankwise_tests::dashboard::{Dashboard, TOKEN};
use rankwise_tests::hosts::run;
use rankwise_tests::probe::{Act, Facts};
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::{assert_says, cpu, eventually, processes};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{puppet, rankwise};

const AWKWARD: &str = r#"<img src=x>"\"#;

/// A job whose rank 2 never joins a collective. Its name would break whatever took it for more than text.
pub fn stuck_job() -> (Program, Vec<Facts>) {
    let mut driver = puppet(&[("RANKWISE_DEVICES", "gpu:4")]);
    let ranks = driver.bring_up(&format!(
        "ray_exp_name: '{AWKWARD}'\n{}",
        yaml("device: GPU, ranks: 4", "liveness_timeout: 5min")
    ));
    driver.fail(&Order::Act(Act::Fail.on(1)));
    driver.order(&Order::Begin(Act::Hang.on(2).then(Act::Reduce(3))));
    eventually("rank 2 counts as a straggler", || {
        states(&driver) == ["waiting", "waiting", "straggling", "waiting"]
    });
    (driver, ranks)
}

/// Other tests' jobs are listed too.
fn job_of(driver: &Program) -> Value {
    let all: Value = serde_json::from_str(&run(&mut rankwise(&["status", "--json"]))).unwrap();
    let is_own = |job: &&Value| job["name"].as_str().unwrap().contains(&format!("(pid {} ", driver.pid()));
    all["jobs"].as_array().unwrap().iter().find(is_own).cloned().unwrap_or(json!({"ranks": []}))
}

fn states(driver: &Program) -> Vec<Value> {
    job_of(driver)["ranks"].as_array().unwrap().iter().map(|rank| rank["state"].clone()).collect()
}

#[test]
fn status_points_at_the_rank_that_is_stuck_or_frozen() {
    let (driver, facts) = stuck_job();
    let job = job_of(&driver);
    let (waiting, stuck) = (&job["ranks"][0], &job["ranks"][2]);
    assert_eq!(
        json!([
            stuck["pid"],
            stuck["devices"],
            stuck["queue"],
            stuck["restarts"],
            stuck["function"]["name"],
            waiting["collective"]["rank"]
        ]),
        json!([facts[2].pid, ["GPU 2"], 1, 0, "Probe::act", 2])
    );
    assert!(stuck["memory"].as_u64() > Some(1 << 20));
    assert_says!(job["failures"][0]["report"], "saving failed", "| about to fail");
    assert_says!(
        run(&mut rankwise(&["status"])),
        "STRAGGLING",
        "for rank 2 in collective 1, all_reduce",
        "=> rank 2 of group `default`"
    );
    processes::signal(facts[3].pid, Signal::STOP);
    eventually("rank 3 counts as frozen", || states(&driver).get(3) == Some(&json!("unresponsive")));
}

#[test]
fn the_dashboard_wants_the_token_and_serves_metrics() {
    let ((driver, _), dashboard) = (stuck_job(), Dashboard::start(&mut rankwise(&[])));
    let request = |line: &str, token: &str| dashboard.request(line, token);
    for path in ["/", "/page.js", "/status.json", "/metrics", "/absent"] {
        assert_says!(request(&format!("GET {path}"), "wrong"), " 401 ");
    }
    assert_says!(request("POST /status.json", TOKEN), " 405 ");
    let metrics = request("GET /metrics", TOKEN);
    let own = format!(r#"rankwise_rank_state{{program="<img src=x>\"\\ (pid {} "#, driver.pid());
    let is_on = |line: &&str| line.starts_with(&own) && line.ends_with(r#"state="straggling"} 1"#);
    assert_says!(metrics.lines().find(is_on).unwrap(), r#"group="default",rank="2""#);
}

#[test]
fn a_ranks_memory_counts_its_children() {
    let mut driver = puppet(&[]);
    driver.bring_up(&yaml("device: CPU, ranks: 2", ""));
    let hoard = "sh -c 'text=$(head -c 100000000 /dev/zero | tr -c x x); sleep 600; echo $text'; true";
    driver.order(&Order::Act(Act::Shell(hoard.into()).on(1)));
    eventually("rank 1 counts its grandchild", || {
        let job = job_of(&driver);
        job["ranks"][1]["memory"].as_u64()
            > job["ranks"][0]["memory"].as_u64().map(|alone| alone + (80 << 20))
    });
}

#[test]
fn metrics_show_in_the_status_the_exporter_and_the_timeline() {
    let (mut driver, file) = (puppet(&[]), tempfile::NamedTempFile::new().unwrap());
    let settings = format!("timeline: '{}'", file.path().display());
    driver.order(&Order::Start(format!(
        "ray_exp_name: measured\n{}",
        yaml("device: CPU, ranks: 2", &settings)
    )));
    let record = |name: &str, values: &[f64]| Act::Record(name.to_owned(), values.to_vec());
    driver.order(&Order::Spawn("default".into(), Some(record("built", &[1.0]).on(1))));
    driver.order(&Order::Act(record(AWKWARD, &[9.0, 7.0, 0.25])));
    assert_eq!(
        job_of(&driver)["metrics"],
        json!([
            {"group": "default", "name": AWKWARD, "latest": {"0": 0.25, "1": 1.25}, "mean": 0.75},
            {"group": "default", "name": "built", "latest": {"1": 2.0}, "mean": 2.0},
        ])
    );
    let table = run(&mut rankwise(&["status"])).split_whitespace().collect::<Vec<_>>().join(" ");
    assert_says!(table, format!("default {AWKWARD} 2 0.75 0.25 1.25"));
    let exported = Dashboard::start(&mut rankwise(&[])).get("/metrics");
    let is_own = |line: &&str| {
        line.starts_with("rankwise_metric{") && line.ends_with(r#"name="<img src=x>\"\\"} 1.25"#)
    };
    assert_says!(exported.lines().find(is_own).unwrap(), r#"experiment="measured",group="default",rank="1""#);

    driver.dismiss().finish();
    let events: Vec<Value> = serde_json::from_reader(std::io::BufReader::new(file)).unwrap();
    let pid = &events.iter().find(|event| event["args"]["name"] == "default 1").unwrap()["pid"];
    let last = events.iter().rfind(|event| event["pid"] == *pid && event["ph"] == "C").unwrap();
    assert_eq!((&last["name"], &last["args"]["value"]), (&json!(AWKWARD), &json!(1.25)));
}

#[test]
fn metrics_beyond_the_limits_are_dropped_with_one_warning() {
    let mut driver = puppet(&[]);
    driver.bring_up(&yaml("device: CPU, ranks: 1, max_restarts: 1", ""));
    let names = std::iter::once("x".repeat(129)).chain((0..1000).map(|number| format!("m{number}")));
    driver.order(&Order::Act(Act::All(names.map(|name| Act::Record(name, vec![1.0])).collect())));
    assert_eq!(job_of(&driver)["metrics"].as_array().unwrap().len(), 256);
    driver.fail(&Order::Act(Act::Kill));
    driver.order(&Order::Act(Act::Record("new".into(), vec![1.0]).then(Act::Record("m0".into(), vec![5.0]))));
    let metrics = job_of(&driver)["metrics"].take();
    assert_eq!((metrics.as_array().unwrap().len(), &metrics[0]["latest"]["0"]), (256, &json!(5.0)));
    let (_, output) = driver.dismiss().finish();
    assert_eq!(output.matches("drops the metric").count(), 2, "{output}");
    assert_says!(output, "rank 0 drops the metric \"xxx", "group `default` drops the metric \"new\"");
}

#[test]
fn logs_are_chosen_by_group_and_rank_and_followed_to_the_end() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let logs = |flags: &[&str]| Program::start(rankwise(&["logs", "--log-dir", path]).args(flags));
    assert_eq!(logs(&[]).finish().0, Some(2));
    let mut driver = puppet(&[("RANKWISE_LOG_DIR", path)]);
    driver.bring_up(&yaml("device: CPU, ranks: 2", ""));
    let mut follower = logs(&["-f"]);
    driver.fail(&Order::Act(Act::Fail.on(1)));
    follower.await_output("[default 1] about to fail");
    assert_says!(logs(&["--list"]).finish().1, "running  default (ranks 0-1)");
    driver.fail(&Order::Act(Act::Kill.on(0)));
    driver.dismiss().finish();
    assert_eq!(
        follower.finish(),
        (Some(0), "[default 1] about to fail\n[default 0] last words of rank 0\n".into())
    );
    assert_eq!(logs(&["--group", "default", "--rank", "1"]).finish().1, "about to fail\n");
    assert_says!(logs(&["--rank", "5"]).finish().1, "only default (ranks 0-1)");
}

#[test]
fn the_doctor_gives_each_fault_its_fix() {
    assert_eq!(Program::start(&mut rankwise(&["doctor"])).finish().0, Some(0));
    let faults = [
        ("RANKWISE_DEVICES", "gpu:2"),
        ("CUDA_VISIBLE_DEVICES", "1,7"),
        ("RANKWISE_ADDRESS", "eth99"),
        ("RANKWISE_TIMELNE", "x"),
        ("RANKWISE_TOKEN", TOKEN),
        ("RANKWISE_NCCL_LIBRARY", "/nowhere"),
    ];
    let (status, output) =
        Program::start(rankwise(&["doctor", "--head", "127.0.0.1:1"]).envs(faults)).finish();
    assert_eq!(status, Some(1));
    assert_says!(
        output,
        "unset CUDA_VISIBLE_DEVICES",
        "did you mean `RANKWISE_TIMELINE`",
        "/nowhere, which cannot be loaded",
        "this machine has lo",
        "that `rankwise head` runs there"
    );
    assert_says!(run(&mut rankwise(&["completions", "bash"])), "--nproc-per-node");
    assert_eq!(run(&mut rankwise(&["--version"])), concat!("rankwise ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[derive(Default)]
struct Traced;

#[worker]
impl Traced {
    #[function]
    fn step(ctx: &Context, number: u32) -> Result<(), rankwise::Error> {
        tracing::info_span!("backward", number, note = AWKWARD).in_scope(|| ctx.comm().barrier())
    }

    #[function(concurrent)]
    async fn overlap(&self) {}
}

#[rankwise::test]
async fn the_timeline_has_every_call_collective_and_span_of_every_rank() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cluster = Cluster::start(cpu(2, 0).timeline(file.path()).build().unwrap()).await.unwrap();
    let traced = TracedGroup::spawn(&cluster).await.unwrap();
    futures::future::try_join_all((0..300).map(|number| traced.step(number))).await.unwrap();
    traced.overlap().await.unwrap();
    cluster.shutdown().await.unwrap();

    let events: Vec<Value> = serde_json::from_reader(std::io::BufReader::new(file)).unwrap();
    for process in ["default 0", "default 1"] {
        let pid = &events.iter().find(|event| event["args"]["name"] == process).unwrap()["pid"];
        let named = |name: &str| {
            events.iter().filter(|event| event["pid"] == *pid && event["name"] == name).collect::<Vec<_>>()
        };
        let names = ["Traced::new", "Traced::step", "backward", "barrier", "Traced::overlap", "Traced::drop"];
        assert_eq!(names.map(|name| named(name).len()), [1, 300, 300, 300, 2, 1]);
        let [call, span, collective] = ["Traced::step", "backward", "barrier"].map(|name| named(name)[7]);
        let [starts, ends] = [0, 1].map(|end| {
            [call, span, collective]
                .map(|event| event["ts"].as_u64().unwrap() + end * event["dur"].as_u64().unwrap())
        });
        assert!(starts.is_sorted() && ends.iter().rev().is_sorted() && call["tid"] == collective["tid"]);
        assert_eq!(span["args"]["fields"], format!("number=7 note={AWKWARD:?}"));
    }
    assert_says!(cpu(1, 0).timeline("true").build().unwrap_err(), "like `trace.json`");
}
