//! How arguments are dealt and results joined.

use std::collections::{BTreeMap, HashMap};

use std::collections::VecDeque;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use rankwise::{Cluster, Config, Context, ErrorKind, Split, worker};
use rankwise_tests::assert_says;
use serde::{Deserialize, Serialize};

type Numbers = Vec<i64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Split)]
struct Batch {
    names: Vec<String>,
    #[split(rows)]
    pairs: Vec<u8>,
    weights: Option<VecDeque<i128>>,
    #[whole]
    step: Vec<u8>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Tally(usize);

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        Self(tallies.map(|tally| tally.0).sum())
    }
}

fn every_nth(world_size: usize, rank: usize, (numbers, add): &(Numbers, i64)) -> (Numbers, i64) {
    (numbers.iter().copied().skip(rank).step_by(world_size).collect(), *add)
}

fn largest(ranks: Vec<usize>) -> usize {
    ranks.into_iter().max().unwrap()
}

fn listing(ranks: Vec<usize>) -> String {
    format!("{ranks:?}")
}

#[derive(Default)]
struct Dealer {
    calls: usize,
}

#[worker]
impl Dealer {
    #[function(dispatch = "slice")]
    fn parts(&self, numbers: Numbers, label: String, #[whole] table: Vec<u8>) -> (Numbers, String, Vec<u8>) {
        (numbers, label, table)
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn mirror(
        &self,
        batch: Batch,
        shared: Arc<[u16]>,
        boxed: Box<[bool]>,
    ) -> (Batch, Arc<[u16]>, Box<[bool]>) {
        (batch, shared, boxed)
    }

    #[function(dispatch = "slice", skip_empty)]
    fn busy(&mut self, ctx: &Context, _numbers: Numbers) -> usize {
        self.calls += 1;
        ctx.rank()
    }

    #[function(dispatch = every_nth)]
    fn strided(&self, numbers: Numbers, add: i64) -> Numbers {
        numbers.iter().map(|number| number + add).collect()
    }

    #[function(execute = "first")]
    fn lone(&mut self, ctx: &Context) -> usize {
        self.calls += 1;
        ctx.rank()
    }

    #[function(collect = "first")]
    async fn chorus(&mut self, ctx: &Context) -> usize {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        self.calls += 1;
        ctx.rank()
    }

    #[function]
    fn calls(&self) -> usize {
        self.calls
    }

    #[function(dispatch = "slice", collect = "mean")]
    fn mean(&self, values: Vec<f64>) -> (f64, Vec<f32>) {
        (values.iter().sum::<f64>() / values.len() as f64, vec![1.0])
    }

    #[function(collect = "sum")]
    fn sums(&self, ctx: &Context, each: u8) -> (u8, Vec<usize>) {
        (each, vec![ctx.rank(), 1])
    }

    #[function(collect = "sum")]
    fn counts(&self, ctx: &Context, each: u8) -> HashMap<String, u8> {
        [("all".to_owned(), each), (format!("rank {}", ctx.rank() % 2), 1)].into()
    }

    /// A rank's last even value, and its last odd one, if it has such.
    #[function(dispatch = "slice", collect = "mean")]
    fn means(&self, values: Vec<u8>) -> BTreeMap<u8, f64> {
        values.iter().map(|value| (value % 2, f64::from(*value))).collect()
    }

    #[function(collect = "sum")]
    fn tally(&self) -> Tally {
        Tally(2)
    }

    #[function(collect = largest)]
    fn last_rank(&self, ctx: &Context) -> usize {
        ctx.rank()
    }

    #[function(collect = listing, output = String)]
    fn roll(&self, ctx: &Context) -> usize {
        ctx.rank()
    }

    #[function(execute = "first")]
    fn nested(&self, value: Option<Option<u8>>) -> Option<Option<u8>> {
        value.map(|_| None)
    }
}

async fn dealers(ranks: usize) -> (Cluster, DealerGroup) {
    let cluster = Cluster::start(Config::cpu(ranks)).await.unwrap();
    let dealer = DealerGroup::spawn(&cluster).await.unwrap();
    (cluster, dealer)
}

#[rankwise::test]
async fn seventeen_items_on_eight_ranks_go_once_and_in_order() {
    let (_cluster, dealer) = dealers(8).await;
    let parts = dealer.parts((0..17).collect(), "all".into(), vec![1, 2]).await.unwrap();
    assert_eq!(parts.iter().map(|part| part.0.len()).collect::<Vec<_>>(), [3, 2, 2, 2, 2, 2, 2, 2]);
    assert_eq!(parts.iter().flat_map(|part| part.0.clone()).collect::<Vec<_>>(), (0..17).collect::<Vec<_>>());
    assert!(parts.iter().all(|(_, label, table)| label == "all" && table == &[1, 2]));
}

#[rankwise::test]
async fn each_mode_runs_the_ranks_that_it_should() {
    let (_cluster, dealer) = dealers(4).await;
    assert_eq!(dealer.parts(vec![1, 2], String::new(), vec![]).await.unwrap().len(), 4);
    assert_eq!(dealer.busy(vec![1, 2]).await.unwrap(), [0, 1]);
    assert_eq!(dealer.busy(vec![]).await.unwrap(), [0]);
    assert_eq!(dealer.lone().await.unwrap(), 0);
    assert_eq!(dealer.chorus().await.unwrap(), 0);
    assert_eq!(dealer.lone().on_rank(3).await.unwrap(), 3);
    assert_eq!(dealer.busy(vec![1, 2, 3]).on_rank(2).await.unwrap(), [2]);
    assert_eq!(dealer.calls().await.unwrap(), [4, 2, 2, 2]);
    assert_eq!(
        dealer.strided((0..6).collect(), 10).await.unwrap(),
        [vec![10, 14], vec![11, 15], vec![12], vec![13]]
    );
    assert_says!(dealer.lone().on_rank(4).await.unwrap_err(), "there is no rank 4; the last is 3");
}

#[rankwise::test]
async fn each_collect_mode_joins_its_way() {
    let (_cluster, dealer) = dealers(3).await;
    assert_eq!(dealer.mean(vec![1.0, 2.0, 3.0, 10.0]).await.unwrap(), (4.0, vec![1.0]));
    assert_eq!(dealer.mean(vec![5.0]).await.unwrap().0, 5.0, "empty parts, whose means are NaN, are ignored");
    assert_eq!(dealer.sums(7).await.unwrap(), (21, vec![3, 3]));
    assert_says!(dealer.sums(100).await.unwrap_err(), "the sum overflows `u8`");
    let counts = [("all", 21), ("rank 0", 2), ("rank 1", 1)].map(|(key, count)| (key.to_owned(), count));
    assert_eq!(dealer.counts(7).await.unwrap(), counts.into());
    assert_says!(dealer.counts(100).await.unwrap_err(), "the sum overflows `u8`");
    assert_eq!(dealer.means(vec![2, 2, 8, 5]).await.unwrap(), [(0, 4.0), (1, 5.0)].into());
    assert_eq!(dealer.tally().await.unwrap(), Tally(6));
    assert_eq!(dealer.last_rank().await.unwrap(), 2);
    assert_eq!(dealer.roll().await.unwrap(), "[0, 1, 2]");
}

#[rankwise::test]
async fn what_cannot_arrive_unchanged_is_refused() {
    let (_cluster, dealer) = dealers(2).await;
    let batch = |pairs| Batch { names: vec![String::new(); 2], pairs, weights: None, step: vec![] };
    let unequal = dealer.mirror(batch(vec![]), [1].into(), [true].into()).await.unwrap_err();
    assert_eq!((unequal.kind(), unequal.group()), (ErrorKind::Argument, Some("default")));
    assert_says!(unequal, "Dealer::mirror", "`batch` has 2 items, but `shared` has 1");
    assert_says!(
        dealer.mirror(batch(vec![0; 3]), [1, 2].into(), [true; 2].into()).await.unwrap_err(),
        "`pairs` has 3 values"
    );
    assert_eq!(dealer.nested(Some(None)).await.unwrap_err().kind(), ErrorKind::Argument);
    assert_says!(dealer.nested(Some(Some(1))).await.unwrap_err(), "the result cannot be sent", "Some(None)");
    assert_eq!(dealer.nested(None).await.unwrap(), None);
}

fn batches() -> impl Strategy<Value = (Batch, Arc<[u16]>, Box<[bool]>)> {
    let items = prop::collection::vec(any::<(String, [u8; 2], i128, u16, bool)>(), 0..12);
    (items, any::<bool>(), any::<Vec<u8>>()).prop_map(|(items, weighted, step)| {
        let batch = Batch {
            names: items.iter().map(|item| item.0.clone()).collect(),
            pairs: items.iter().flat_map(|item| item.1).collect(),
            weights: weighted.then(|| items.iter().map(|item| item.2).collect()),
            step,
        };
        (batch, items.iter().map(|item| item.3).collect(), items.iter().map(|item| item.4).collect())
    })
}

#[rankwise::test]
fn slicing_and_flattening_give_back_any_batch() {
    // A runtime with neither timers nor sockets: the framework needs nothing from the caller's.
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for ranks in [1, 2, 5] {
        let (_cluster, dealer) = runtime.block_on(dealers(ranks));
        let config = ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..Default::default()
        };
        let mirrors = |sent: (Batch, Arc<[u16]>, Box<[bool]>)| {
            let (batch, shared, boxed) = sent.clone();
            prop_assert_eq!(
                runtime
                    .block_on(dealer.mirror(batch, shared, boxed).timeout(rankwise_tests::PATIENCE))
                    .unwrap(),
                sent
            );
            Ok(())
        };
        TestRunner::new(config).run(&batches(), mirrors).unwrap();
    }
}
