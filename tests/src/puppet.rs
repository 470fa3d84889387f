//! Runs programs under test, and steers the `puppet` driver through its standard input.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwise::ErrorKind;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::probe::{Act, Facts};
use crate::{PATIENCE, eventually, processes};

/// What the puppet is told. It answers each with one line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Starts a cluster from this YAML.
    Start(String),
    /// Has the driver send calls to so many other nodes at most, which forward them to the rest.
    LimitRelays(usize),
    /// Spawns a probe in this role, to which later orders go.
    Spawn(String, Option<Act>),
    /// Sends later orders to the probe that was spawned as this one in turn.
    Turn(usize),
    /// Calls `facts`.
    Facts,
    /// Calls `act`.
    Act(Act),
    /// Calls `act_twice`.
    ActTwice(Act, Act),
    /// Calls `act_in_turn`, and gives the number of items and the error that ended them.
    Stream(Vec<Act>),
    /// Calls `act`, and answers without waiting for it.
    Begin(Act),
    /// Sets what the probe does when it is dropped.
    OnDrop(Act),
    /// Calls `exchange` with so many bytes each way, over and over in the background until `Join`.
    Haul(usize),
    /// Asks for a result of so many bytes.
    Receive(usize),
    /// Gives how many of the calls of `Haul` have ended.
    Hauled,
    /// Waits for what `Begin` and `Haul` started.
    Join,
    /// Makes so many calls, dropping or timing out some.
    Swamp(u64),
    /// Gives the times of so many calls of `echo`.
    Time(usize),
    /// Takes Ctrl-C over, answers, and at Ctrl-C does this and answers again.
    TakeCtrlC(Act),
    /// Spawns a server, and keeps one of its streams open.
    OpenStream,
    /// Has `main` handle SIGUSR1, answers, and answers again when that comes.
    HandleUsr1,
    /// Spawns a server in this role, which stores so many pieces.
    Store(String, u64),
    /// Fetches those in the driver, and gives their number.
    Fetch,
    /// Has a server in this role fetch them after the act, in the background until `Join`.
    BeginLoad(String, Act),
    /// Balances so many items one by one, beside a whole argument of 1 KiB, within this time.
    Balance(u64, Duration),
    /// Runs a drill.
    Drill(crate::drills::Drill),
    /// Runs a drill of calls from workers.
    CallDrill(crate::call_drills::CallDrill),
    /// Has an agent in the first role send so many bytes to each rank of a server in the second, and get them back.
    HaulBetween(String, String, usize),
    /// Spawns a server, and publishes it under this name.
    Publish(String),
    /// Attaches to the server of this name, to which the following orders go. They also go to one that it has published.
    Attach(String),
    /// Reads the server's numbers up to this one, and gives their sum.
    Count(u64),
    /// Opens a stream without end, reads one item, and keeps it.
    Hoard,
    /// Reads on in that stream, until it fails.
    Drain,
    /// Calls the server's `anywhere`.
    Serve(Act),
    /// Calls `act`, and returns its error from `main`.
    ActOrFail(Act),
    /// Calls `process::exit`.
    Exit(i32),
    /// Panics.
    Panic,
}

/// An error, as the puppet reports it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Fault {
    pub kind: ErrorKind,
    pub group: Option<String>,
    pub rank: Option<usize>,
    pub node: Option<String>,
    pub text: String,
}

/// What starts the line of an answer.
pub const ANSWER: &str = "answer ";

/// Only this much of a program's output is kept.
const KEPT: usize = 1 << 20;

/// A program that a test started. Dropping it kills the program, and whatever it left.
pub struct Program {
    child: Child,
    mark: String,
    answers: Mutex<Receiver<String>>,
    output: Arc<Mutex<String>>,
    readers: Vec<std::thread::JoinHandle<()>>,
}

