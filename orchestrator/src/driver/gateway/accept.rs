//! Makes the gateway's connections: it dials the ranks that ask, and is dialled by programs.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::{ClientId, RequestId};
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::gateway::{HandleId, Welcome, published_socket};
use rankwise_proto::messages::head::Opening;
use rankwise_proto::messages::peer::Greeting;
use rankwise_transport::lane::Channel;
use rankwise_transport::limits::explained;
use rankwise_transport::net::{Connection, Listener, NetError, write_message};
use rankwise_transport::runtime::GATEWAY;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::caller::Caller;
use super::connection::serve;
use super::session::Session;
use crate::driver::clients::Applicant;
use crate::driver::deadlocks;
use crate::driver::job::Job;
use crate::driver::services::JobServices;

/// From now on the job's ranks can call. The gateway's thread starts when the first does. Call it on the control runtime.
pub(crate) fn start(job: &Arc<Job>) {
    let Some(mut applicants) = job.services().clients.take_applicants() else { return };
    let job = Arc::downgrade(job);
    tokio::spawn(deadlocks::watch(job.clone()));
    tokio::spawn(async move {
        while let Some(applicant) = applicants.recv().await {
            match GATEWAY.handle() {
                Ok(gateway) => _ = gateway.spawn(serve_rank(job.clone(), applicant)),
                Err(cause) => (applicant.refuse)(format!("the driver is {}", explained(&cause))),
            }
        }
    });
}

fn services_of(job: &Weak<Job>) -> io::Result<Arc<JobServices>> {
    Ok(job.upgrade().ok_or_else(|| io::Error::other("the job has ended"))?.services().clone())
}

async fn serve_rank(job: Weak<Job>, Applicant { rank: owner, refuse }: Applicant) {
    let Owner { group, rank, address, node, ip, token, liveness } = owner;
    let connect = async {
        let services = services_of(&job)?;
        // First, so that the answer to the dial proves that this is the same process.
        let caller = job.upgrade().and_then(|job| Caller::of_rank(job.group(&group)?, rank));
        let caller = caller.ok_or_else(|| io::Error::other("it is being replaced"))?;
        let id = ClientId(services.fresh_id());
        let mut connection = Connection::dial_peer(&address, ip, &token, liveness).await?;
        connection.notice_silence(liveness)?;
        write_message(&mut connection, &Greeting::Gateway(id)).await?;
        let (channel, wakeups) = Channel::offer(connection).await?;
        Ok::<_, NetError>((Session::new(id, (job.clone(), services), caller, channel), wakeups))
    };
    let connect_and_serve = async {
        match connect.await {
            Ok((session, wakeups)) => serve(session, wakeups).await,
            Err(cause) => refuse(cause.to_string()),
        }
    };
    tokio::select! {
        _ = rankwise_worker::lost_nodes::until_lost(node) => {}
        () = connect_and_serve => {}
    }
}

/// Resolves when the process at the other end has exited, or with `None` if that cannot be known. The connection does
/// not tell while a forked child has it too.
fn exit_of(connection: &Connection, is_direct: bool) -> impl Future<Output = Option<()>> + use<> {
    let pid = match connection {
        Connection::Local(socket) if is_direct => {
            socket.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?))
        }
        _ => None,
    };
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    async {
        let process = process?;
        while poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) != Ok(1) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Some(())
    }
}

/// A connection that the head passes on is a stream, even where it is a local one at this end.
async fn serve_program(
    job: Weak<Job>,
    name: String,
    mut connection: Connection,
    is_direct: bool,
) -> io::Result<()> {
    let services = services_of(&job)?;
    let Some(handle) = services.published.get(&name) else { return Ok(()) };
    let liveness = services.settings.liveness_timeout;
    connection.notice_silence(liveness)?;
    write_message(&mut connection, &Welcome { handle, liveness }).await?;
    let exited = exit_of(&connection, is_direct);
    let (channel, wakeups) =
        if is_direct { Channel::offer(connection).await? } else { Channel::of_stream(connection) };
    let id = ClientId(services.fresh_id());
    tokio::select! {
        () = serve(Session::new(id, (job, services), Caller::of_program(), channel), wakeups) => {}
        Some(()) = exited => {}
    }
    Ok(())
}

async fn serve_through_head(job: Weak<Job>, request_id: RequestId, name: String) -> Result<(), NetError> {
    let services = services_of(&job)?;
    let opening = Opening::Accept(request_id);
    let connection = Connection::dial_head(&services.head.address, services.agents.token(), &opening).await?;
    Ok(serve_program(job, name, connection, false).await?)
}

/// Offers one of the job's handles under `name`, on this machine and on the head.
pub(crate) async fn publish(job: Arc<Job>, name: String, handle: HandleId) -> Result<(), Error> {
    job.groups()?;
    let services = job.services().clone();
    let _one_at_a_time = services.publishing.lock().await;
    if services.published.replace(&name, &handle) {
        return Ok(());
    }
    let taken = |place: &str| {
        let problem =
            format!("another job {place} has published `{name}`; choose another name, or end that job");
        error(ErrorKind::Config, problem)
    };
    let trouble = |cause: io::Error| match cause.kind() {
        io::ErrorKind::AddrInUse => taken("on this machine"),
        _ => error(ErrorKind::Spawn, format!("`{name}` cannot be published: {}", explained(&cause))),
    };
    let (gateway, job) = (GATEWAY.handle().map_err(trouble)?, Arc::downgrade(&job));
    let (own_job, own_name) = (job.clone(), name.clone());
    let mut listener = Listener::new(move |connection| {
        tokio::spawn(serve_program(own_job.clone(), own_name.clone(), connection, true));
    });
    {
        let _entered = gateway.enter();
        listener.listen_as(&published_socket(rustix::process::geteuid().as_raw(), &name)).map_err(trouble)?;
    }
    // Before the head knows it, since a program may attach at once.
    services.published.add(name.clone(), handle, listener);
    let on_attaching =
        move |request_id, name| _ = gateway.spawn(serve_through_head(job.clone(), request_id, name));
    let claimed = services.head.publish(&name, on_attaching).await;
    if !matches!(claimed, Ok(true)) {
        services.published.remove(&name).await;
    }
    claimed?.then_some(()).ok_or_else(|| taken("on this cluster"))
}
