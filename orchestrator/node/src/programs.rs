//! Drivers' executables on a standing cluster's nodes: sent once, kept by content hash, and pruned.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rankwise_proto::program::Program;
use rankwise_proto::resources;
use rankwise_proto::version::Version;
use rankwise_transport::limits::explained;
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, read_message, write_message};
use rankwise_transport::runtime::BlockingThread;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::os::env::variable;
use crate::os::folders;
use crate::os::role::{OWN_EXECUTABLE, own_interpreter, program_name};

const PIECE: u64 = 256 << 10;
const DEFAULT_LIMIT: u64 = 4 << 30;

/// A program that was offered this recently is about to be used, and is not pruned.
const FRESH: Duration = Duration::from_secs(60);

/// The node's answer to an offer: whether it wants the bytes.
type Wanted = Result<bool, String>;

pub struct Cache {
    folder: PathBuf,
    limit: u64,
}

impl Cache {
    pub fn of_this_user() -> Self {
        let folder = variable("RANKWISE_CACHE_DIR")
            .map_or_else(|| folders::cache().unwrap_or_default(), PathBuf::from);
        let limit = variable("RANKWISE_CACHE_SIZE").and_then(|text| resources::parse_size(&text));
        Self {
            folder: std::path::absolute(folder.join("programs")).unwrap_or(folder),
            limit: limit.unwrap_or(DEFAULT_LIMIT),
        }
    }

    /// The file keeps the program's name, which is what `ps` shows.
    fn path(&self, program: &Program) -> PathBuf {
        self.folder.join(program.hex()).join(folders::file_name(&program.name))
    }

    /// The program's path, and a lock that keeps it there.
    pub fn pin(&self, program: &Program) -> io::Result<(PathBuf, File)> {
        let path = self.path(program);
        let folder = File::open(path.parent().unwrap_or(&self.folder))?;
        // Where the file system has no locks, the folder's age is the only protection.
        let _ = folder.try_lock_shared();
        folder.set_modified(SystemTime::now())?;
        fs::metadata(&path).map(|_| (path, folder))
    }

    /// The node's side of [`send_if_wanted`].
    pub async fn receive(self, program: Program, mut connection: Connection) -> io::Result<()> {
        let disk = BlockingThread::new("rankwise-disk");
        let folder = self.folder.clone();
        let explain = |cause: io::Error| {
            let cause = explained(&cause);
            format!(
                "it cannot store the program in {}: {cause}; set RANKWISE_CACHE_DIR there",
                folder.display()
            )
        };
        let own = std::env::consts::ARCH;
        let path = self.path(&program);
        let slot = if program.architecture == own {
            let program = program.clone();
            let reserve =
                move || self.pin(&program).map_or_else(|_| self.reserve(&program).map(Some), |_| Ok(None));
            disk.run(reserve).await.flatten().map_err(explain)
        } else {
            Err(format!("it is {own}, and the program is built for {}", program.architecture))
        };
        write_message::<Wanted>(&mut connection, &slot.as_ref().map(Option::is_some).map_err(String::clone))
            .await?;
        let Ok(Some((partial, file, _pin))) = slot else { return Ok(()) };
        let copied = copy(&program, &mut connection, file, &disk).await;
        let store = move || {
            let stored = copied.and_then(|()| fs::rename(&partial, path));
            let _ = fs::remove_file(&partial);
            stored
        };
        write_message(&mut connection, &disk.run(store).await.flatten().map_err(explain)).await
    }

    /// Makes room, and opens a file that takes the real name only when it is whole.
    fn reserve(&self, program: &Program) -> io::Result<(PathBuf, File, File)> {
        self.prune(program.size, SystemTime::now());
        let folder = self.folder.join(program.hex());
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let pin = File::open(&folder)?;
        let _ = pin.try_lock_shared();
        let partial = folder.join(format!(".partial-{:016x}", fastrand::u64(..)));
        let file = File::options().write(true).create_new(true).mode(0o700).open(&partial)?;
        Ok((partial, file, pin))
    }

