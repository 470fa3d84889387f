//! Reads the logs on a head's nodes, through that head.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rankwise_node::os::token;
use rankwise_proto::address::{HeadAddress, HostPort};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::head::Opening;
use rankwise_proto::messages::logs::{LogQuery, LogReply, LogRequest, LogSelection, RunView};
use rankwise_proto::token::Token;
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, NetError, read_message, write_message};
use rankwise_transport::runtime::{CONTROL, Task};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use crate::cli::output::{print, system};

const NODES_AT_ONCE: usize = 32;

/// How often a follower looks for nodes that the run has spread to.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// A node that says nothing for this long is given up.
const LIVENESS: Duration = Duration::from_secs(10);

/// A head drops handshakes when it has too many.
static DIALS: Semaphore = Semaphore::const_new(NODES_AT_ONCE);

/// Each folder of each run, with a node that has it.
type Folders = Vec<(String, RunView)>;

#[derive(Default)]
struct Look {
    folders: Folders,
    /// By node.
    failures: Vec<(String, io::Error)>,
}

/// The folders that are being read, and the nodes that they are read on.
#[derive(Default)]
struct Taken {
    folders: BTreeSet<String>,
    nodes: BTreeSet<String>,
}

impl Taken {
    /// Gives one node for each further folder of `run`.
    fn take(&mut self, mut folders: Folders, run: &str, selection: &LogSelection) -> Vec<String> {
        // Of the nodes that share a folder, only those with ranks may see that it is in use.
        folders.sort_by(|(_, a), (_, b)| (a.logs.first(), b.is_running).cmp(&(b.logs.first(), a.is_running)));
        let mut nodes = Vec::new();
        for (node, folder) in folders {
            let is_wanted = selection.follow || folder.logs.iter().any(|log| selection.includes(log));
            if folder.name == run && is_wanted && self.folders.insert(folder.folder_id) {
                self.nodes.insert(node.clone());
                nodes.push(node);
            }
        }
        nodes
    }
}

pub(super) struct Nodes {
    head: HeadAddress,
    token: Token,
    folder: Option<PathBuf>,
    /// As first seen.
    folders: Mutex<Folders>,
    /// Why, by node.
    unread: Mutex<BTreeMap<String, String>>,
}

async fn next_reply(connection: &mut Connection) -> io::Result<Option<LogReply>> {
    match timeout(LIVENESS, read_message(connection)).await?? {
        LogReply::End => Ok(None),
        LogReply::Failed(cause) => Err(io::Error::other(cause)),
        reply => Ok(Some(reply)),
    }
}

impl Nodes {
    pub fn of(head: &HostPort, folder: Option<PathBuf>) -> Result<Arc<Self>, Error> {
        let (head, token) = (HeadAddress::Remote(head.clone()), token::load()?);
        Ok(Arc::new(Self { head, token, folder, folders: Mutex::default(), unread: Mutex::default() }))
    }

    /// Oldest first, each with its logs on all nodes.
    pub fn runs(self: &Arc<Self>) -> Result<Vec<RunView>, Error> {
        let nodes = self.clone();
        let Look { folders, failures } =
            CONTROL.wait(async move { nodes.look(&BTreeSet::new()).await }).map_err(system)??;
        failures.into_iter().for_each(|(node, cause)| self.note_unread(node, &cause));
        let mut runs = Vec::<RunView>::new();
        for (_, folder) in &folders {
            match runs.iter_mut().find(|run| run.name == folder.name) {
                Some(run) => {
                    run.started = run.started.min(folder.started);
                    run.is_running |= folder.is_running;
                    run.logs.extend_from_slice(&folder.logs);
                }
                None => runs.push(folder.clone()),
            }
        }
        runs.sort_by_key(|run| run.started);
        *self.folders.lock() = folders;
        Ok(runs)
    }

    /// Prints the lines of one of [`Self::runs`].
    pub fn show(self: &Arc<Self>, run: &str, selection: LogSelection) -> Result<(), Error> {
        let (lines, mut unprinted) = mpsc::channel::<Vec<u8>>(4);
        let reading = self.clone().read_all(run.to_owned(), selection, lines);
        let _reading = Task::spawn_on(&CONTROL.handle().map_err(system)?, reading);
        print(|out| {
            while let Some(lines) = unprinted.blocking_recv() {
                out.write_all(&lines)?;
                out.flush()?;
            }
            Ok(())
        })
    }

