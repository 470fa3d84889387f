//! A running `rankwise dashboard`, and ways to read it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use crate::browser::Browser;
use crate::puppet::Program;

pub use crate::hosts::TOKEN;

/// Dropping it ends the server.
pub struct Dashboard {
    server: Program,
    address: String,
}

impl Dashboard {
    /// `rankwise` is the command, with no arguments yet.
    pub fn start(rankwise: &mut Command) -> Self {
        let server = Program::start(
            rankwise.args(["dashboard", "--listen", "127.0.0.1:0"]).env("RANKWISE_TOKEN", TOKEN),
        );
        server.await_output("sign in");
        assert!(!server.output().contains(TOKEN));
        let address = server.output().split('/').nth(2).unwrap().to_owned();
        Self { server, address }
    }

    /// The whole response to a line like `GET /`.
    pub fn request(&self, line: &str, token: &str) -> String {
        let (mut stream, mut response) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(stream, "{line} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).map(|_| response).unwrap()
    }

    /// The same for a `GET` with the right token.
    pub fn get(&self, path: &str) -> String {
        self.request(&format!("GET {path}"), TOKEN)
    }

    /// The server's.
    pub fn pid(&self) -> u32 {
        self.server.pid()
    }

    /// The page, once it has figures.
    pub fn in_browser(&self) -> Browser {
        let browser = Browser::open(&format!("http://anyone:{TOKEN}@{}/", self.address));
        browser.await_text("#connection", "Updated");
        browser
    }
}
