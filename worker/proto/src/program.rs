//! Names an executable, and the way into it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// An executable, by its content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub hash: [u8; 32],
    pub size: u64,
    pub name: String,
    pub architecture: String,
}

impl Program {
    pub fn is_same_build(&self, other: &Self) -> bool {
        self.hash == other.hash
    }

    pub fn hex(&self) -> String {
        blake3::Hash::from(self.hash).to_hex().to_string()
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (build {})", self.name, &self.hex()[..12])
    }
}

/// How to reach `init` in an executable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryPoint {
    Main,
    /// Through the test harness, by running the test of this name.
    Test(String),
    /// Through an interpreter that has the Python package.
    Python(Box<Interpreter>),
}

impl EntryPoint {
    pub fn interpreter(&self) -> Option<&Interpreter> {
        if let Self::Python(interpreter) = self { Some(interpreter) } else { None }
    }
}

/// The Python that a driver runs in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interpreter {
    /// Its `sys.executable`.
    #[serde(with = "crate::encoding::os_bytes")]
    pub executable: OsString,
    /// Like `3.12`. Pickled code runs on no other.
    pub version: String,
    /// The folder of the `rankwise` package.
    #[serde(with = "crate::encoding::os_bytes")]
    pub package: OsString,
    /// Its `sys.argv`.
    pub args: Vec<String>,
}
