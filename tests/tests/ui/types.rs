use rankwise::worker;

struct Opaque;

#[derive(Default)]
struct NotSerde;
#[worker]
impl NotSerde {
    #[function]
    fn f(&self, _: Opaque) {}
}

#[derive(Default)]
struct NothingToCut;
#[worker]
impl NothingToCut {
    #[function(dispatch = "slice")]
    fn f(&self, _: String) {}
}

#[derive(Default)]
struct Flatten;
#[worker]
impl Flatten {
    #[function(collect = "flatten")]
    fn f(&self) -> u8 { 0 }
}

#[derive(Default)]
struct Sum;
#[worker]
impl Sum {
    #[function(collect = "sum")]
    fn f(&self) -> bool { true }
}

#[derive(Default)]
struct Mean;
#[worker]
impl Mean {
    #[function(collect = "mean")]
    fn f(&self) -> u8 { 0 }
}

struct NoConstructor;
#[worker]
impl NoConstructor {}

#[derive(Default)]
struct WrongConstructor;
#[worker]
impl WrongConstructor {
    fn new() -> u8 { 0 }
}

#[derive(Default)]
struct Mismatch;
#[worker]
impl Mismatch {
    #[snapshot]
    fn f(&self) -> u8 { 0 }
    #[restore]
    fn g(&mut self, _: u16) {}
}

#[derive(rankwise::Split)]
struct Scalar(Vec<u8>, u8);

#[worker(group = "a")]
#[derive(Default)]
struct GroupTwice;
#[worker(group = "b")]
impl GroupTwice {
}

#[worker(group = "a")]
#[derive(Default)]
struct RoleOnStruct;
#[worker]
impl RoleOnStruct {
    #[function(group = "b")]
    fn f(&self) {}
}

#[derive(Default)]
struct Uncut(u64);

#[worker]
impl Uncut {
    #[snapshot(sharded)]
    fn save(&self) -> u64 {
        self.0
    }

    #[restore]
    fn load(&mut self, state: u64) {
        self.0 = state;
    }
}

fn main() {}
