//! Handles that travel, and the calls that workers make through them.

use rankwise::{Cluster, Config, ErrorKind};
use rankwise_tests::agent::{AgentGroup, Hop};
use rankwise_tests::assert_says;
use rankwise_tests::call_drills::{CONFIG, CallDrill};
use rankwise_tests::probe::{Act, ProbeGroup};
use rankwise_tests::puppet::Program;
use rankwise_tests::server::ServerGroup;

use crate::clean;

async fn cluster() -> Cluster {
    Cluster::start(Config::from_yaml(CONFIG).unwrap()).await.unwrap()
}

async fn drill(drill: CallDrill) {
    drill.run(&cluster().await).await.unwrap();
}

#[rankwise::test]
async fn a_worker_makes_every_kind_of_call() {
    drill(CallDrill::EveryCall).await;
}

#[rankwise::test]
async fn remotes_pass_through_a_workers_calls_and_are_freed() {
    drill(CallDrill::Remotes).await;
}

#[rankwise::test]
async fn all_ranks_see_one_order_that_keeps_each_callers() {
    drill(CallDrill::Order).await;
}

#[rankwise::test]
async fn an_error_names_the_rank_at_the_end_of_the_chain() {
    drill(CallDrill::Blame).await;
}

#[rankwise::test]
async fn a_constructors_handle_outlasts_restarts_of_which_each_caller_hears_once() {
    drill(CallDrill::Restarts).await;
}

#[rankwise::test]
async fn calls_are_cancelled_with_their_caller_and_still_run_on_all_ranks_or_none() {
    drill(CallDrill::Cancellation).await;
}

#[rankwise::test]
async fn a_circle_of_calls_is_an_error_that_shows_it() {
    drill(CallDrill::Circles).await;
}

#[rankwise::test]
async fn no_sliced_call_of_a_workers_is_lost_to_a_resize() {
    drill(CallDrill::Resizes).await;
}

#[rankwise::test]
async fn large_values_wait_for_room_name_a_frozen_rank_and_outlast_their_callee() {
    drill(CallDrill::Bulk).await;
}

#[rankwise::test]
async fn a_handle_is_whole_again_in_its_driver_and_says_what_it_cannot_do_elsewhere() {
    let (cluster, other) = (cluster().await, cluster().await);
    let agent = AgentGroup::spawn_in(&cluster, "two", None).await.unwrap();
    let server = ServerGroup::spawn_in(&cluster, "three").await.unwrap();
    let refused = agent.stop_another(server.clone()).await.unwrap_err();
    assert_says!(refused, "`stop` works only in the driver that has spawned `Server`");

    let text = serde_json::to_string(&server).unwrap();
    assert_eq!(serde_json::from_str::<ServerGroup>(&text).unwrap().lives().await.unwrap(), 0);
    assert_says!(
        serde_json::from_str::<ProbeGroup>(&text).unwrap_err(),
        "a handle of `Server`, and one of `Probe`"
    );
    assert_says!(serde_json::from_str::<ProbeGroup>("[1]").unwrap_err(), "no worker's handle");

    let (back, size) = agent.give_back(server.clone()).await.unwrap();
    assert_eq!(size, 3);
    back.stop().await.unwrap();
    assert_eq!(server.lives().await.unwrap_err().kind(), ErrorKind::Stopped);
    assert_says!(agent.haul(server, 8).await.unwrap_err(), "these workers were stopped");
    let stopped: ServerGroup = serde_json::from_str(&text).unwrap();
    assert_eq!(stopped.lives().await.unwrap_err().kind(), ErrorKind::Stopped);

    let foreign = ServerGroup::spawn_in(&other, "two").await.unwrap();
    assert_says!(agent.haul(foreign.clone(), 8).await.unwrap_err(), "that this process is no part of");
    assert_says!(cluster.publish("foreign", &foreign).await.unwrap_err(), "another cluster's");
}

#[rankwise::test]
async fn a_hook_may_call_its_group_through_another_and_gets_a_verdict_if_that_waits_for_it() {
    let cluster = cluster().await;
    let helper = AgentGroup::spawn_in(&cluster, "two", None).await.unwrap();
    let restarted = AgentGroup::spawn_in(&cluster, "three", None).await.unwrap();
    let to_restarted = vec![Hop { agent: restarted.clone(), rank: None }];
    let (told, mut outcomes) = tokio::sync::mpsc::unbounded_channel();
    let (go, mut goes) = tokio::sync::mpsc::unbounded_channel();
    let (in_hook, hops) = (helper.clone(), to_restarted.clone());
    restarted.on_restart(async move || {
        told.send(None).unwrap();
        goes.recv().await;
        told.send(Some(in_hook.pass(hops.clone(), Act::Barrier).on_rank(0).await)).unwrap();
        Ok(())
    });
    go.send(()).unwrap();
    restarted.restart().await.unwrap();
    assert!(outcomes.recv().await.unwrap().is_none() && outcomes.recv().await.unwrap().unwrap().is_ok());

    let meanwhile = async {
        outcomes.recv().await;
        // A new process, which has no news of this restart to be told.
        helper.restart().await.unwrap();
        let in_the_way = helper.pass(to_restarted, Act::Barrier).on_rank(0).start().await;
        go.send(()).unwrap();
        in_the_way.await.unwrap_err()
    };
    let (done, circle) = tokio::join!(restarted.restart(), meanwhile);
    done.unwrap();
    assert_says!(circle, "is behind the `on_restart` hook of group `three`");
}

#[rankwise::test]
async fn a_hooks_call_behind_an_across_with_its_own_group_gets_a_verdict() {
    let cluster = cluster().await;
    let other = ProbeGroup::spawn_in(&cluster, "two", None).await.unwrap();
    let restarted = ProbeGroup::spawn_in(&cluster, "three", None).await.unwrap();
    let (told, mut outcomes) = tokio::sync::mpsc::unbounded_channel();
    let in_hook = other.clone();
    restarted.on_restart(async move || {
        let _ = told.send(in_hook.echo(1).await);
        Ok(())
    });
    let meeting = || Act::Across("two".into(), "three".into());
    let waiting = other.act(meeting()).start().await;
    restarted.act_again(Act::InLife(0, Box::new(Act::Kill)).then(meeting())).await.unwrap();
    waiting.await.unwrap();
    let circle = outcomes.recv().await.unwrap().unwrap_err();
    assert_eq!(circle.kind(), ErrorKind::Deadlock);
    assert_says!(circle, "waits in a collective for the `on_restart` hook of group `three`");
}

#[test]
fn the_rollouts_example_loses_a_reward_replica_and_is_still_exact() {
    let (status, output) = Program::start(&mut clean(env!("CARGO_BIN_EXE_rollouts-under-test"))).finish();
    assert_eq!(status, Some(0), "{output}");
    assert_says!(output, "was killed by SIGKILL", "all 48 episodes equal those of one process");
}