    pub fn check_all_answered(&self) -> Result<(), Error> {
        let unread = self.unread.lock();
        let causes: Vec<_> = unread.iter().map(|(node, why)| format!("node {node}: {why}")).collect();
        if causes.is_empty() {
            return Ok(());
        }
        let fix = "run `rankwise logs` on that node itself";
        Err(error(
            ErrorKind::Network,
            format!("some logs could not be read; {fix}\n  {}", causes.join("\n  ")),
        ))
    }

    fn note_unread(&self, node: String, cause: &io::Error) {
        let why = match cause.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::TimedOut => {
                "it or its head does not answer".to_owned()
            }
            _ => cause.to_string(),
        };
        self.unread.lock().insert(node, why);
    }

    async fn ask(&self, node: &str, query: LogQuery) -> io::Result<Connection> {
        let _dialling = DIALS.acquire().await;
        let dialled =
            Connection::dial_head(&self.head, Some(&self.token), &Opening::Logs(node.to_owned())).await;
        let mut connection =
            dialled.map_err(|failure| io::Error::other(failure.report("its head").message))?;
        write_message(&mut connection, &LogRequest { folder: self.folder.clone(), query }).await?;
        Ok(connection)
    }

    async fn runs_on(&self, node: &str) -> io::Result<Folders> {
        let (mut connection, mut runs) = (self.ask(node, LogQuery::Runs).await?, Vec::new());
        while let Some(LogReply::Run(run)) = next_reply(&mut connection).await? {
            runs.push((node.to_owned(), run));
        }
        Ok(runs)
    }

    /// Asks every node but those in `skipped` for its runs.
    async fn look(&self, skipped: &BTreeSet<String>) -> Result<Look, Error> {
        let asking = async {
            let mut connection =
                Connection::dial_head(&self.head, Some(&self.token), &Opening::Nodes).await?;
            let answer = timeout(HANDSHAKE_TIMEOUT, read_message(&mut connection)).await;
            Ok::<Vec<String>, NetError>(answer.map_err(io::Error::from)??)
        };
        let nodes = asking.await.map_err(|failure| {
            let report = failure.report(format_args!("the head at {}", self.head));
            let advice =
                "a job's own head ends with the job; after that, run `rankwise logs` on the rank's node";
            if failure.may_pass() { report.note(advice) } else { report }
        })?;
        let asked = nodes.into_iter().filter(|node| !skipped.contains(node));
        let answers = join_all(asked.map(|node| async move { (self.runs_on(&node).await, node) }));
        let mut look = Look::default();
        for (answer, node) in answers.await {
            match answer {
                Ok(folders) => look.folders.extend(folders),
                Err(cause) => look.failures.push((node, cause)),
            }
        }
        Ok(look)
    }

    /// Passes on whole lines only, since those of other nodes come between them.
    async fn read(&self, node: String, query: LogQuery, lines: &mpsc::Sender<Vec<u8>>) {
        let reading = async {
            let (mut connection, mut unsent) = (self.ask(&node, query).await?, Vec::new());
            while let Some(LogReply::Bytes(bytes)) = next_reply(&mut connection).await? {
                unsent.extend(bytes);
                if let Some(end) = unsent.iter().rposition(|&byte| byte == b'\n') {
                    let _ = lines.send(unsent.drain(..=end).collect()).await;
                }
            }
            Ok(())
        };
        if let Err(cause) = reading.await {
            self.note_unread(node, &cause);
        }
    }

    async fn read_all(self: Arc<Self>, run: String, selection: LogSelection, lines: mpsc::Sender<Vec<u8>>) {
        let read = |node| self.read(node, LogQuery::Lines(run.clone(), selection.clone()), &lines);
        let mut taken = Taken::default();
        let first = taken.take(self.folders.lock().clone(), &run, &selection);
        if !selection.follow {
            return stream::iter(first).for_each(read).await;
        }
        let mut reading: FuturesUnordered<_> = first.into_iter().map(read).collect();
        loop {
            let look = tokio::select! {
                () = async { while reading.next().await.is_some() {} } => return,
                look = tokio::time::sleep(LOOK_EVERY).then(|()| self.look(&taken.nodes)) => look,
            };
            // A node that fails now had no part in the run when it last answered.
            reading
                .extend(taken.take(look.unwrap_or_default().folders, &run, &selection).into_iter().map(read));
        }
    }
}
