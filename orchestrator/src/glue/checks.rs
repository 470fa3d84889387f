//! What the macros leave for the compiler to check, because it needs types.

use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::SnapshotFunctions;
use rankwise_proto::state::StateLayout;

/// Holds when `Self` is `Saved`.
#[diagnostic::on_unimplemented(
    message = "`#[restore]` takes `{Self}`, but `#[snapshot]` returns `{Saved}`",
    note = "give both the same type"
)]
pub trait Restores<Saved> {}

impl<T> Restores<T> for T {}

/// Pairs a `#[snapshot]` and a `#[restore]`, if their types agree.
pub const fn snapshot_functions<Saved, Restored: Restores<Saved>>(
    snapshot: FunctionId,
    restore: FunctionId,
    layout: StateLayout,
) -> SnapshotFunctions {
    SnapshotFunctions { snapshot, restore, layout }
}

/// Lets the glue ask any type for its roles. A `#[worker]` on the struct hides this with an inherent constant.
pub trait NoRolesOnTheStruct {
    /// None.
    const __RANKWISE_ROLES: &'static [&'static str] = &[];
}

impl<T> NoRolesOnTheStruct for T {}

/// What a trait has in place of the roles on a struct.
pub const NO_ROLES: &[&str] = &[];

/// The roles of a worker, which may name none.
pub const fn roles_or_default(roles: &'static [&'static str]) -> &'static [&'static str] {
    if roles.is_empty() { &["default"] } else { roles }
}

/// Whether `roles` has `role`, at compile time.
pub const fn has_role(roles: &[&str], role: &str) -> bool {
    const fn equal(mut left: &[u8], mut right: &[u8]) -> bool {
        while let ([a, left_rest @ ..], [b, right_rest @ ..]) = (left, right) {
            if *a != *b {
                return false;
            }
            (left, right) = (left_rest, right_rest);
        }
        left.is_empty() && right.is_empty()
    }
    match roles {
        [] => false,
        [first, rest @ ..] => equal(first.as_bytes(), role.as_bytes()) || has_role(rest, role),
    }
}

/// Finds the value of a `Result` alias that has no parameters.
pub trait Fallible {
    /// The `Ok` type.
    type Value;
}

impl<T, E> Fallible for Result<T, E> {
    type Value = T;
}

/// A worker without `new`.
#[diagnostic::on_unimplemented(
    message = "the worker `{Self}` has no constructor",
    note = "add `fn new(…) -> Self` to this impl block, or `#[derive(Default)]` to the struct"
)]
pub trait HasDefault: Sized {
    /// Its default.
    fn make() -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Default> HasDefault for T {
    fn make() -> Self {
        T::default()
    }
}

/// Builds a worker that has no `new`.
pub fn by_default<T: HasDefault>() -> T {
    T::make()
}

/// Holds when `Self` is `Worker`.
#[diagnostic::on_unimplemented(
    message = "`new` gives `{Self}`, not the worker `{Worker}`",
    note = "return `Self`, or a `Result` of it"
)]
pub trait Constructs<Worker> {
    /// Itself.
    fn into_worker(self) -> Worker;
}

impl<T> Constructs<T> for T {
    fn into_worker(self) -> T {
        self
    }
}

/// Checks what `new` returned.
pub fn constructed<Worker, Made: Constructs<Worker>>(made: Made) -> Worker {
    made.into_worker()
}
