//! A driver's line to its head.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rankwise_worker::background::Task;
use rankwise_worker::error::Report;
use rankwise_worker::link::{self, Inbox, Sender, Side};
use rankwise_worker::net::{HANDSHAKE_DEADLINE, NetError, Token};

use super::protocol::{FromHead, Grant, HeadAddress, JobId, ToHead, Want};
use crate::job::{Agents, Console, Job, Questions};
use crate::{Error, ErrorKind};

pub(crate) struct HeadClient {
    sender: Sender<ToHead>,
    questions: Arc<Questions<Result<Grant, Box<Report>>, Error>>,
    job: Arc<OnceLock<Weak<Job>>>,
    _listening: Task,
}

impl HeadClient {
    /// A link to the head at `address`, watched if it crosses the network.
    pub async fn link(
        address: &HeadAddress,
        token: Option<&Token>,
        liveness: Duration,
    ) -> Result<(Sender<ToHead>, Inbox<FromHead>), Error> {
        let linking = async {
            let linked = tokio::time::timeout(
                HANDSHAKE_DEADLINE,
                link::establish(address.dial(token).await?, Side::Client),
            )
            .await;
            Ok::<_, NetError>(linked.map_err(std::io::Error::from)??)
        };
        let (sender, inbox) = linking.await.map_err(|failure| {
            let report = failure.report(format_args!("the head at {address}"));
            if matches!(failure, NetError::Io(_)) {
                report.note("check the address, and that `rankwise head` runs there")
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
        let questions = Arc::new(Questions::default());
        let (asked, answers, job) =
            (questions.clone(), sender.clone(), Arc::new(OnceLock::<Weak<Job>>::new()));
        let inspected = job.clone();
        let listening = Task::spawn(async move {
            let report = loop {
                match inbox.recv().await {
                    Ok(FromHead::Decided(question, answer)) => asked.answer(question, answer),
                    Ok(FromHead::Waiting(why)) => console.say(format!("waiting for {why}")),
                    Ok(FromHead::NodeLost(node, why)) => agents.lose(Some(node), &why),
                    Ok(FromHead::Inspect(question, watch)) => {
                        let (job, answers) = (inspected.get().and_then(Weak::upgrade), answers.clone());
                        tokio::spawn(async move {
                            let detail = if let Some(job) = job {
                                job.inspect(watch).await
                            } else {
                                Default::default()
                            };
                            answers.send(&ToHead::Inspected(question, detail));
                        });
                    }
                    Ok(FromHead::Refused(report)) => break *report,
                    Ok(_) => {}
                    Err(closed) => {
                        break Report::new(ErrorKind::Network, format!("the head at {address} {closed}"));
                    }
                }
            };
            agents.lose(None, &format!("is out of reach: {}", report.message));
            asked.close(Error::from(report));
        });
        Ok(Self { sender, questions, job, _listening: listening })
    }

    /// From now on, the head's questions about the job are answered.
    pub fn speak_for(&self, job: &Arc<Job>) {
        self.job.get_or_init(|| Arc::downgrade(job));
    }

    pub async fn reserve(&self, want: Want, patience: Duration) -> Result<Grant, Error> {
        let answer = self
            .questions
            .ask(|question| self.sender.send(&ToHead::Reserve(question, want, patience)))
            .await?;
        answer.map_err(|report| Error::from(*report))
    }

    pub fn release(&self, group: &str) {
        self.sender.send(&ToHead::Release(group.to_owned()));
    }

    /// Gives back everything.
    pub fn close(&self, why: Error) {
        self.questions.close(why);
        self.sender.close();
    }
}
