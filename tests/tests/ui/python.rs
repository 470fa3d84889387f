use rankwise::worker;

#[worker]
trait Unnamed {}

#[worker(python = "Scorer")]
trait NoModule {}

#[worker(python = "src/rewards.py")]
trait AFile {}

#[worker(pyton = "a.B")]
trait Misspelt {}

struct OnImpl;
#[worker(python = "a.B")]
impl OnImpl {}

#[worker(python = "a.B")]
trait Generic<T> {}

#[worker(python = "a.B")]
trait Inherits: Clone {}

#[worker(python = "a.B")]
trait Constant {
    const LIMIT: u8;
}

#[worker(python = "a.B")]
trait HasBody {
    #[function]
    fn f(&self) {}
}

#[worker(python = "a.B")]
trait Unmarked {
    fn f(&self);
}

#[worker(python = "a.B")]
trait NewReturns {
    fn new() -> u8;
}

#[worker(python = "a.B")]
trait TakesContext {
    #[function]
    fn f(&self, ctx: &rankwise::Context);
}

#[worker(python = "a.B")]
trait Borrows {
    #[function]
    fn f(&self, text: &str);
}

#[worker(python = "a.B")]
trait NoSuchRole {
    #[function(group = "other")]
    fn f(&self);
}

struct Opaque;
#[worker(python = "a.B")]
trait CannotTravel {
    #[function]
    fn f(&self) -> Opaque;
}

#[worker(python = "a.B")]
trait PythonsNameForNew {
    fn __init__(&self);
}

fn main() {}