impl Program {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let mark = format!("{:032x}", fastrand::u128(..));
        command.env("TEST_MARK", &mark).env("RUST_BACKTRACE", "0").process_group(0);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (answer, answers) = mpsc::channel();
        let output = Arc::new(Mutex::new(String::new()));
        let read = |stream: Box<dyn Read + Send>| {
            let (answer, output) = (answer.clone(), output.clone());
            std::thread::spawn(move || {
                for line in BufReader::new(stream).lines().map_while(Result::ok) {
                    let mut output = output.lock().unwrap();
                    match line.strip_prefix(ANSWER) {
                        Some(json) => drop(answer.send(json.to_owned())),
                        None if output.len() < KEPT => output.extend([&line, "\n"]),
                        None => {}
                    }
                }
            })
        };
        let readers =
            vec![read(Box::new(child.stdout.take().unwrap())), read(Box::new(child.stderr.take().unwrap()))];
        Self { child, mark: format!("TEST_MARK={mark}"), answers: Mutex::new(answers), output, readers }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed, apart from answers.
    pub fn output(&self) -> String {
        self.output.lock().unwrap().clone()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn await_output(&self, text: &str) {
        eventually(&format!("the program prints {text:?}"), || self.output().contains(text));
    }

    /// Gives an order, without waiting for the answer.
    pub fn send(&mut self, order: &Order) {
        self.type_line(&serde_json::to_string(order).unwrap());
    }

    /// Writes a line to its input.
    pub fn type_line(&mut self, line: &str) {
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{line}");
    }

    /// The next answer, if one comes within `limit`.
    pub fn answer_within<T: DeserializeOwned>(&self, limit: Duration) -> Option<Result<T, Fault>> {
        self.answers.lock().unwrap().recv_timeout(limit).ok().map(|json| serde_json::from_str(&json).unwrap())
    }

    /// The next answer.
    #[track_caller]
    #[allow(clippy::missing_errors_doc)]
    pub fn answer<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        self.answer_within(PATIENCE).unwrap_or_else(|| panic!("the puppet gave no answer"))
    }

    /// Gives an order that must fail.
    #[track_caller]
    pub fn fail(&mut self, order: &Order) -> Fault {
        self.send(order);
        self.answer::<serde_json::Value>().unwrap_err()
    }

    /// Gives an order that must succeed.
    #[track_caller]
    pub fn get<T: DeserializeOwned>(&mut self, order: &Order) -> T {
        self.send(order);
        self.answer().unwrap_or_else(|fault| panic!("{order:?} failed: {}", fault.text))
    }

    /// Gives an order that must succeed, and has no result.
    #[track_caller]
    pub fn order(&mut self, order: &Order) {
        self.get::<()>(order);
    }

    /// Starts a cluster, and a probe in the role `default`.
    #[track_caller]
    pub fn bring_up(&mut self, yaml: &str) -> Vec<Facts> {
        self.order(&Order::Start(yaml.to_owned()));
        self.spawn("default")
    }

    /// Spawns a probe.
    #[track_caller]
    pub fn spawn(&mut self, role: &str) -> Vec<Facts> {
        self.order(&Order::Spawn(role.to_owned(), None));
        self.get(&Order::Facts)
    }

    /// Signals its whole process group, as a terminal does.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process_group(rustix::process::Pid::from_child(&self.child), signal);
    }

    /// Ends its input, after which the puppet returns from `main`.
    pub fn dismiss(&mut self) -> &mut Self {
        self.child.stdin = None;
        self
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn status(&mut self) -> ExitStatus {
        eventually("the program exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Waits for it to exit, and for the end of its output.
    #[track_caller]
    pub fn finish(&mut self) -> (Option<i32>, String) {
        let status = self.status();
        eventually("the output ends", || self.readers.iter().all(std::thread::JoinHandle::is_finished));
        (status.code(), self.output())
    }

    /// It and its descendants that are still there.
    pub fn survivors(&self) -> Vec<u32> {
        processes::marked(&self.mark)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "--- output of process {}:\n{}",
                self.pid(),
                self.output().chars().take(4000).collect::<String>()
            );
        }
        let _ = self.child.kill();
        self.survivors().into_iter().for_each(|pid| processes::signal(pid, Signal::KILL));
        let _ = self.child.wait();
    }
}

/// The YAML of one group named `default`, with `keys` in it and `settings` under `rankwise`.
pub fn yaml(keys: &str, settings: &str) -> String {
    format!("device_groups: {{default: {{workers: default, {keys}}}}}\nrankwise: {{{settings}}}")
}