    /// Removes the programs used longest ago, until `incoming` more bytes fit or only those in use are left.
    fn prune(&self, incoming: u64, now: SystemTime) {
        let size = |folder: &Path| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
                .sum::<u64>()
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours =
            entries.filter(|entry| blake3::Hash::from_hex(entry.file_name().as_encoded_bytes()).is_ok());
        let mut programs: Vec<_> = ours
            .filter_map(|entry| {
                Some((entry.metadata().ok()?.modified().ok()?, size(&entry.path()), entry.path()))
            })
            .collect();
        programs.sort();
        let mut total = programs.iter().fold(incoming, |total, (_, size, _)| total.saturating_add(*size));
        for (used, size, folder) in programs {
            if total > self.limit && used + FRESH < now && folders::remove_unless_locked(&folder) {
                total -= size;
            }
        }
    }
}

async fn copy(
    program: &Program,
    connection: &mut Connection,
    file: File,
    disk: &BlockingThread,
) -> io::Result<()> {
    let mut hasher = blake3::Hasher::new();
    let mut file = Ok(file);
    while hasher.count() < program.size {
        let mut piece = vec![0; (program.size - hasher.count()).min(PIECE) as usize];
        tokio::time::timeout(6 * HANDSHAKE_TIMEOUT, connection.read_exact(&mut piece)).await??;
        hasher.update(&piece);
        // On a full disk the rest is still read, so that the driver gets to hear why.
        file = disk.run(move || file.and_then(|mut file| file.write_all(&piece).map(|()| file))).await?;
    }
    if hasher.finalize() != program.hash {
        return Err(io::Error::other("the bytes do not match their hash"));
    }
    disk.run(|| file?.sync_all()).await?
}

/// This process's executable. Hashing it blocks. In Python, what counts is the version of that and of the package.
pub fn own_program() -> io::Result<Program> {
    static OWN: std::sync::OnceLock<Program> = std::sync::OnceLock::new();
    if let Some(own) = OWN.get() {
        return Ok(own.clone());
    }
    let mut hasher = blake3::Hasher::new();
    let name = match own_interpreter() {
        Some(interpreter) => {
            let name = format!("Python {} with {}", interpreter.version, Version::ours());
            hasher.update(name.as_bytes());
            name
        }
        None => {
            hasher.update_reader(File::open(OWN_EXECUTABLE)?)?;
            program_name()
        }
    };
    let architecture = std::env::consts::ARCH.to_owned();
    Ok(OWN
        .get_or_init(|| Program { hash: hasher.finalize().into(), size: hasher.count(), name, architecture })
        .clone())
}

/// The driver's side, after its hello.
pub async fn send_if_wanted(mut connection: Connection) -> io::Result<()> {
    if read_message::<Wanted>(&mut connection).await?.map_err(io::Error::other)? {
        let disk = BlockingThread::new("rankwise-disk");
        let file = Arc::new(disk.run(|| File::open(OWN_EXECUTABLE)).await??);
        loop {
            let (file, mut piece) = (file.clone(), Vec::new());
            let piece =
                disk.run(move || (&*file).take(PIECE).read_to_end(&mut piece).map(|_| piece)).await??;
            if piece.is_empty() {
                break;
            }
            connection.write_all(&piece).await?;
        }
        connection.flush().await?;
        read_message::<Result<(), String>>(&mut connection).await?.map_err(io::Error::other)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unused_programs_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().to_owned(), limit: 350 };
        let programs = [1, 2, 3, 4].map(|byte| Program {
            hash: [byte; 32],
            size: 100,
            name: "../p".into(),
            architecture: String::new(),
        });
        let mut pins = Vec::new();
        for (age, program) in (0..4).rev().zip(&programs) {
            let (partial, mut file, pin) = cache.reserve(program).unwrap();
            file.write_all(&[0; 100]).unwrap();
            fs::rename(partial, cache.path(program)).unwrap();
            pin.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
            pins.push(pin);
        }
        for pin in pins.drain(1..) {
            pin.unlock().unwrap();
        }
        cache.prune(100, SystemTime::now() + 2 * FRESH);
        assert_eq!(programs.map(|program| cache.path(&program).exists()), [true, false, false, true]);
    }
}
