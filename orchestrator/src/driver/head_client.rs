//! A driver's line to its head.

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use rankwise_node::console::Console;
use rankwise_proto::address::HeadAddress;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::ids::{JobId, RequestId};
use rankwise_proto::messages::head::{FromHead, Grant, Member, Opening, ToHead, Want};
use rankwise_proto::messages::status::{Inspection, JobDetail};
use rankwise_proto::token::Token;
use rankwise_transport::link::{self, Inbox, PendingRequests, Sender, Side};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, NetError, keep_trying};
use rankwise_transport::runtime::{CONTROL, Task, on_panic};
use serde::Serialize;
use tokio::sync::watch;

use super::agents::Agents;

/// How long a shutdown waits for the head to hear of it.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(1);

/// It gives `None` once the job is gone.
type Inspector = Box<dyn Fn(Inspection) -> Option<BoxFuture<'static, JobDetail>> + Send + Sync>;

/// Takes a program that waits at the head, and the name that it attaches to.
type OnAttaching = Box<dyn Fn(RequestId, String) + Send + Sync>;

pub(crate) struct HeadClient {
    pub address: HeadAddress,
    sender: Sender<ToHead>,
    requests: Arc<PendingRequests<Result<Grant, Box<Report>>, Error>>,
    confirmations: Arc<PendingRequests<(), ()>>,
    claims: Arc<PendingRequests<bool, Error>>,
    inspector: Arc<OnceLock<Inspector>>,
    on_attaching: Arc<OnceLock<OnAttaching>>,
    members: watch::Receiver<Vec<Member>>,
    has_announced_shutdown: AtomicBool,
    _listening: Task,
}

impl HeadClient {
    /// A link to the head at `address`, watched if it crosses the network.
    pub async fn link(
        address: &HeadAddress,
        token: Option<&Token>,
        liveness: Duration,
    ) -> Result<(Sender<ToHead>, Inbox<FromHead>), Error> {
        Self::link_for(&Opening::Link, address, token, liveness).await
    }

    /// The same for any `opening` that makes a link.
    pub async fn link_for<Out: Serialize, In>(
        opening: &Opening,
        address: &HeadAddress,
        token: Option<&Token>,
        liveness: Duration,
    ) -> Result<(Sender<Out>, Inbox<In>), Error> {
        let linking = async {
            // A head under load drops handshakes. One that refuses, or cannot be found, is reported at once.
            let was_dropped = |failure: &NetError| matches!(failure, NetError::Io(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset));
            let connection =
                keep_trying(liveness, || Connection::dial_head(address, token, opening), was_dropped).await?;
            let linked =
                tokio::time::timeout(HANDSHAKE_TIMEOUT, link::establish(connection, Side::Client)).await;
            Ok::<_, NetError>(linked.map_err(std::io::Error::from)??)
        };
        let (sender, inbox) = linking.await.map_err(|failure| {
            let report = failure.report(format_args!("the head at {address}"));
            if failure.may_pass() {
                report.note("check the address, and that `rankwise head` runs there; `rankwise run` listens at its c10d endpoint, or 1000 above its MASTER_PORT")
            } else {
                report
            }
        })?;
        if matches!(address, HeadAddress::Remote(_)) {
            sender.watch(liveness);
        }
        Ok((sender, inbox))
    }

