//! Answers `rankwise logs --head`, on a connection that the head joins to the command's.

use std::cell::Cell;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use rankwise_proto::address::HeadAddress;
use rankwise_proto::ids::RequestId;
use rankwise_proto::messages::head::Opening;
use rankwise_proto::messages::logs::{LogQuery, LogReply, LogRequest};
use rankwise_proto::token::Token;
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, read_message, write_message};
use rankwise_transport::runtime::{BlockingThread, DATA};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::log_files::known_folders;
use crate::run_logs;

const CHUNK: usize = 64 << 10;

/// An empty reply this often shows the command that a quiet log is still being read.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);

/// Takes bytes no faster than the command does, and fails once that is gone.
struct Replies {
    queue: mpsc::Sender<LogReply>,
    last_sent: Cell<Instant>,
}

impl Replies {
    fn send(&self, reply: LogReply) -> io::Result<()> {
        self.last_sent.set(Instant::now());
        self.queue.blocking_send(reply).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for &Replies {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.send(LogReply::Bytes(chunk.to_vec())).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.last_sent.get().elapsed() < HEARTBEAT_EVERY {
            Ok(())
        } else {
            self.send(LogReply::Bytes(Vec::new()))
        }
    }
}

fn read(LogRequest { folder, query }: LogRequest, replies: &Replies) -> io::Result<()> {
    let folders = folder.map_or_else(known_folders, |folder| [folder].into());
    let mut runs = folders.iter().flat_map(|folder| run_logs::runs(folder));
    match query {
        LogQuery::Runs => runs.try_for_each(|(_, run)| replies.send(LogReply::Run(run))),
        LogQuery::Lines(name, selection) => {
            let found = runs.find(|(_, run)| run.name == name);
            let (path, _) = found.ok_or_else(|| io::Error::other("the run has just been removed"))?;
            run_logs::show(&path, &selection, &mut BufWriter::with_capacity(CHUNK, replies))
        }
    }
}

async fn answer(mut connection: Connection) -> io::Result<()> {
    let request = timeout(HANDSHAKE_TIMEOUT, read_message(&mut connection)).await??;
    let (replies, mut unsent) = mpsc::channel(4);
    BlockingThread::new("rankwise-logs").start(move || {
        let replies = Replies { queue: replies, last_sent: Cell::new(Instant::now()) };
        let last = read(request, &replies)
            .map_or_else(|cause| LogReply::Failed(cause.to_string()), |()| LogReply::End);
        let _ = replies.send(last);
    })?;
    loop {
        let reply = tokio::select! {
            reply = unsent.recv() => reply,
            // The command says no more, so this is its end.
            _ = connection.read_u8() => None,
        };
        match reply {
            Some(reply) => write_message(&mut connection, &reply).await?,
            None => return connection.shutdown().await,
        }
    }
}

/// A failure here concerns one connection, whose other end will report it.
pub(super) fn serve(head: HeadAddress, token: Option<Token>, request_id: RequestId) {
    tokio::spawn(DATA.run(async move {
        let opening = Opening::Accept(request_id);
        answer(Connection::dial_head(&head, token.as_ref(), &opening).await.ok()?).await.ok()
    }));
}
