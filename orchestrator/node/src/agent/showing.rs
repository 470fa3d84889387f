//! Where one of a rank's streams goes.

use super::disk::QueuedFile;

/// Where a stream is shown. It goes to the rank's log file in any case.
pub(super) enum Showing {
    /// By the driver, line by line and marked.
    Driver,
    /// On this node, as it comes.
    Raw,
    Tee(Tee),
    /// Only in this file.
    Redirect(QueuedFile),
    Hidden,
}

/// On this node with a mark before each line, and in a file if there is one.
pub(super) struct Tee {
    pub file: Option<QueuedFile>,
    pub mark: Vec<u8>,
    pub duplicates: Option<Duplicates>,
}

/// Takes the marked lines that have one of the needles.
pub(super) struct Duplicates {
    pub file: QueuedFile,
    pub needles: Vec<String>,
}

impl Tee {
    /// Gives the lines with their marks.
    pub fn pass_on(&self, lines: &[u8]) -> Vec<u8> {
        let mut marked = Vec::new();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            let start = marked.len();
            marked.extend(self.mark.iter().chain(line));
            if let Some(Duplicates { file, needles }) = &self.duplicates
                && needles.iter().any(|needle| String::from_utf8_lossy(line).contains(needle))
            {
                file.write(marked[start..].to_vec());
            }
        }
        marked
    }
}

impl Showing {
    pub fn file(&self) -> Option<&QueuedFile> {
        match self {
            Self::Tee(tee) => tee.file.as_ref(),
            Self::Redirect(file) => Some(file),
            Self::Driver | Self::Raw | Self::Hidden => None,
        }
    }
}
