//! TLS keys from the kernel's randomness.
//!
//! aws-lc would draw them from a generator of its own, which it seeds by timing the processor. That costs a process
//! some 50 ms of CPU time at its first connection, and only a variable at build time turns it off. Its
//! post-quantum key exchange takes no randomness from outside, so the exchange is X25519 alone.

use std::io;

use aws_lc_rs::agreement::{self, PrivateKey, PublicKey, UnparsedPublicKey, X25519};
use aws_lc_rs::signature::Ed25519KeyPair;
use tokio_rustls::rustls::crypto::{
    ActiveKeyExchange, CryptoProvider, GetRandomFailed, SecureRandom, SharedSecret, SupportedKxGroup,
    aws_lc_rs as standard,
};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{Error, NamedGroup, PeerMisbehaved};

pub(super) fn provider() -> CryptoProvider {
    CryptoProvider { secure_random: &Kernel, kx_groups: vec![&Kernel], ..standard::default_provider() }
}

/// Ed25519, which needs no randomness to sign.
pub(super) fn signing_key() -> io::Result<PrivatePkcs8KeyDer<'static>> {
    let pair = Ed25519KeyPair::from_seed_unchecked(&seed().map_err(io::Error::other)?);
    Ok(pair.map_err(io::Error::other)?.to_pkcs8v1().map_err(io::Error::other)?.as_ref().to_vec().into())
}

fn seed() -> Result<[u8; 32], Error> {
    let mut seed = [0; 32];
    Kernel.fill(&mut seed)?;
    Ok(seed)
}

#[derive(Debug)]
struct Kernel;

impl SecureRandom for Kernel {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

impl SupportedKxGroup for Kernel {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let private = PrivateKey::from_private_key(&X25519, &seed()?).map_err(|_| GetRandomFailed)?;
        let public = private.compute_public_key().map_err(|_| GetRandomFailed)?;
        Ok(Box::new(Exchange { private, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

struct Exchange {
    private: PrivateKey,
    public: PublicKey,
}

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        let (theirs, invalid) = (UnparsedPublicKey::new(&X25519, theirs), PeerMisbehaved::InvalidKeyShare);
        agreement::agree(&self.private, theirs, invalid.into(), |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_ref()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_exchange_has_a_new_key_and_agrees_with_the_standard_one() {
        let (ours, theirs) = (Kernel.start().unwrap(), standard::kx_group::X25519.start().unwrap());
        let (our_key, their_key) = (ours.pub_key().to_vec(), theirs.pub_key().to_vec());
        assert_ne!(our_key, Kernel.start().unwrap().pub_key());
        let secrets = [ours.complete(&their_key).unwrap(), theirs.complete(&our_key).unwrap()];
        assert_eq!(secrets[0].secret_bytes(), secrets[1].secret_bytes());
    }

    #[test]
    fn a_key_that_would_fix_the_secret_is_refused() {
        for key in [&[0; 32][..], &[9; 31]] {
            assert!(Kernel.start().unwrap().complete(key).is_err());
        }
    }
}
