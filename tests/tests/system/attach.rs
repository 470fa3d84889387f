//! Programs that attach to a job.

use rankwise::{Cluster, ErrorKind};
use rankwise_tests::probe::Act;
use rankwise_tests::processes;
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::server::ServerGroup;
use rankwise_tests::{assert_says, cpu};
use rustix::process::Signal;

use crate::{await_touch, puppet};

/// Names are shared by all jobs of a user on the machine.
fn fresh_name() -> String {
    format!("a name/{:x}", fastrand::u64(..))
}

fn job(settings: &str) -> (Program, String) {
    let (mut job, name) = (puppet(&[]), fresh_name());
    job.order(&Order::Start(yaml("device: CPU, ranks: 2", settings)));
    job.order(&Order::Publish(name.clone()));
    (job, name)
}

fn attached(name: &str) -> Program {
    let mut client = puppet(&[]);
    client.order(&Order::Attach(name.to_owned()));
    client
}

#[test]
fn a_second_program_streams_from_a_job_and_gets_an_error_when_that_ends() {
    for is_killed in [false, true] {
        let (mut job, name) = job("");
        let mut client = attached(&name);
        assert_eq!(client.get::<u64>(&Order::Count(5000)), 4999 * 2500);
        let failed = client.fail(&Order::Serve(Act::Fail));
        assert_eq!((failed.kind, failed.group.as_deref()), (ErrorKind::Method, Some("default")));

        let folder = tempfile::tempdir().unwrap();
        let here = folder.path().join("here");
        let everywhere = Act::Shell(format!("touch '{}.0'", here.display()));
        client.send(&Order::Serve(everywhere.then(Act::AwaitCancel).then(Act::Hang)));
        await_touch(&here, 1);
        if is_killed {
            processes::signal(job.pid(), Signal::KILL);
        } else {
            job.dismiss();
        }
        assert_eq!(client.answer::<()>().unwrap_err().kind, ErrorKind::Stopped);
        job.status();
        assert_says!(client.fail(&Order::Count(1)).text, "the job has ended");
        assert_says!(client.fail(&Order::Attach(name)).text, "no job of yours on this machine has published");
    }
}

#[test]
fn a_client_that_dies_freezes_or_stops_reading_harms_nobody() {
    let (mut job, name) = job("");
    for signal in [Some(Signal::KILL), Some(Signal::STOP), None] {
        let mut client = attached(&name);
        client.order(&Order::Hoard);
        if let Some(signal) = signal {
            processes::signal(client.pid(), signal);
        }
        assert_eq!(job.get::<u64>(&Order::Count(3)), 3);
        if signal != Some(Signal::KILL) {
            processes::signal(client.pid(), Signal::CONT);
            assert_says!(client.fail(&Order::Drain).text, "was not read for 3s while other calls waited");
            assert_eq!(client.get::<u64>(&Order::Count(3)), 3);
        }
    }
}

#[test]
fn a_client_notices_a_driver_that_is_suspended() {
    let (job, name) = job("liveness_timeout: 2s");
    let mut client = attached(&name);
    processes::signal(job.pid(), Signal::STOP);
    let fault = client.fail(&Order::Count(3));
    assert_eq!(fault.kind, ErrorKind::Network);
    assert_says!(fault.text, "has not answered for 2s");
}

/// What another program's source might say.
mod elsewhere {
    macro_rules! declare {
        ($name:ident, $($function:tt)*) => {
            #[derive(Default)]
            pub struct $name;

            #[rankwise::worker]
            impl $name {
                $($function)*
            }
        };
    }

    declare!(
        Subset,
        #[function(dispatch = "slice")]
        fn parts(ids: std::vec::Vec<u64>) -> Vec<u64> {
            ids
        }
    );
    declare!(
        Missing,
        #[function]
        fn absent() {}
    );
    declare!(
        Whole,
        #[function]
        fn parts(ids: Vec<u64>) -> Vec<u64> {
            ids
        }
    );
    declare!(
        Narrow,
        #[function(dispatch = "slice")]
        fn parts(ids: Vec<u32>) -> Vec<u32> {
            ids
        }
    );
}

#[rankwise::test]
async fn a_client_declares_what_it_calls_and_a_mismatch_names_the_function() {
    let (_job, name) = job("");
    let subset: elsewhere::SubsetGroup = rankwise::attach(&name).await.unwrap();
    assert_eq!(
        (subset.parts(vec![1, 2, 3]).await.unwrap(), subset.world_size()),
        (vec![vec![1, 2], vec![3]], 2)
    );
    assert_eq!(subset.stop().await.unwrap_err().kind(), ErrorKind::Config);

    assert_says!(
        rankwise::attach::<elsewhere::MissingGroup>(&name).await.unwrap_err(),
        "`Missing::absent` is declared here"
    );
    let other_option = rankwise::attach::<elsewhere::WholeGroup>(&name).await.unwrap_err();
    assert_says!(other_option, "`Whole::parts` is not declared as in the job: its `dispatch` differs");
    let other_type = rankwise::attach::<elsewhere::NarrowGroup>(&name).await.unwrap_err();
    assert_says!(other_type, "`Narrow::parts`", "`ids` is `Vec<u32>` here, and `Vec<u64>` there");

    drop(subset);
    let rows = rankwise::attach::<ServerGroup>(&name).await.unwrap().store(vec![1, 2, 3]).await.unwrap();
    let server: ServerGroup = rankwise::attach(&name).await.unwrap();
    assert_eq!(server.load(rows.clone()).await.unwrap(), [vec![1, 2], vec![3]]);
    assert_eq!(rows.fetch().await.unwrap().ids, [1, 2, 3]);
    drop(server.store_tally().await.unwrap());
    rankwise_tests::drills::until("the value is freed", async || server.tallies().await.unwrap() == 0).await;
}

#[rankwise::test]
async fn a_name_has_one_job_which_may_give_it_another_handle() {
    let name = fresh_name();
    let mut jobs = Vec::new();
    for ranks in [1, 2] {
        let cluster = Cluster::start(cpu(ranks, 0).build().unwrap()).await.unwrap();
        jobs.push((ServerGroup::spawn(&cluster).await.unwrap(), cluster));
    }
    let [(first, cluster), (second, other)] = &jobs[..] else { unreachable!() };
    cluster.publish(&name, first).await.unwrap();
    assert_says!(
        other.publish(&name, second).await.unwrap_err(),
        "another job on this machine has published"
    );

    first.note("first".into()).await.unwrap();
    cluster.publish(&name, &ServerGroup::spawn(cluster).await.unwrap()).await.unwrap();
    let attached: ServerGroup = rankwise::attach(&name).await.unwrap();
    assert_eq!(attached.note("later".into()).await.unwrap(), [["later"]]);

    cluster.shutdown().await.unwrap();
    other.publish(&name, second).await.unwrap();
    assert_eq!(rankwise::attach::<ServerGroup>(&name).await.unwrap().world_size(), 2);
}
