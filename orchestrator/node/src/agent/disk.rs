//! Writes one job's files on a thread of their own, so that a slow disk delays no call and no heartbeat.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_transport::runtime::BlockingThread;

use super::window::Window;

pub(super) struct Disk {
    pub thread: BlockingThread,
    /// Bounds what is queued.
    pub window: Window,
}

impl Default for Disk {
    fn default() -> Self {
        Self { thread: BlockingThread::new("rankwise-disk"), window: Window::default() }
    }
}

impl Disk {
    /// Fails if the disk stalls first.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let done = self.thread.run(work);
        let disk = self.clone();
        self.window.add(1);
        self.thread.start(move || disk.window.remove(1)).inspect_err(|_| self.window.remove(1))?;
        tokio::select! {
            biased;
            result = done => result.flatten(),
            () = self.window.stalled() => Err(io::Error::other("the disk does not answer")),
        }
    }
}

type Open = Box<dyn FnOnce() -> io::Result<Box<dyn Write + Send>> + Send>;

enum Stage {
    Unopened(Open),
    Open(Box<dyn Write + Send>),
    Failed,
}

/// A file that is opened and written in the background.
pub(super) struct QueuedFile {
    disk: Arc<Disk>,
    stage: Arc<Mutex<Stage>>,
    /// Its first failure, until that is taken.
    failure: Arc<Mutex<Option<io::Error>>>,
}

impl QueuedFile {
    pub fn new<F: Write + Send + 'static>(
        disk: &Arc<Disk>,
        open: impl FnOnce() -> io::Result<F> + Send + 'static,
    ) -> Self {
        let open: Open = Box::new(|| Ok(Box::new(open()?)));
        let file = Self {
            disk: disk.clone(),
            stage: Arc::new(Mutex::new(Stage::Unopened(open))),
            failure: Arc::default(),
        };
        file.write(Vec::new());
        file
    }

    /// Queues the bytes, whether or not the window has room.
    pub fn write(&self, bytes: Vec<u8>) {
        let (disk, stage, failure) = (self.disk.clone(), self.stage.clone(), self.failure.clone());
        let len = bytes.len();
        self.disk.window.add(len);
        let started = self.disk.thread.start(move || {
            if let Err(cause) = write(&mut stage.lock(), &bytes) {
                *failure.lock() = Some(cause);
            }
            disk.window.remove(len);
        });
        if let Err(cause) = started {
            self.disk.window.remove(len);
            *self.failure.lock() = Some(cause);
        }
    }

    /// After a failure, nothing more is written.
    pub fn take_failure(&self) -> Option<io::Error> {
        self.failure.lock().take()
    }
}

fn write(stage: &mut Stage, bytes: &[u8]) -> io::Result<()> {
    let mut file = match std::mem::replace(stage, Stage::Failed) {
        Stage::Unopened(open) => open()?,
        Stage::Open(file) => file,
        Stage::Failed => return Ok(()),
    };
    file.write_all(bytes)?;
    *stage = Stage::Open(file);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_behind_a_stalled_disk_fails() {
        let disk = Arc::new(Disk::default());
        assert_eq!(disk.run(|| Ok(7)).await.unwrap(), 7);
        let (_release, released) = std::sync::mpsc::channel::<()>();
        let blocked = disk.thread.run(|| ());
        disk.thread.start(move || _ = released.recv()).unwrap();
        blocked.await.unwrap();
        disk.window.close();
        assert_eq!(disk.run(|| Ok(())).await.unwrap_err().to_string(), "the disk does not answer");
    }
}
