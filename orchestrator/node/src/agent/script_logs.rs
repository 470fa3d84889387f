//! A script's folders, and what becomes of its two streams, as torchrun lays them out.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rankwise_proto::messages::agent::{FromAgent, OutputChannel, ScriptFolders};
use rankwise_proto::messages::worker::RankPosition;
use rankwise_transport::limits::explained;

use super::disk::QueuedFile;
use super::job_context::JobContext;
use super::showing::{Duplicates, Showing, Tee};
use super::spec::Script;
use super::template::substitute;
use crate::os::folders;

pub(super) const ERROR_FILE: &str = "error.json";

impl Script {
    pub(super) fn run_id(&self, context: &JobContext) -> String {
        if self.run_id.is_empty() { context.spec.job.0.to_string() } else { self.run_id.clone() }
    }

    /// To torchrun, this `--log-dir` means no files, and every stream as it comes.
    fn has_no_files(&self) -> bool {
        self.logs.log_dir.as_deref() == Some(Path::new("/dev/null"))
    }

    /// Nodes may share a file system, so each has its own.
    fn folder(
        &self,
        context: &JobContext,
        ScriptFolders { node_rank, attempt }: ScriptFolders,
    ) -> Option<PathBuf> {
        let of_node =
            |separator| if node_rank > 0 { format!("{separator}node{node_rank}") } else { String::new() };
        let run = match &self.logs.log_dir {
            _ if self.has_no_files() => return None,
            Some(chosen) => {
                let name = format!("{}_{}{}", self.run_id(context), context.spec.logs.run, of_node("_"));
                chosen.join(folders::file_name(&name))
            }
            None => context.logs.as_ref()?.path().join(of_node("")),
        };
        Some(run.join(format!("attempt_{attempt}")))
    }

    /// Makes a rank's. Only a folder that the user has chosen can fail the rank.
    pub(super) async fn make_folder(
        &self,
        context: &JobContext,
        names: ScriptFolders,
        local_rank: usize,
    ) -> io::Result<Option<PathBuf>> {
        let Some(folder) = self.folder(context, names).map(|attempt| attempt.join(local_rank.to_string()))
        else {
            return Ok(None);
        };
        let path = folder.clone();
        let make = move || {
            // An earlier start within this attempt may have left one.
            let _ = std::fs::remove_file(path.join(ERROR_FILE));
            std::fs::create_dir_all(path)
        };
        let Err(cause) = context.script_disk.run(make).await else {
            return Ok(Some(folder));
        };
        let problem = format!("{}: {}", folder.display(), explained(&cause));
        if self.logs.log_dir.is_some() {
            return Err(io::Error::other(format!("{problem}; choose another `--log-dir`")));
        }
        context.driver.send(&FromAgent::Warning(format!("node {} cannot make {problem}", context.node)));
        Ok(None)
    }

    /// `folder` is the rank's.
    pub(super) fn showing(
        &self,
        context: &JobContext,
        folder: Option<&Path>,
        position: RankPosition,
        channel: OutputChannel,
    ) -> Showing {
        if self.has_no_files() {
            return Showing::Raw;
        }
        let (logs, RankPosition { rank, local_rank, .. }) = (&self.logs, position);
        let (name, needles) = match channel {
            OutputChannel::Stdout => ("stdout.log", &logs.duplicated[0]),
            OutputChannel::Stderr => ("stderr.log", &logs.duplicated[1]),
        };
        // A restart for a node that joins is no new attempt, so its files go on.
        let open = |path: PathBuf| {
            QueuedFile::new(&context.script_disk, || File::options().create(true).append(true).open(path))
        };
        let file = || folder.map(|folder| open(folder.join(name)));
        let duplicates = folder.filter(|_| !needles.is_empty()).map(|folder| Duplicates {
            file: open(folder.with_file_name(format!("filtered_{name}"))),
            needles: needles.clone(),
        });
        let is_shown = logs.shown_ranks.is_empty() || logs.shown_ranks.contains(&local_rank);
        let has_tee = logs.tee.has(local_rank, channel);
        if has_tee && is_shown {
            let values = [
                ("role_name", &*self.role),
                ("rank", &rank.to_string()),
                ("local_rank", &local_rank.to_string()),
            ];
            Showing::Tee(Tee { file: file(), mark: substitute(logs.prefix.as_bytes(), &values), duplicates })
        } else if let Some(file) = (has_tee || logs.redirects.has(local_rank, channel)).then(file).flatten() {
            Showing::Redirect(file)
        } else if is_shown {
            Showing::Raw
        } else {
            Showing::Hidden
        }
    }
}
