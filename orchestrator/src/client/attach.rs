//! Finds the job that has published a name, and connects to its gateway.

use std::sync::Arc;

use rankwise_node::os::env::variable;
use rankwise_node::os::token;
use rankwise_proto::address::HeadAddress;
use rankwise_proto::error::{Error, ErrorKind, Report, error};
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::gateway::{Welcome, published_socket};
use rankwise_proto::messages::head::Opening;
use rankwise_proto::schema::WorkerSchema;
use rankwise_transport::lane::Channel;
use rankwise_transport::limits::explained;
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, NetError, read_message};
use rankwise_transport::runtime::{BlockingThread, DATA};
use rankwise_worker::client::{Session, own_job};
use serde::de::DeserializeOwned;

use super::proxy::{Proxy, attached_session, note_attached};

async fn answer<T: DeserializeOwned>(connection: &mut Connection) -> Result<T, NetError> {
    Ok(tokio::time::timeout(HANDSHAKE_TIMEOUT, read_message(connection))
        .await
        .map_err(std::io::Error::from)??)
}

/// `None` if no job of this user's on this machine has the name.
async fn dial_here(name: &str) -> Result<Option<(Connection, Welcome)>, Error> {
    let dialling = async {
        let mut connection =
            Connection::dial_local(&published_socket(rustix::process::geteuid().as_raw(), name)).await?;
        let welcome = answer(&mut connection).await?;
        Ok::<_, NetError>((connection, welcome))
    };
    match dialling.await {
        Ok(found) => Ok(Some(found)),
        Err(cause) if cause.is_refusal() => Ok(None),
        Err(cause) => Err(cause.report(format_args!("the job that has published `{name}`")).into()),
    }
}

/// What the head answers to `opening`, with the connection.
async fn ask_head<T: DeserializeOwned>(
    head: &HeadAddress,
    opening: Opening,
) -> Result<(Connection, T), Error> {
    let token = token::load()?;
    let asking = async {
        let mut connection = Connection::dial_head(head, Some(&token), &opening).await?;
        let answer = answer(&mut connection).await?;
        Ok::<_, NetError>((connection, answer))
    };
    let through = if matches!(opening, Opening::Attach(_)) { "the job's driver, through " } else { "" };
    asking.await.map_err(|cause| cause.report(format_args!("{through}the head at {head}")).into())
}

/// The cluster's job comes first, and is reached directly if its driver is on this machine.
async fn dial(name: &str) -> Result<(Connection, Welcome), Error> {
    let head = variable("RANKWISE_HEAD").map(|text| text.parse().map(HeadAddress::Remote)).transpose();
    let head = head.map_err(|fault| error(ErrorKind::Config, format!("RANKWISE_HEAD: {fault}")))?;
    if let Some(head) = &head
        && let (_, Some::<JobId>(job)) = ask_head(head, Opening::Find(name.to_owned())).await?
    {
        return match dial_here(name).await {
            Ok(Some(found)) if found.1.handle.job == job => Ok(found),
            _ => ask_head(head, Opening::Attach(name.to_owned())).await,
        };
    }
    dial_here(name).await?.ok_or_else(|| {
        let (place, fix) = match head {
            Some(head) => (format!(", nor on the cluster at {head},"), ""),
            None => (String::new(), ", and set RANKWISE_HEAD for a job elsewhere"),
        };
        let problem = format!("no job of yours on this machine{place} has published `{name}`");
        Report::new(ErrorKind::Config, problem)
            .note(format!("`rankwise status` lists the names; start the job first{fix}"))
            .into()
    })
}

/// Call it on the data runtime.
async fn connect(name: &str, declared: Option<&'static WorkerSchema>) -> Result<Proxy, Error> {
    let (mut connection, Welcome { handle, liveness }) = dial(name).await?;
    let known = attached_session(handle.job).filter(|session| session.is_open());
    if known.is_some() || own_job() == Some(handle.job) {
        return Ok(Proxy::new(handle, declared));
    }
    let accepting = async {
        connection.notice_silence(liveness)?;
        Channel::accept(connection).await
    };
    let unconnected = |cause| NetError::Io(cause).report(format_args!("the job that has published `{name}`"));
    let session = Session::of_program(accepting.await.map_err(unconnected)?, liveness);
    note_attached(handle.job, &session);
    Ok(Proxy::new(handle, declared))
}

/// It fails unless what is `declared` matches the job's worker.
pub(crate) async fn attach(
    name: String,
    declared: Option<&'static WorkerSchema>,
) -> Result<Arc<Proxy>, Error> {
    let trouble = |cause| {
        error(ErrorKind::Spawn, format!("Rankwise cannot run its own threads: {}", explained(&cause)))
    };
    let proxy = Arc::new(DATA.run(async move { connect(&name, declared).await }).await.map_err(trouble)??);
    let describing = BlockingThread::new("rankwise-attach").run(move || proxy.describe().map(|_| proxy));
    describing.await.map_err(trouble)?.map_err(|report| Error::from(*report))
}
