//! Another program's way to a published handle.

use futures::FutureExt;
use rankwise_proto::error::Error;
use rankwise_proto::schema::WorkerSchema;

use super::cluster::Boxed;
use super::group::Group;
use super::handle::Handle;
use crate::client;
use crate::driver::raw_call::Objects;

/// Gives the handle that a running job has [published](crate::Cluster::publish) under `name`.
///
/// The job is one of the same user's on this machine, or one on the cluster at `RANKWISE_HEAD`. This program needs no
/// cluster of its own. It declares the functions that it calls as the job does, and may leave out the others.
///
/// ```
/// # #[derive(Default)]
/// # struct Scorer;
/// # #[rankwise::worker]
/// # impl Scorer {
/// #     #[function(execute = "any")]
/// #     fn score(&self, text: String) -> usize { text.len() }
/// # }
/// # async fn example() -> Result<(), rankwise::Error> {
/// let scorer = rankwise::attach::<ScorerGroup>("scorer").await?;
/// println!("{}", scorer.score("a text".into()).await?);
/// # Ok(()) }
/// # fn main() {}
/// ```
///
/// # Errors
/// [`ErrorKind::Config`](crate::ErrorKind::Config) when no job has the name, or when a function is declared
/// differently, which it names. [`ErrorKind::Auth`](crate::ErrorKind::Auth) or
/// [`ErrorKind::Network`](crate::ErrorKind::Network) when the head refuses, or cannot be reached.
pub async fn attach<H: Handle>(name: &str) -> Result<H, Error> {
    attach_as(name, Some(H::schema())).await.map(H::of)
}

/// Python declares nothing.
pub(crate) fn attach_as(name: &str, declared: Option<&'static WorkerSchema>) -> Boxed<Group> {
    client::attach(name.to_owned(), declared).map(|proxy| Ok(Group(Objects::Proxy(proxy?)))).boxed()
}
