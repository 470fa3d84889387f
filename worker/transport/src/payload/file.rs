//! A payload in a checkpoint's file: a mark, the number of its parts, each one's length, and their bytes.
//!
//! The first part is the payload's own bytes, and the others are its blocks. Numbers take 8 bytes, little-endian.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::num::NonZeroU64;
use std::path::Path;

use rankwise_proto::state::StateFile;
use rustix::fs::{Advice, fadvise};

use super::encoded::Payload;
use crate::limits;
use crate::shm::Draft;

const MARK: [u8; 8] = *b"RANKWISE";
/// So many bytes are written at a time.
const PIECE: usize = 8 << 20;

/// Why a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// It is not as it was written.
    #[error("{0}")]
    Damaged(String),
    /// It may well be.
    #[error("{0}")]
    Unreadable(String),
}

impl FileError {
    pub fn of(path: &Path, cause: &io::Error) -> Self {
        let name = path.file_name().unwrap_or_default().display();
        match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                Self::Damaged(format!("{name} is missing"))
            }
            io::ErrorKind::InvalidData => Self::Damaged(format!("{name} {cause}")),
            _ => Self::Unreadable(format!("cannot read {}: {}", path.display(), limits::explained(cause))),
        }
    }
}

/// Makes the file, and returns when it is on the disk.
///
/// # Errors
/// When it exists, or cannot be written.
pub fn write(path: &Path, payload: &Payload) -> io::Result<StateFile> {
    let parts: Vec<&[u8]> =
        std::iter::once(payload.bytes()).chain(payload.blocks().iter().map(|block| &block[..])).collect();
    let mut head = MARK.to_vec();
    for number in std::iter::once(parts.len()).chain(parts.iter().map(|part| part.len())) {
        head.extend_from_slice(&(number as u64).to_le_bytes());
    }
    let (mut writer, mut hasher) = (BufWriter::new(File::create_new(path)?), blake3::Hasher::new());
    let mut handed_over = 0;
    for piece in std::iter::once(&head[..]).chain(parts).flat_map(|part| part.chunks(PIECE)) {
        writer.write_all(piece)?;
        hasher.update(piece);
        if let Some(length) =
            NonZeroU64::new(hasher.count() - handed_over).filter(|length| length.get() >= PIECE as u64)
        {
            // This advice has Linux start writing them out, so the disk works while the next are copied and hashed.
            let _ = fadvise(writer.get_ref(), handed_over, Some(length), Advice::DontNeed);
            handed_over = hasher.count();
        }
    }
    writer.into_inner()?.sync_all()?;
    Ok(StateFile { path: path.into(), size: hasher.count(), blake3: hasher.finalize().to_string() })
}

fn changed(how: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how.into())
}

/// Hashes what is read from a file of the right size.
struct Reader {
    file: BufReader<File>,
    hasher: blake3::Hasher,
}

impl Reader {
    fn open(expected: &StateFile) -> io::Result<Self> {
        let file = File::open(&expected.path)?;
        let size = file.metadata()?.len();
        if size != expected.size {
            return Err(changed(format!("has {size} bytes in place of {}", expected.size)));
        }
        Ok(Self { file: BufReader::new(file), hasher: blake3::Hasher::new() })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact(bytes)?;
        self.hasher.update(bytes);
        Ok(())
    }

    fn word(&mut self) -> io::Result<[u8; 8]> {
        let mut word = [0; 8];
        self.fill(&mut word).map(|()| word)
    }

    /// Of the parts, which make up the rest of the file's `size`.
    fn lengths(&mut self, size: u64) -> io::Result<Vec<usize>> {
        let malformed = || changed("is not a state's file");
        if size < 24 || self.word()? != MARK {
            return Err(malformed());
        }
        let count = Some(u64::from_le_bytes(self.word()?)).filter(|count| (1..=size / 8 - 2).contains(count));
        let lengths =
            (0..count.ok_or_else(malformed)?).map(|_| Ok(u64::from_le_bytes(self.word()?) as usize));
        let lengths = lengths.collect::<io::Result<Vec<_>>>()?;
        let total =
            lengths.iter().fold(self.hasher.count(), |total, &length| total.saturating_add(length as u64));
        if total == size { Ok(lengths) } else { Err(malformed()) }
    }

    fn finish(mut self, expected: &StateFile) -> io::Result<()> {
        self.hasher.update_reader(self.file)?;
        let is_same = self.hasher.finalize().to_string() == expected.blake3;
        if is_same { Ok(()) } else { Err(changed("does not have its hash")) }
    }
}

/// # Errors
/// Unless the file is as it was written.
pub fn verify(file: &StateFile) -> Result<(), FileError> {
    Reader::open(file)
        .and_then(|reader| reader.finish(file))
        .map_err(|cause| FileError::of(file.path.as_ref(), &cause))
}

/// # Errors
/// Unless the file is as it was written, and there is memory for it.
pub fn read(file: &StateFile) -> Result<Payload, FileError> {
    let read = || {
        let mut reader = Reader::open(file)?;
        let mut blocks = Vec::new();
        for length in reader.lengths(file.size)? {
            let mut draft = Draft::new(length)?;
            reader.fill(draft.bytes_mut())?;
            blocks.push(draft.finish());
        }
        reader.finish(file)?;
        Ok(Payload::new(blocks.remove(0).to_vec(), blocks))
    };
    read().map_err(|cause| FileError::of(file.path.as_ref(), &cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_comes_back_and_any_changed_byte_or_length_is_damage() {
        let folder = tempfile::tempdir().unwrap();
        let large = Payload::of(&vec![7_u32; 100_000]).unwrap();
        let file = write(&folder.path().join("large"), &large).unwrap();
        assert_eq!(read(&file).unwrap().value::<Vec<u32>>().unwrap(), [7; 100_000]);

        let file = write(&folder.path().join("small"), &Payload::of(&"text").unwrap()).unwrap();
        let whole = std::fs::read(&file.path).unwrap();
        let flipped = (0..whole.len()).map(|at| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat());
        for bytes in flipped.chain([Vec::new(), whole.repeat(2)]) {
            std::fs::write(&file.path, bytes).unwrap();
            assert!(matches!(
                (verify(&file), read(&file)),
                (Err(FileError::Damaged(_)), Err(FileError::Damaged(_)))
            ));
        }
    }
}
