use rankwise::worker;

#[derive(Default)]
struct SliceFirst;
#[worker]
impl SliceFirst {
    #[function(dispatch = "slice", execute = "first")]
    fn f(&self, _: Vec<u8>) {}
}

#[derive(Default)]
struct CollectOne;
#[worker]
impl CollectOne {
    #[function(execute = "first", collect = "sum")]
    fn f(&self) {}
}

#[derive(Default)]
struct NoArgument;
#[worker]
impl NoArgument {
    #[function(dispatch = "slice")]
    fn f(&self) {}
}

#[derive(Default)]
struct SkipEmpty;
#[worker]
impl SkipEmpty {
    #[function(skip_empty)]
    fn f(&self) {}
}

#[derive(Default)]
struct Output;
#[worker]
impl Output {
    #[function(output = u8)]
    fn f(&self) {}
}

#[derive(Default)]
struct Whole;
#[worker]
impl Whole {
    #[function]
    fn f(&self, #[whole] _: Vec<u8>) {}
}

#[derive(Default)]
struct WholeUnmarked;
#[worker]
impl WholeUnmarked {
    fn f(&self, #[whole] _: Vec<u8>) {}
}

#[derive(Default)]
struct OtherRole;
#[worker(group = "a")]
impl OtherRole {
    #[function(group = "b")]
    fn f(&self) {}
}

#[derive(Default)]
struct TwoMarks;
#[worker]
impl TwoMarks {
    #[function]
    #[snapshot]
    fn f(&self) {}
}

#[derive(Default)]
struct SnapshotAlone;
#[worker]
impl SnapshotAlone {
    #[snapshot]
    fn f(&self) {}
}

#[derive(Default)]
struct RestoreAlone;
#[worker]
impl RestoreAlone {
    #[restore]
    fn f(&mut self, _: u8) {}
}

#[derive(Default)]
struct TwoSnapshots;
#[worker]
impl TwoSnapshots {
    #[snapshot]
    fn f(&self) {}
    #[snapshot]
    fn g(&self) {}
}

#[derive(Default)]
struct SnapshotOption;
#[worker]
impl SnapshotOption {
    #[snapshot(often)]
    fn f(&self) {}
}

struct TwoLayouts;

#[worker]
impl TwoLayouts {
    #[snapshot(replicated, sharded)]
    fn f(&self) {}
}

fn main() {}
