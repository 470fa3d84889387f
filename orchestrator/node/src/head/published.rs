//! The names that a head's jobs have published, and the programs that attach to them.
//!
//! Both a program and a driver can reach the head, and perhaps not each other. So the head joins their connections.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_proto::ids::{JobId, RequestId};
use rankwise_proto::messages::head::FromHead;
use rankwise_transport::link::{PendingRequests, Sender};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT};
use rankwise_transport::runtime::DATA;

#[derive(Clone)]
pub(super) struct Publisher {
    pub job: JobId,
    pub driver: Sender<FromHead>,
    /// How long either connection may be silent.
    pub liveness: Duration,
}

#[derive(Default)]
pub(super) struct Published {
    names: Mutex<BTreeMap<String, Publisher>>,
    accepted: PendingRequests<Connection, ()>,
}

impl Published {
    /// Returns false if another job has the name.
    pub fn claim(&self, name: String, publisher: Publisher) -> bool {
        let job = publisher.job;
        self.names.lock().entry(name).or_insert(publisher).job == job
    }

    pub fn withdraw(&self, job: JobId) {
        self.names.lock().retain(|_, publisher| publisher.job != job);
    }

    pub fn find(&self, name: &str) -> Option<JobId> {
        self.names.lock().get(name).map(|publisher| publisher.job)
    }

    /// Takes a driver's connection, for the program that waits under this id.
    pub fn accept(&self, request_id: RequestId, driver: Connection) {
        self.accepted.answer(request_id, driver);
    }

    /// Passes bytes between a program and the driver that has published `name`, until either closes.
    pub async fn attach(&self, name: String, mut program: Connection) -> io::Result<()> {
        let Some(Publisher { driver, liveness, .. }) = self.names.lock().get(&name).cloned() else {
            return Ok(());
        };
        let accepted =
            self.accepted.ask(move |request_id| driver.send(&FromHead::Attaching(request_id, name)));
        let Ok(mut driver) = tokio::time::timeout(HANDSHAKE_TIMEOUT, accepted).await? else { return Ok(()) };
        DATA.run(async move {
            program.notice_silence(liveness)?;
            driver.notice_silence(liveness)?;
            tokio::io::copy_bidirectional(&mut program, &mut driver).await.map(drop)
        })
        .await?
    }
}
