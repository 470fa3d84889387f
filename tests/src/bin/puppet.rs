//! A driver that does what its standard input says.

use rankwise_tests::server::{Rows, ServerGroup};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt, TryStreamExt};
use rankwise::{Cluster, Config, Error, ErrorKind};
use rankwise_tests::agent::AgentGroup;
use rankwise_tests::probe::ProbeGroup;
use rankwise_tests::puppet::{ANSWER, Fault, Order};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

#[derive(Default)]
struct Puppet {
    cluster: Option<Cluster>,
    probes: Vec<ProbeGroup>,
    turn: usize,
    streams: Vec<rankwise::Streaming<usize>>,
    served: Option<ServerGroup>,
    hoarded: Option<rankwise::Streaming<(usize, u64)>>,
    stored: Option<rankwise::Remote<Rows>>,
    background: JoinSet<Result<(), Error>>,
    joining: Arc<AtomicBool>,
    hauled: Arc<AtomicUsize>,
}

fn answer(outcome: Result<Value, Error>) {
    let fault = |error: Error| Fault {
        kind: error.kind(),
        group: error.group().map(str::to_owned),
        rank: error.rank(),
        node: error.node().map(str::to_owned),
        text: error.to_string(),
    };
    println!("{ANSWER}{}", json!(outcome.map_err(fault)));
}

async fn swamp(probe: &ProbeGroup, number: u64) -> Result<(), Error> {
    let call = probe.echo(number);
    let outcome = match number % 4 {
        0 => call.start().await.now_or_never().unwrap_or(Ok(number)),
        1 => call.timeout(Duration::from_micros(number % 5000)).await,
        _ => call.await,
    };
    outcome
        .map(|echo| assert_eq!(echo, number))
        .or_else(|error| if error.kind() == ErrorKind::Timeout { Ok(()) } else { Err(error) })
}

impl Puppet {
    async fn server(&self, role: &str) -> Result<ServerGroup, Error> {
        ServerGroup::spawn_in(self.cluster.as_ref().expect("a cluster"), role).await
    }

