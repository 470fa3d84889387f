//! Cuts a stream of bytes into lines of bounded length.

use std::collections::VecDeque;

/// A longer line is broken here.
const MAX_LINE: usize = 64 << 10;

const KEPT_LINES: usize = 150;

/// A report has this many, or all from the start of a Python traceback.
const REPORTED_LINES: usize = 20;

const KEPT_LENGTH: usize = 400;

#[derive(Default)]
pub(super) struct Splitter {
    unfinished: Vec<u8>,
    /// Whether the unfinished line has been drawn again since it was last taken.
    is_redrawn: bool,
}

/// Where the last state of a line begins, which a progress bar draws again and again after a carriage return.
fn start_of_last_state(line: &[u8]) -> usize {
    let end = line.iter().rposition(|byte| !b"\r\n".contains(byte)).unwrap_or(0);
    line[..end].iter().rposition(|&byte| byte == b'\r').map_or(0, |at| at + 1)
}

impl Splitter {
    /// The lines that `bytes` completes, each in its last state and with its end.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let (ended, rest) =
            bytes.split_at(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1));
        let mut lines = if ended.is_empty() {
            Vec::new()
        } else {
            [&std::mem::take(&mut self.unfinished), ended].concat()
        };
        if lines.contains(&b'\r') {
            let all = lines.split_inclusive(|&byte| byte == b'\n');
            lines = all.flat_map(|line| &line[start_of_last_state(line)..]).copied().collect();
        }
        self.unfinished.extend_from_slice(rest);
        self.is_redrawn &= ended.is_empty();
        if rest.contains(&b'\r') || self.unfinished.first() == Some(&b'\r') {
            self.is_redrawn = true;
            // One return is kept, which marks the line as a bar while the rest of this state comes.
            self.unfinished.drain(..start_of_last_state(&self.unfinished).saturating_sub(1));
        }
        if self.unfinished.len() > MAX_LINE {
            // Before a character's first byte, if this is UTF-8.
            let at =
                (MAX_LINE - 3..=MAX_LINE).rfind(|&at| self.unfinished[at] & 0xc0 != 0x80).unwrap_or(MAX_LINE);
            lines.extend(self.unfinished.drain(..at));
            lines.push(b'\n');
        }
        lines
    }

    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }

    pub fn is_redrawn(&self) -> bool {
        self.is_redrawn
    }

    /// The unfinished line as a terminal would show it now, with a carriage return for its end, if that has changed.
    pub fn take_state(&mut self) -> Option<Vec<u8>> {
        let state = self.unfinished[start_of_last_state(&self.unfinished)..].trim_ascii_end();
        (std::mem::take(&mut self.is_redrawn) && !state.is_empty()).then(|| [state, b"\r"].concat())
    }

    pub fn finish(&mut self) -> Vec<u8> {
        if self.unfinished.is_empty() { Vec::new() } else { self.push(b"\n") }
    }
}

/// The line at which the last of Python's tracebacks begins.
pub fn last_traceback(lines: &[String]) -> Option<usize> {
    lines.iter().rposition(|line| line.ends_with("Traceback (most recent call last):"))
}

/// The end of a rank's output, for reports.
#[derive(Clone, Default)]
pub(super) struct LastLines(VecDeque<String>);

impl LastLines {
    pub fn push(&mut self, lines: &[u8]) {
        let newest: Vec<&[u8]> =
            lines.rsplit(|&byte| byte == b'\n').filter(|line| !line.is_empty()).take(KEPT_LINES).collect();
        for line in newest.into_iter().rev() {
            // Of a progress bar, what a terminal would be showing.
            let line = line.rsplit(|&byte| byte == b'\r').find(|part| !part.is_empty()).unwrap_or_default();
            let cut = if line.len() > KEPT_LENGTH { "…" } else { "" };
            self.0
                .push_back(format!("{}{cut}", String::from_utf8_lossy(&line[..line.len().min(KEPT_LENGTH)])));
        }
        self.0.drain(..self.0.len().saturating_sub(KEPT_LINES));
    }

    pub fn with<'a>(&self, unfinished: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
        let mut all = self.clone();
        for line in unfinished {
            all.push(line);
        }
        let traceback = last_traceback(all.0.make_contiguous());
        let start = all.0.len().saturating_sub(REPORTED_LINES).min(traceback.unwrap_or(usize::MAX));
        all.0.split_off(start).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_whole_and_an_endless_one_is_broken_between_characters() {
        let mut splitter = Splitter::default();
        assert_eq!(splitter.push(b"a"), b"");
        assert_eq!(splitter.push(b"b\nc\nd"), b"ab\nc\n");
        let broken = splitter.push("é".repeat(MAX_LINE / 2).as_bytes());
        assert_eq!(String::from_utf8(broken).unwrap().len(), MAX_LINE);
        assert_eq!(splitter.finish(), "é\n".as_bytes());
    }

    #[test]
    fn the_last_lines_include_an_unfinished_one() {
        let mut last = LastLines::default();
        for number in 0..30 {
            last.push(format!("{number}\n").as_bytes());
        }
        let lines = last.with([&b"10%\r20%\r"[..], b""].into_iter());
        assert_eq!((lines.len(), &*lines[0], &*lines[19]), (REPORTED_LINES, "11", "20%"));
    }

    #[test]
    fn a_progress_bar_has_a_state_while_it_runs_and_ends_as_one_line() {
        let mut splitter = Splitter::default();
        assert_eq!(splitter.push(b"dos\r\n\r10%"), b"dos\r\n");
        assert_eq!(splitter.take_state().unwrap(), b"10%\r");
        assert_eq!(splitter.take_state(), None);
        for _ in 0..100_000 {
            assert!(splitter.push(b"\r50%").is_empty());
        }
        splitter.push(b" done");
        assert_eq!(splitter.take_state().unwrap(), b"50% done\r");
        assert_eq!((splitter.push(b"\r100%\n"), splitter.take_state()), (b"100%\n".to_vec(), None));
    }
}
