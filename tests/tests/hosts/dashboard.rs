//! The dashboard in a browser, on a host that has no other test's jobs.

use std::time::Duration;

use rankwise_tests::browser::{Browser, ESCAPE, TAB};
use rankwise_tests::dashboard::Dashboard;
use rankwise_tests::hosts::Hosts;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::{assert_says, eventually, processes};
use rustix::process::Signal;
use serde_json::json;

use crate::standing::Standing;
use crate::{PUPPET, RANKWISE};

struct Machine {
    page: Browser,
    dashboard: Dashboard,
    hosts: Hosts,
}

impl Machine {
    fn new() -> Self {
        let hosts = Hosts::new(1);
        hosts.enter(0);
        let dashboard = Dashboard::start(&mut hosts.command(0, RANKWISE));
        Self { page: dashboard.in_browser(), dashboard, hosts }
    }

    /// Returns once the page shows its ranks.
    fn job(&self, name: &str, keys: &str) -> Program {
        let mut driver = Program::start(self.hosts.command(0, PUPPET).env("RANKWISE_DEVICES", "gpu:4"));
        driver.bring_up(&format!("ray_exp_name: '{name}'\n{}", yaml(keys, "liveness_timeout: 5min")));
        self.page.await_text("section:has(.cell.idle) h2", name);
        driver
    }

    /// The value of the first sample whose line has all of `parts`.
    fn sample(&self, parts: &[&str]) -> Option<f64> {
        let text = self.dashboard.get("/metrics");
        let line = text
            .lines()
            .find(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)))?;
        line.rsplit(' ').next()?.parse().ok()
    }
}

fn print(text: &str, times: usize) -> Act {
    Act::Print(text.to_owned(), times)
}

/// Steps in which a loss falls and a reward rises.
fn train(driver: &mut Program, steps: std::ops::Range<u32>) {
    for step in steps {
        let progress = f64::from(step) / 20.0;
        let work = Act::Sleep(Duration::from_millis(60))
            .except(step as usize % 4, Act::Sleep(Duration::from_millis(120)));
        let acts = [
            work,
            Act::Barrier,
            Act::Record("loss".into(), vec![2.0 + 20.0 * (-progress).exp()]),
            Act::Record("reward".into(), vec![30.0 * progress / (1.0 + progress)]),
            print(&format!("step {step} done\n"), 1),
        ];
        driver.order(&Order::Act(Act::All(acts.into())));
    }
}

#[test]
#[ignore = "needs root and Chromium"]
fn the_page_goes_on_and_keeps_the_selection_and_every_scroll_position() {
    let machine = Machine::new();
    let (page, mut driver) = (&machine.page, machine.job("steady", "device: GPU, ranks: 4"));
    page.resize(360, 400);
    driver.fail(&Order::Act(print(&format!("{}\n", "word ".repeat(40)), 18).then(Act::Fail).on(1)));
    page.await_text(".failure", "the disk is full");
    page.eval(
        "getSelection().selectAllChildren($('.failure')), $('.failure').scrollTop = 120, $('.scroll').scrollLeft = 40, \
         $('.failure').scrollIntoView()",
    );
    let seen = "[String(getSelection()), $$('.failure').at(-1).scrollTop, $('.scroll').scrollLeft, \
                Math.round($$('.failure').at(-1).getBoundingClientRect().top / 4)]";
    let before = page.eval(seen);
    assert_eq!((&before[1], &before[2]), (&json!(120), &json!(40)));
    assert_says!(before[0], "the disk is full");

    driver.fail(&Order::Act(Act::Panic.on(2)));
    driver.order(&Order::Begin(Act::Hang.on(3)));
    page.await_text(".alerts", "Rank 3 of default");
    assert_says!(page.text(".failure"), "on purpose");
    assert_eq!(page.eval(seen), before);

    // In a text that keeps changing.
    page.eval("getSelection().setBaseAndExtent($('.alert').firstChild, 0, $('.alert').firstChild, 17)");
    let alert = page.text(".alert");
    page.await_update();
    assert_ne!(page.text(".alert"), alert);
    assert_eq!(page.eval("String(getSelection())"), "Rank 3 of default");
}

