use rankwise::worker;

#[derive(Default)]
struct Misspelt;
#[worker]
impl Misspelt {
    #[function(dispach = "slice")]
    fn f(&self) {}
}

#[derive(Default)]
struct UnknownMode;
#[worker]
impl UnknownMode {
    #[function(collect = "flaten")]
    fn f(&self) {}
}

#[derive(Default)]
struct Unquoted;
#[worker]
impl Unquoted {
    #[function(dispatch = slice)]
    fn f(&self) {}
}

#[derive(Default)]
struct CustomExecute;
#[worker]
impl CustomExecute {
    #[function(execute = mine)]
    fn f(&self) {}
}

#[derive(Default)]
struct NoValue;
#[worker]
impl NoValue {
    #[function(collect)]
    fn f(&self) {}
}

#[derive(Default)]
struct FlagValue;
#[worker]
impl FlagValue {
    #[function(retry = true)]
    fn f(&self) {}
}

#[derive(Default)]
struct Twice;
#[worker]
impl Twice {
    #[function(retry, retry)]
    fn f(&self) {}
}

#[derive(Default)]
struct WorkerOption;
#[worker(role = "a")]
impl WorkerOption {
}

#[derive(Default)]
struct NoRoles;
#[worker(group = [])]
impl NoRoles {
}

#[derive(Default)]
struct RoleTwice;
#[worker(group = ["a", "a"])]
impl RoleTwice {
}

#[derive(Default)]
struct BareRole;
#[worker(group = a)]
impl BareRole {
}

fn main() {}
