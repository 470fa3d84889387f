//! A job's hold on its `checkpoint_dir`.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures::future::try_join_all;
use parking_lot::Mutex;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::{LaunchId, NodeId};
use rankwise_proto::messages::agent::{Answer, Ask};
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::BlockingThread;

use super::agent_link::AgentLink;
use crate::checkpoints::{Folder, LockedFolder};

pub(crate) struct CheckpointDir {
    /// The setting, as an absolute path.
    path: Option<PathBuf>,
    /// What goes into the lock file.
    holder: String,
    /// From the first checkpoint or resume until the shutdown.
    locked: Mutex<Option<Arc<LockedFolder>>>,
    /// The nodes that are known to see it.
    seen_by: Mutex<BTreeSet<NodeId>>,
    /// The numbers of the checkpoints that a resume has passed over.
    pub damaged: Mutex<BTreeSet<u64>>,
    /// Whether this job has saved or resumed one, so that an empty folder is no fresh start.
    pub has_had_checkpoint: AtomicBool,
    disk: BlockingThread,
}

impl CheckpointDir {
    /// `holder` says which job this is, and its first line is for people.
    pub fn new(path: Option<PathBuf>, holder: String) -> io::Result<Self> {
        Ok(Self {
            path: path.map(std::path::absolute).transpose()?,
            holder,
            locked: Mutex::default(),
            seen_by: Mutex::default(),
            damaged: Mutex::default(),
            has_had_checkpoint: AtomicBool::new(false),
            disk: BlockingThread::new("rankwise-disk"),
        })
    }

    fn refusal(&self, problem: impl std::fmt::Display) -> Error {
        let path = self.path.clone().unwrap_or_default();
        error(
            ErrorKind::Checkpoint,
            format!("the `checkpoint_dir` {} cannot be used: {problem}", path.display()),
        )
    }

    /// Runs `work` where it may block.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.disk.run(work).await.flatten().map_err(|cause| self.refusal(explained(&cause)))
    }

    /// Locks the folder if this job has not, and makes sure that these nodes see it.
    pub async fn open(&self, mut nodes: Vec<Arc<AgentLink>>) -> Result<Arc<LockedFolder>, Error> {
        let unset = "there is no folder for checkpoints; set `checkpoint_dir` under `rankwise` in the config \
                     (RANKWISE_CHECKPOINT_DIR) to one that all nodes see";
        let folder = Folder(self.path.clone().ok_or_else(|| error(ErrorKind::Config, unset))?);
        let (held, holder) = (self.locked.lock().take(), self.holder.clone());
        let lock = || match held.filter(|held| held.is_in_force()) {
            Some(held) => Ok(held),
            None => LockedFolder::lock(folder, holder).map(Arc::new),
        };
        let locked = self.on_disk(lock).await?;
        *self.locked.lock() = Some(locked.clone());
        nodes.retain(|agent| !self.seen_by.lock().contains(&agent.contact.id));
        try_join_all(nodes.into_iter().map(|agent| self.check_seen(agent, &locked)).collect::<Vec<_>>())
            .await?;
        Ok(locked)
    }

    async fn check_seen(&self, agent: Arc<AgentLink>, locked: &LockedFolder) -> Result<(), Error> {
        let cause = match agent.ask(LaunchId(0), Ask::ReadLock(locked.folder.lock_file().into())).await {
            // Its ranks are lost with it, which is the better report.
            Err(_) => return Ok(()),
            Ok(Answer::File(holder)) if holder == locked.holder => {
                self.seen_by.lock().insert(agent.contact.id);
                return Ok(());
            }
            Ok(Answer::Refused(cause)) => cause,
            Ok(_) => "it has another folder at that path".to_owned(),
        };
        let node = &agent.contact.name;
        Err(self.refusal(format_args!(
            "node {node} does not see it ({cause}); choose one on a shared file system"
        )))
    }

    /// Lets another job have the folder, once what is being written is done.
    pub fn release(&self) {
        self.locked.lock().take();
    }
}
