//! TLS between machines. Certificates are throwaway; identity comes from the token.
//!
//! After the handshake each end proves the token over a secret that TLS exports for this connection alone.
//! A man in the middle has two connections with two secrets, so a proof that he relays does not hold.

use std::io;
use std::sync::{Arc, OnceLock};

use rankwise_proto::token::Token;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{self, DigitallySignedStruct, SignatureScheme};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::error::NetError;
use super::keys;

const EXPORTER_LABEL: &[u8] = b"EXPORTER-rankwise-token";

fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: OnceLock<Arc<CryptoProvider>> = OnceLock::new();
    PROVIDER.get_or_init(|| Arc::new(keys::provider())).clone()
}

pub(super) fn acceptor() -> io::Result<TlsAcceptor> {
    let key = keys::signing_key()?;
    let certificate = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)
        .and_then(|pair| rcgen::CertificateParams::new(["rankwise".to_owned()])?.self_signed(&pair))
        .map_err(io::Error::other)?;
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| {
            builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into())
        })
        .map_err(io::Error::other)?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

pub(super) fn client_config() -> io::Result<rustls::ClientConfig> {
    let builder = rustls::ClientConfig::builder_with_provider(provider());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).map_err(io::Error::other)?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate)).with_no_client_auth())
}

/// The dialler proves first, so that a stranger who connects gets nothing to guess the token against.
pub(super) async fn connect(stream: TcpStream, token: &Token) -> Result<Box<TlsStream<TcpStream>>, NetError> {
    super::tcp::set_up(&stream)?;
    let name = ServerName::IpAddress(stream.peer_addr()?.ip().into());
    let mut stream = TlsConnector::from(Arc::new(client_config()?)).connect(name, stream).await?;
    let binding =
        stream.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None).map_err(io::Error::other)?;
    stream.write_all(proof(token, b"client", &binding).as_bytes()).await?;
    stream.flush().await?;
    let mut answer = [0; 32];
    stream.read_exact(&mut answer).await?;
    if proof(token, b"server", &binding) == answer {
        Ok(Box::new(stream.into()))
    } else {
        Err(NetError::Token)
    }
}

pub(super) async fn accept(
    acceptor: &TlsAcceptor,
    stream: TcpStream,
    token: &Token,
) -> Result<Box<TlsStream<TcpStream>>, NetError> {
    super::tcp::set_up(&stream)?;
    let mut stream = acceptor.accept(stream).await?;
    let binding =
        stream.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None).map_err(io::Error::other)?;
    let mut claim = [0; 32];
    stream.read_exact(&mut claim).await?;
    let proved = proof(token, b"client", &binding) == claim;
    // Zeroes tell an honest peer that its token is wrong, where a hang-up would look like a network fault.
    stream.write_all(&if proved { proof(token, b"server", &binding).into() } else { [0; 32] }).await?;
    stream.flush().await?;
    if proved { Ok(Box::new(stream.into())) } else { Err(NetError::Token) }
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &provider().signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Comparing two hashes takes constant time.
fn proof(token: &Token, prover: &[u8], binding: &[u8; 32]) -> blake3::Hash {
    blake3::keyed_hash(&token.0, &[prover, binding].concat())
}