    async fn obey(&mut self, order: Order) -> Result<Value, Error> {
        let probe = || self.probes[self.turn].clone();
        let served = || self.served.clone().expect("a server");
        match order {
            Order::Start(yaml) => self.cluster = Some(Cluster::start(Config::from_yaml(&yaml)?).await?),
            Order::Spawn(role, act) => {
                self.probes
                    .push(ProbeGroup::spawn_in(self.cluster.as_ref().expect("a cluster"), &role, act).await?);
                self.turn = self.probes.len() - 1;
            }
            Order::LimitRelays(most) => rankwise::__private::limit_relays(most),
            Order::Turn(turn) => self.turn = turn,
            Order::Facts => return Ok(json!(probe().facts().await?)),
            Order::Act(act) | Order::ActOrFail(act) => probe().act(act).await?,
            Order::ActTwice(first, second) => probe().act_twice(first, second).await?,
            Order::Stream(acts) => {
                let items: Vec<_> = probe().act_in_turn(acts).await?.collect().await;
                let error = items.iter().find_map(|item| Some(item.as_ref().err()?.to_string()));
                return Ok(json!((items.iter().flatten().count(), error)));
            }
            Order::Begin(act) => drop(self.background.spawn(probe().act(act).start().await)),
            Order::OnDrop(act) => probe().arrange(Some(act), None).await?,
            Order::Haul(len) => {
                let probe = probe();
                let joining = self.joining.clone();
                let hauled = self.hauled.clone();
                self.background.spawn(async move {
                    for _ in 0..1000 {
                        assert_eq!(probe.exchange("x".repeat(len), len).await?.len(), len);
                        hauled.fetch_add(1, Ordering::Relaxed);
                        if joining.load(Ordering::Relaxed) {
                            break;
                        }
                    }
                    Ok(())
                });
            }
            Order::Receive(len) => assert_eq!(probe().exchange(String::new(), len).await?.len(), len),
            Order::Hauled => return Ok(json!(self.hauled.load(Ordering::Relaxed))),
            Order::Join => {
                self.joining.store(true, Ordering::Relaxed);
                std::mem::take(&mut self.background)
                    .join_all()
                    .await
                    .into_iter()
                    .collect::<Result<(), _>>()?;
            }
            Order::Swamp(count) => {
                let probe = probe();
                futures::stream::iter(0..count)
                    .map(Ok)
                    .try_for_each_concurrent(2000, |number| swamp(&probe, number))
                    .await?;
            }
            Order::Time(count) => {
                let (probe, mut times) = (probe(), Vec::new());
                for number in 0..count as u64 {
                    let start = Instant::now();
                    assert_eq!(probe.echo(number).await?, number);
                    times.push(start.elapsed());
                }
                return Ok(json!(times));
            }
            Order::TakeCtrlC(act) => {
                let ctrl_c = rankwise::take_over_ctrl_c()?;
                answer(Ok(Value::Null));
                ctrl_c.await;
                probe().act(act).await?;
            }
            Order::HandleUsr1 => {
                let mut signal = signal(SignalKind::user_defined1()).expect("a handler");
                answer(Ok(Value::Null));
                signal.recv().await;
            }
            Order::Store(role, pieces) => {
                self.stored = Some(self.server(&role).await?.store_in_pieces((0..pieces).collect()).await?)
            }
            Order::Fetch => {
                return Ok(json!(self.stored.as_ref().expect("a value").fetch().await?.ids.len()));
            }
            Order::BeginLoad(role, act) => {
                let load = self.server(&role).await?.load_after(self.stored.clone().expect("a value"), act);
                self.background.spawn(load.start().await.map(|loaded| loaded.map(drop)));
            }
            Order::Balance(items, limit) => {
                let call = self.server("default").await?.add_one_by_one((0..items).collect(), vec![1; 128]);
                assert!(call.timeout(limit).await?.into_iter().eq(1..=items));
            }
            Order::Drill(drill) => drill.run(self.cluster.as_ref().expect("a cluster")).await?,
            Order::CallDrill(drill) => drill.run(self.cluster.as_ref().expect("a cluster")).await?,
            Order::HaulBetween(from, to, size) => {
                let agent =
                    AgentGroup::spawn_in(self.cluster.as_ref().expect("a cluster"), &from, None).await?;
                agent.haul(self.server(&to).await?, size).await?;
            }
            Order::Publish(name) => {
                let server = self.served.insert(self.server("default").await?);
                self.cluster.as_ref().expect("a cluster").publish(&name, server).await?;
            }
            Order::Attach(name) => self.served = Some(rankwise::attach(&name).await?),
            Order::Count(end) => {
                let numbers: Vec<_> = served().count(end, None, None).on_rank(0).await?.try_collect().await?;
                return Ok(json!(numbers.iter().map(|(_, number)| number).sum::<u64>()));
            }
            Order::Hoard => {
                let stream = self.hoarded.insert(served().count(u64::MAX, None, None).await?);
                stream.next().await.expect("an item")?;
            }
            Order::Drain => {
                self.hoarded.take().expect("a stream").take(1 << 20).try_for_each(async |_| Ok(())).await?
            }
            Order::Serve(act) => drop(served().anywhere(Some(act)).await?),
            Order::OpenStream => self
                .streams
                .push(ServerGroup::spawn(self.cluster.as_ref().expect("a cluster")).await?.stall().await?),
            Order::Exit(status) => std::process::exit(status),
            Order::Panic => panic!("the driver panics on purpose"),
        }
        Ok(Value::Null)
    }
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let mut puppet = Puppet::default();
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = orders.next_line().await? {
        let order: Order = serde_json::from_str(&line)?;
        let must_succeed = matches!(order, Order::ActOrFail(_));
        match puppet.obey(order).await {
            Err(error) if must_succeed => return Err(error.into()),
            outcome => answer(outcome),
        }
    }
    Ok(())
}
