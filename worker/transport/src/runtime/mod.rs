//! Where the framework's own tasks and actors run, and who hears when one fails.

mod blocking;
mod park;
mod supervised;
mod threads;

pub use self::blocking::BlockingThread;
pub use self::park::block_thread_on;
pub use self::supervised::spawn_supervised;
pub use self::threads::{Background, CONTROL, DATA, GATEWAY, Task, exit_on_own_panic, on_panic};
