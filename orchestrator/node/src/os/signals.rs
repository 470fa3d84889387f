//! The signals that ask a process to end.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io;
use std::task::Poll;

use rankwise_transport::signals::{ENDING, OF_THE_PROGRAM, is_ignored};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that ask a process to end.
pub struct TerminationSignals {
    listeners: Vec<(c_int, Signal)>,
    ctrl_cs: usize,
}

impl TerminationSignals {
    /// SIGINT, SIGTERM and SIGHUP, for a process that also runs a user's `main`.
    pub fn listen_beside_program() -> io::Result<Self> {
        Self::listen_for(ENDING.into_iter())
    }

    /// Those, and SIGQUIT, SIGUSR1 and SIGUSR2.
    pub fn listen() -> io::Result<Self> {
        Self::listen_also(&[])
    }

    /// Those six, and `others`.
    pub fn listen_also(others: &[c_int]) -> io::Result<Self> {
        let numbers: BTreeSet<c_int> =
            ENDING.into_iter().chain(OF_THE_PROGRAM).chain(others.iter().copied()).collect();
        Self::listen_for(numbers.into_iter())
    }

    fn listen_for(numbers: impl Iterator<Item = c_int>) -> io::Result<Self> {
        // Under `nohup`, a hang-up must stay harmless.
        numbers
            .filter(|&number| matches!(number, libc::SIGINT | libc::SIGTERM) || !is_ignored(number))
            .map(|number| Ok((number, signal(SignalKind::from_raw(number))?)))
            .collect::<io::Result<_>>()
            .map(|listeners| Self { listeners, ctrl_cs: 0 })
    }

    /// Only a person's impatience skips the grace. Launchers often send several different signals together.
    pub fn has_had_second_ctrl_c(&self) -> bool {
        self.ctrl_cs > 1
    }

    pub async fn second_ctrl_c(&mut self) {
        while !self.has_had_second_ctrl_c() {
            self.next().await;
        }
    }

    /// Forgets the Ctrl-Cs so far, which the program has taken for itself.
    pub fn forget_ctrl_c(&mut self) {
        self.ctrl_cs = 0;
    }

    /// As [`Self::next`], but passes over these.
    pub async fn next_but(&mut self, harmless: &[i32]) -> i32 {
        loop {
            let number = self.next().await;
            if !harmless.contains(&number) {
                return number;
            }
        }
    }

    /// The next signal's number. Safe to cancel.
    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|cx| {
            let arrived = self
                .listeners
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(cx).is_ready().then_some(*number));
            self.ctrl_cs += usize::from(arrived == Some(libc::SIGINT));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
