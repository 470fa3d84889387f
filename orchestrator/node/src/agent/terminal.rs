//! A terminal between a script and this node's own, so that the script sees one and its output is still kept.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rankwise_proto::messages::agent::OutputChannel;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, isatty, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

fn own_stream(channel: OutputChannel) -> BorrowedFd<'static> {
    if channel == OutputChannel::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() }
}

/// The end to read and the end for the script, if this process's own stream is a terminal and another can be had.
pub(super) fn open_like_own(channel: OutputChannel) -> Option<(OwnedFd, OwnedFd)> {
    if !isatty(own_stream(channel)) {
        return None;
    }
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags).ok()?;
    unlockpt(&ours).ok()?;
    let theirs = ioctl_tiocgptpeer(&ours, flags).ok()?;
    // The real terminal turns line ends into its own.
    let mut modes = tcgetattr(&theirs).ok()?;
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &modes).ok()?;
    copy_size(channel, &ours);
    Some((ours, theirs))
}

/// No signal tells an agent that the window has changed, since it has left the terminal.
pub(super) fn copy_size(channel: OutputChannel, to: impl AsFd) {
    if let Ok(size) = tcgetwinsize(own_stream(channel)) {
        let _ = tcsetwinsize(to, size);
    }
}