    /// Opens a job. What the head says of lost nodes goes to `agents`, and of waiting to `console`.
    pub async fn open(
        address: HeadAddress,
        (job, name): (JobId, String),
        liveness: Duration,
        agents: Arc<Agents>,
        console: Console,
    ) -> Result<Self, Error> {
        let (sender, mut inbox) = Self::link(&address, agents.token(), liveness).await?;
        sender.send(&ToHead::Open { job, name, liveness });
        let requests = Arc::new(PendingRequests::default());
        let inspector = Arc::new(OnceLock::<Inspector>::new());
        let asked = requests.clone();
        let confirmations = Arc::new(PendingRequests::<(), ()>::default());
        agents.confirm_head_by({
            let (confirmations, sender) = (confirmations.clone(), sender.clone());
            move || {
                let sender = sender.clone();
                let confirmed =
                    confirmations.ask(move |request_id| sender.send(&ToHead::Confirm(request_id)));
                Box::pin(async { _ = confirmed.await })
            }
        });
        let claims = Arc::new(PendingRequests::default());
        let on_attaching = Arc::new(OnceLock::<OnAttaching>::new());
        let (claimed, attach, own_address) = (claims.clone(), on_attaching.clone(), address.clone());
        let ended = (agents.clone(), asked.clone(), confirmations.clone(), claims.clone());
        let end = move |report: Report| {
            let (agents, asked, confirmations, claims) = &ended;
            agents.lose_with_head(&report.message);
            claims.close(Error::from(report.clone()));
            asked.close(Error::from(report));
            confirmations.close(());
        };
        let end_by_panic = end.clone();
        let unconfirmed = confirmations.clone();
        let answers = sender.clone();
        let inspect = inspector.clone();
        let (joined, members) = watch::channel(Vec::<Member>::new());
        let listen = async move {
            let report = loop {
                match inbox.recv().await {
                    Ok(FromHead::Decided(request_id, answer)) => asked.answer(request_id, answer),
                    Ok(FromHead::Waiting(why)) => console.say(format!("waiting for {why}")),
                    Ok(FromHead::MemberJoined(member)) => joined.send_modify(|members| members.push(member)),
                    Ok(FromHead::NodeLost(node, why)) => {
                        joined.send_modify(|members| members.retain(|member| member.id != node));
                        agents.lose(node, &why)
                    }
                    Ok(FromHead::Confirmed(request_id)) => confirmations.answer(request_id, ()),
                    Ok(FromHead::Inspect(request_id, wanted)) => {
                        let inspection = inspect.get().and_then(|inspect| inspect(wanted));
                        let answers = answers.clone();
                        tokio::spawn(async move {
                            let detail = match inspection {
                                Some(inspection) => inspection.await,
                                None => JobDetail::default(),
                            };
                            answers.send(&ToHead::Inspected(request_id, detail));
                        });
                    }
                    Ok(FromHead::Published(request_id, is_ours)) => claimed.answer(request_id, is_ours),
                    Ok(FromHead::Attaching(request_id, name)) => {
                        if let Some(attach) = attach.get() {
                            attach(request_id, name);
                        }
                    }
                    Ok(FromHead::Refused(report)) => break *report,
                    Ok(_) => {}
                    Err(closed) => {
                        break Report::new(ErrorKind::Network, format!("the head at {address} {closed}"));
                    }
                }
            };
            end(report);
        };
        let panicked =
            move || end_by_panic(Report::new(ErrorKind::Network, "the link to the head has panicked"));
        let listening = Task::spawn(on_panic(listen, panicked));
        Ok(Self {
            address: own_address,
            sender,
            requests,
            confirmations: unconfirmed,
            claims,
            inspector,
            on_attaching,
            members,
            has_announced_shutdown: AtomicBool::new(false),
            _listening: listening,
        })
    }

    /// Under `rankwise run`, the nodes that are there, in the order in which they joined.
    pub fn members(&self) -> watch::Receiver<Vec<Member>> {
        self.members.clone()
    }

    /// From now on, the head's questions about the job are answered.
    pub fn answer_inspections(
        &self,
        inspector: impl Fn(Inspection) -> Option<BoxFuture<'static, JobDetail>> + Send + Sync + 'static,
    ) {
        self.inspector.get_or_init(|| Box::new(inspector));
    }

    /// Claims a name on the head. Returns false if another job has it. The first `on_attaching` serves all names.
    pub async fn publish(
        &self,
        name: &str,
        on_attaching: impl Fn(RequestId, String) + Send + Sync + 'static,
    ) -> Result<bool, Error> {
        self.on_attaching.get_or_init(|| Box::new(on_attaching));
        self.claims.ask(|request_id| self.sender.send(&ToHead::Publish(request_id, name.to_owned()))).await
    }

    pub async fn reserve(&self, want: Want, timeout: Duration) -> Result<Grant, Error> {
        let answer = self
            .requests
            .ask(|request_id| self.sender.send(&ToHead::Reserve(request_id, want, timeout)))
            .await?;
        answer.map_err(|report| Error::from(*report))
    }

    pub fn release(&self, group: &str) {
        self.sender.send(&ToHead::Release(group.to_owned()));
    }

    /// Tells the head that the end of this link will be no failure, and waits a moment for it to hear that.
    pub fn announce_shutdown(&self) -> impl Future<Output = ()> + use<> {
        self.has_announced_shutdown.store(true, Ordering::Relaxed);
        let sender = self.sender.clone();
        sender.send(&ToHead::ShuttingDown);
        async move { _ = tokio::time::timeout(RECEIPT_TIMEOUT, sender.flush()).await }
    }

    pub fn is_open(&self) -> bool {
        self.requests.closed().is_none()
    }

    /// Gives back everything.
    pub fn close(&self, why: Error) {
        self.claims.close(why.clone());
        self.requests.close(why);
        self.confirmations.close(());
        let sender = self.sender.clone();
        match CONTROL.handle() {
            // Its start was given up.
            Ok(control) if !self.has_announced_shutdown.load(Ordering::Relaxed) => {
                control.spawn(self.announce_shutdown().map(move |()| sender.close()));
            }
            _ => sender.close(),
        }
    }
}
