use rankwise::worker;

#[derive(Default)]
struct Borrowed;
#[worker]
impl Borrowed {
    #[function]
    fn f(&self, _: &str) {}
}

#[derive(Default)]
struct Opaque;
#[worker]
impl Opaque {
    #[function]
    fn f(&self) -> impl Sized {}
}

#[derive(Default)]
struct Itself;
#[worker]
impl Itself {
    #[function]
    fn f(&self, _: Vec<Self>) {}
}

#[derive(Default)]
struct Consumed;
#[worker]
impl Consumed {
    #[function]
    fn f(self) {}
}

#[derive(Default)]
struct Generic;
#[worker]
impl Generic {
    #[function]
    fn f<T>(&self, _: T) {}
}

#[derive(Default)]
struct LateContext;
#[worker]
impl LateContext {
    #[function]
    fn f(&self, _: u8, _: &rankwise::Context) {}
}

#[derive(Default)]
struct Reserved;
#[worker]
impl Reserved {
    #[function]
    fn spawn(&self) {}
}

#[derive(Default)]
struct MarkedNew;
#[worker]
impl MarkedNew {
    #[function]
    fn new() -> Self { Self }
}

#[derive(Default)]
struct NewOnSelf;
#[worker]
impl NewOnSelf {
    fn new(&self) -> Self { Self }
}

#[derive(Default)]
struct Unsafe;
#[worker]
impl Unsafe {
    #[function]
    unsafe fn f(&self) {}
}

#[derive(Default)]
struct SnapshotArgument;
#[worker]
impl SnapshotArgument {
    #[snapshot]
    fn f(&self, _: u8) {}
    #[restore]
    fn g(&mut self, _: ()) {}
}

#[derive(Default)]
struct RestoreNothing;
#[worker]
impl RestoreNothing {
    #[snapshot]
    fn f(&self) {}
    #[restore]
    fn g(&mut self) {}
}

fn main() {}