#[test]
#[ignore = "needs root and Chromium"]
fn old_figures_are_shown_as_stale_however_far_down() {
    let machine = Machine::new();
    let (page, _driver) = (&machine.page, machine.job("steady", "device: GPU, ranks: 4"));
    page.resize(360, 250);
    page.eval("scrollTo(0, 1e6)");
    let mut last_good = page.text("#connection").replace("Updated ", "");
    processes::signal(machine.dashboard.pid(), Signal::STOP);
    eventually("the server is suspended", || processes::is_stopped(machine.dashboard.pid()));
    eventually("the page is stale", || {
        let said = page.text("#connection");
        if let Some(time) = said.strip_prefix("Updated ") {
            time.clone_into(&mut last_good);
        }
        said.starts_with("Stale")
    });
    assert_says!(page.text("#connection"), format!("these figures are from {last_good}"));
    let notice = "$('#connection').getBoundingClientRect()";
    let look = format!(
        "[scrollY > 100, {notice}.top >= 0, {notice}.bottom < innerHeight, getComputedStyle($('.job')).filter]"
    );
    assert_eq!(page.eval(&look), json!([true, true, true, "grayscale(1)"]));
    assert_says!(page.eval("document.title"), "Stale");

    processes::signal(machine.dashboard.pid(), Signal::CONT);
    page.await_text("#connection", "Updated");
    assert_eq!(
        page.eval("[document.title, getComputedStyle($('.job')).filter]"),
        json!(["Rankwise", "none"])
    );
    processes::signal(machine.dashboard.pid(), Signal::KILL);
    page.await_text("#connection", "the dashboard's server does not answer");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_job_that_ends_by_a_failure_stays_with_its_cause() {
    let machine = Machine::new();
    let page = &machine.page;
    let mut finished = machine.job("finished", "device: CPU, ranks: 1");
    finished.fail(&Order::Act(Act::Fail));
    assert_eq!(finished.dismiss().finish().0, Some(0));

    let mut crashed = machine.job("crashed", "device: GPU, ranks: 4");
    train(&mut crashed, 0..12);
    crashed.send(&Order::ActOrFail(Act::Kill.on(2)));
    assert_eq!(crashed.finish().0, Some(1));
    page.await_text(".ended", "its driver exited with status 1");
    page.reload();
    assert_says!(
        page.await_text(".ended", "crashed"),
        "rank 2",
        "in `Probe::act`",
        "SIGKILL",
        "last words of rank 2",
        "loss"
    );
    assert_says!(page.text(".alerts"), "Failed at", "SIGKILL");
    assert_says!(page.eval("document.title"), "Failed: crashed");
    assert!(machine.sample(&["rankwise_job_failed_timestamp_seconds", r#"experiment="crashed""#]).is_some());
    page.take_screenshots("failed");

    for (signal, cause) in [(Signal::KILL, "it was killed"), (Signal::TERM, "its driver got SIGTERM")] {
        let driver = machine.job("signalled", "device: CPU, ranks: 1");
        page.await_update();
        processes::signal(driver.pid(), signal);
        page.await_text(".ended", cause);
    }
    page.until("$$('.job').length === 3");
    assert!(!page.text("main").contains("finished"));
    page.click("[data-dismiss]");
    page.reload();
    page.until("$$('.ended').length === 2");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_suspended_driver_has_a_card_that_says_so() {
    let machine = Machine::new();
    let (page, driver) = (&machine.page, machine.job("paused", "device: GPU, ranks: 4"));
    let silence = ["rankwise_job_unresponsive", r#"experiment="paused""#];
    assert_eq!(machine.sample(&silence), Some(0.0));
    processes::signal(driver.pid(), Signal::STOP);
    assert_says!(page.await_text(".job", "does not answer"), "paused", "It still holds default (4 ranks)");
    assert_eq!(page.eval("[$$('.cell').length, $$('.empty').length]"), json!([0, 0]));
    assert_eq!(machine.sample(&silence), Some(1.0));
    assert_eq!(machine.sample(&["rankwise_device_reserved"]), Some(1.0));

    let later = Dashboard::start(&mut machine.hosts.command(0, RANKWISE)).get("/metrics");
    assert_says!(
        later,
        format!(r#"unresponsive{{program="puppet (pid {} on h0)",experiment="puppet"}} 1"#, driver.pid())
    );
    processes::signal(driver.pid(), Signal::CONT);
    page.until("$$('.cell.idle').length === 4 && !$('.alert')");
}

#[test]
#[ignore = "needs root and Chromium"]
fn with_no_job_it_says_how_to_start_one_and_with_two_it_counts_both() {
    let machine = Machine::new();
    assert_says!(machine.page.text(".empty"), "No job is running", "rankwise run", "--head HOST:PORT");
    let free = || {
        ["rankwise_node_free_cores", "rankwise_node_free_memory_bytes"]
            .map(|name| machine.sample(&[name]).unwrap())
    };
    let keys = "device: CPU, ranks: 1, cpus_per_rank: 0.25, memory_per_rank: 64MiB";
    let _first = machine.job("first", keys);
    let [cores, memory] = free();
    let _second = machine.job("second", keys);
    assert_eq!(free(), [cores - 0.25, memory - f64::from(64 << 20)]);
    assert_says!(machine.page.text(".nodes"), format!("{} of {}", cores - 0.25, cores + 0.25));
    assert_eq!(machine.page.text(".empty"), "");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_stuck_rank_is_at_the_top_and_a_click_or_tab_opens_its_details() {
    let machine = Machine::new();
    let (page, mut driver) = (&machine.page, machine.job("grpo", "device: GPU, ranks: 4"));
    train(&mut driver, 0..if std::env::var_os("SCREENSHOTS").is_some() { 150 } else { 12 });
    page.until("$$('.plot .mean').filter((line) => line.points.length > 1).length === 2");
    assert_eq!(page.eval("[$$('.alert').length, document.title]"), json!([0, "Rankwise"]));
    page.take_screenshots("healthy");

    let pid = driver.get::<Vec<rankwise_tests::probe::Facts>>(&Order::Facts)[2].pid;
    driver.order(&Order::Begin(print("loading shard 7\n", 1).then(Act::Hang).on(2).then(Act::Reduce(3))));
    page.await_text("main > :first-child", "Rank 2 of default, on h0, has kept the others waiting");
    assert_says!(page.eval("document.title"), "(1) Rank 2 of default is straggling");
    page.until("$('.bar.straggling') && $$('.cell.waiting').length === 3");
    page.click(".cell.straggling");
    let details = page.await_text(".details", "loading shard 7");
    assert_says!(
        details,
        "Rank 2 of default",
        format!("pid {pid}"),
        "GPU 2",
        "MiB",
        "Restarts",
        "Probe::act",
        "reward"
    );
    page.take_screenshots("stuck");

    page.press(TAB);
    assert_says!(page.await_text(".details", "Rank 3 of default"), "waiting for rank 2");
    page.await_update();
    assert_eq!(page.eval("document.activeElement.textContent"), "3");
    page.press(ESCAPE);
    page.until("!$('.details')");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_restart_leaves_a_mark_and_the_history() {
    let machine = Machine::new();
    let (page, mut driver) = (&machine.page, machine.job("again", "device: GPU, ranks: 2, max_restarts: 1"));
    page.await_update();
    train(&mut driver, 0..3);
    page.until("$('.bar.running')");
    page.await_update();
    driver.fail(&Order::Act(Act::Kill.on(1)));
    driver.order(&Order::Act(Act::Record("loss".into(), vec![1.0])));
    page.reload();
    page.until("$$('.cell.idle .restarts').length === 2 && $('.plot .loss')");
    assert_says!(page.text(".failure"), "rank 1", "in `Probe::act`", "is being restarted");
    assert_eq!(page.text(".lane:has(.mark) .label b"), "1");
    let is_before_mark = "(bar) => parseFloat(bar.style.left) < parseFloat($('.mark').style.left)";
    assert_eq!(page.eval(&format!("$$('.lane:has(.mark) .bar').some({is_before_mark})")), true);
    page.take_screenshots("restarted");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_narrow_page_is_readable_and_users_text_stays_text() {
    let machine = Machine::new();
    let (page, group) = (&machine.page, "a_very_long_name_".repeat(6));
    page.resize(360, 700);
    let mut driver = Program::start(&mut machine.hosts.command(0, PUPPET));
    let awkward = "<img src=x>&amp;";
    driver.bring_up(&format!(
        "ray_exp_name: '{awkward}'\ndevice_groups: {{{group}: {{workers: default, device: CPU, ranks: 2}}}}"
    ));
    page.until("$('.cell.idle')");
    page.await_update();
    for _ in 0..25 {
        driver.order(&Order::Act(
            Act::Sleep(Duration::from_millis(30)).then(Act::Record(awkward.into(), vec![1e300])),
        ));
    }
    let coloured = "\x1b[1;31mred\x1b[0m \x1b]8;;file:///x\x07link\x1b]8;;\x07 <img src=x>\x1b[K\n";
    driver.fail(&Order::Act(print(coloured, 1).then(Act::Fail).on(0)));
    page.await_text(".failure", "| red link <img src=x>\n");
    page.click(".cell");
    page.await_text(".output", "red link <img src=x>\n");
    assert_says!(page.text("h2"), awkward);
    assert_says!(page.text(".plot"), awkward, "1.00e+300");
    let number_shows = "(b) => b.offsetWidth > 0 && b.getBoundingClientRect().right <= b.parentNode.getBoundingClientRect().right + 1";
    let look = format!(
        "[$$('img').length, document.documentElement.scrollWidth <= 360, $$('.label b').filter({number_shows}).length, \
         $('.track').offsetWidth > 200, $$('.lane:has(.bar)').map((lane) => lane.querySelectorAll('.bar').length < 5)]"
    );
    assert_eq!(page.eval(&look), json!([0, true, 2, true, [true, true]]));
    page.take_screenshots("awkward");

    let script = machine.hosts.folder().join("finetune.sh");
    std::fs::write(&script, "#!/bin/sh\nuntil [ -e go ]; do sleep 0.1; done; echo out of memory; exit 3\n")
        .unwrap();
    rankwise_tests::hosts::run(std::process::Command::new("chmod").arg("+x").arg(&script));
    let _run = Program::start(
        machine.hosts.command(0, RANKWISE).args(["run", "--rdzv-id", "7", "--no-python"]).arg(&script),
    );
    page.await_text("h2", "finetune.sh (pid ");
    page.await_update();
    std::fs::write(machine.hosts.folder().join("go"), "").unwrap();
    assert_says!(page.await_text(".ended", "finetune.sh"), "exited with status 3", "out of memory");
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_standing_head_keeps_its_failed_jobs_and_tells_of_a_suspended_driver() {
    let standing = Standing::new(2, 1);
    let start = |name: &str| {
        let mut driver = standing.driver();
        driver.bring_up(&format!(
            "ray_exp_name: {name}\n{}",
            yaml("device: CPU, ranks: 1", "liveness_timeout: 5min")
        ));
        driver
    };
    start("finished").dismiss().finish();
    let mut crashed = start("crashed");
    crashed.send(&Order::ActOrFail(Act::Fail));
    crashed.finish();

    standing.hosts.enter(2);
    let dashboard = Dashboard::start(&mut standing.driver_command(RANKWISE));
    let page = dashboard.in_browser();
    assert_says!(page.await_text(".ended", "crashed"), "exited with status 1", "the disk is full");
    let mut waiting = standing.driver();
    let holder = {
        let mut holder = standing.driver();
        holder.bring_up(&yaml("device: GPU, ranks: 4", ""));
        holder
    };
    waiting.send(&Order::Start(format!("ray_exp_name: impatient\n{}", yaml("device: GPU, ranks: 1", ""))));
    page.await_text(".job", "impatient");
    for mut driver in [waiting, holder] {
        driver.signal(Signal::INT);
        driver.finish();
    }
    let paused = start("paused");
    processes::signal(paused.pid(), Signal::STOP);
    page.await_text(".job", "Its driver does not answer");
    processes::signal(paused.pid(), Signal::KILL);
    assert_says!(page.await_text(".ended", "paused"), "without shutting down");
    page.until("$$('.job').length === 2");
}

#[test]
#[ignore = "needs root and Chromium"]
fn the_failure_of_a_job_on_many_hosts_outlasts_its_head() {
    let hosts = Hosts::new(2);
    let mut nodes = hosts.job(PUPPET);
    nodes[0].bring_up(&yaml("device: GPU, ranks: 4", ""));
    hosts.enter(1);
    let dashboard = Dashboard::start(hosts.command(1, RANKWISE).env("RANKWISE_HEAD", "h0:7600"));
    let page = dashboard.in_browser();
    page.await_update();
    nodes[0].send(&Order::ActOrFail(Act::Kill.on(3)));
    assert_says!(page.await_text(".ended", "exited with status 1"), "rank 3 (node h1", "SIGKILL");
    page.await_text("#connection", "the head at h0:7600");
    assert_says!(
        dashboard.get("/metrics"),
        "rankwise_head_unresponsive{} 1",
        "rankwise_job_failed_timestamp_seconds{"
    );
    assert_eq!(page.eval("[$$('.job').length, getComputedStyle($('.ended')).filter]"), json!([1, "none"]));
}

#[test]
#[ignore = "needs root and Chromium"]
fn a_stuck_ranks_stack_is_shown_unasked_and_any_other_when_it_is_chosen() {
    let machine = Machine::new();
    let (page, mut driver) = (&machine.page, machine.job("stuck", "device: GPU, ranks: 4"));
    driver.order(&Order::Begin(Act::Barrier.except(2, Act::Hang)));
    assert_says!(page.await_text(".stack", "tests/src/probe.rs:"), "rank 2 (node h0), in `Probe::act`");
    page.take_screenshots("stack");
    page.click(".cell.waiting");
    page.await_text(".details .stack", "Comm::barrier");
}
