use rankwise::{Stream, worker};

#[derive(Default)]
struct ChunkAlone;
#[worker]
impl ChunkAlone {
    #[function(dispatch = "slice", chunk = 4)]
    fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct EmptyChunk;
#[worker]
impl EmptyChunk {
    #[function(dispatch = "balance", chunk = 0)]
    fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct BalanceFirst;
#[worker]
impl BalanceFirst {
    #[function(dispatch = "balance", collect = "first")]
    fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct BalanceAny;
#[worker]
impl BalanceAny {
    #[function(dispatch = "balance", execute = "any")]
    fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct BalanceConcurrent;
#[worker]
impl BalanceConcurrent {
    #[function(dispatch = "balance", concurrent)]
    async fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct ConcurrentMut;
#[worker]
impl ConcurrentMut {
    #[function(concurrent)]
    async fn f(&mut self) {}
}

#[derive(Default)]
struct ConcurrentBlocking;
#[worker]
impl ConcurrentBlocking {
    #[function(concurrent)]
    fn f(&self) {}
}

#[derive(Default)]
struct OverFirst;
#[worker]
impl OverFirst {
    #[function(over = "dp", execute = "first")]
    fn f(&self) {}
}

#[derive(Default)]
struct OverUnquoted;
#[worker]
impl OverUnquoted {
    #[function(over = dp)]
    fn f(&self, _items: Vec<u8>) {}
}

#[derive(Default)]
struct StreamRetry;
#[worker]
impl StreamRetry {
    #[function(retry)]
    fn f(&self) -> impl Stream<Item = u8> { futures::stream::empty() }
}

#[derive(Default)]
struct StreamSum;
#[worker]
impl StreamSum {
    #[function(collect = "sum")]
    fn f(&self) -> impl Stream<Item = u8> { futures::stream::empty() }
}

#[derive(Default)]
struct StreamBalance;
#[worker]
impl StreamBalance {
    #[function(dispatch = "balance")]
    fn f(&self, items: Vec<u8>) -> impl Stream<Item = u8> { futures::stream::iter(items) }
}

fn main() {}
