//! Serde values in collectives.

use bytes::Bytes;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::collective::Signature;
use rankwise_transport::payload;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agreement::GATHERED_BY_TREE;
use super::parts::{pack, unpack};
use super::team::Session;

/// Goes up the tree in place of a value that is too large for it. It is no MessagePack.
const TOO_LARGE: &[u8] = &[0xc1];

pub(super) fn encode<V: Serialize>(value: &V) -> Result<Vec<u8>, Error> {
    payload::encode_value(value)
        .map_err(|cause| error(ErrorKind::Argument, format!("the value cannot be sent: {cause}")))
}

pub(super) fn decode<V: DeserializeOwned>(bytes: &[u8]) -> Result<V, Error> {
    payload::decode_value(bytes).map_err(|cause| {
        error(ErrorKind::Collective, format!("another rank's value cannot be read: {cause}"))
    })
}

/// A whole collective, in which so many ranks have an encoded value. Gives each rank's.
pub(super) fn share(
    session: &Session<'_>,
    signature: Signature,
    own: Vec<u8>,
    senders: usize,
) -> Result<Vec<Bytes>, Error> {
    let mut all = if session.compares_directly() {
        session.agree_directly(signature, |_| &own)?
    } else {
        let sent = if own.len() * senders <= GATHERED_BY_TREE { &own } else { TOO_LARGE };
        let packed = session.agree_with(signature, sent, |all| {
            Ok(if all.contains(&TOO_LARGE) {
                TOO_LARGE.to_vec()
            } else {
                pack(all.iter().copied().enumerate())
            })
        })?;
        if packed == TOO_LARGE {
            session.share(&own)?
        } else {
            let mut all = vec![Bytes::new(); session.size()];
            unpack(packed, &mut all).map(|()| all)?
        }
    };
    all[session.team.position] = own.into();
    Ok(all)
}
