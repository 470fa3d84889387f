//! What TLS itself needs between two hosts: rustls on blocking sockets, with the cipher that Rankwise gets.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use crate::{median, report, timings};

const PORT: u16 = 7601;

/// The hosts share their working folder.
const CERTIFICATE: &str = "floor.der";

/// rustls alone would read 4 KiB at a time, which Rankwise does not.
struct Socket(BufReader<TcpStream>);

impl Socket {
    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        Self(BufReader::with_capacity(128 << 10, stream))
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The bytes of each message, and how many are timed.
const MESSAGES: [(&str, usize, usize); 2] = [("round_trip", 8, 2000), ("64mib", 64 << 20, 10)];

/// Reads each message whole, as a call does, and sends it back.
pub async fn echo() {
    let made = rcgen::generate_simple_self_signed(["h1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key);
    std::fs::write(CERTIFICATE, made.cert.der()).unwrap();
    let listener = TcpListener::bind(("0.0.0.0", PORT)).unwrap();
    println!("listening");
    let connection = ServerConnection::new(Arc::new(config.unwrap())).unwrap();
    let mut stream = StreamOwned::new(connection, Socket::new(listener.accept().unwrap().0));
    for (_, len, runs) in MESSAGES {
        let mut message = vec![0; len];
        timings(runs, async || {
            stream.read_exact(&mut message).and_then(|()| stream.write_all(&message)).unwrap()
        })
        .await;
    }
}

pub async fn run() {
    let mut roots = RootCertStore::empty();
    roots.add(std::fs::read(CERTIFICATE).unwrap().into()).unwrap();
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connection = ClientConnection::new(Arc::new(config), "h1".try_into().unwrap()).unwrap();
    let mut stream = StreamOwned::new(connection, Socket::new(TcpStream::connect(("h1", PORT)).unwrap()));
    for (name, len, runs) in MESSAGES {
        let (sent, mut received) = (vec![7; len], vec![0; len]);
        let round_trip =
            async || stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received)).unwrap();
        report(&format!("floor_tls_{name}"), median(timings(runs, round_trip).await), "us");
        assert!(received == sent);
    }
}
