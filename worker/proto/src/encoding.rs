//! How the framework's own messages become bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Encodes one of the framework's own messages. Both ends run one protocol version, so fields go by position.
///
/// # Errors
/// When a field cannot be serialized.
pub fn encode_message<T: Serialize>(message: &T) -> std::io::Result<Vec<u8>> {
    rmp_serde::to_vec(message).map_err(std::io::Error::other)
}

/// Decodes one of the framework's own messages.
///
/// # Errors
/// When the bytes are not a `T`.
pub fn decode_message<T: DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(32);
    T::deserialize(&mut reader).map_err(|error| std::io::Error::new(std::io::ErrorKind::InvalidData, error))
}

/// For `#[serde(with)]`: a path as its bytes, since serde refuses one that is not UTF-8.
pub mod any_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::PathBuf;

    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
        serde_bytes::serialize(&path.as_ref().map(|path| path.as_os_str().as_bytes()), serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
        let bytes: Option<Vec<u8>> = serde_bytes::deserialize(deserializer)?;
        Ok(bytes.map(|bytes| OsString::from_vec(bytes).into()))
    }
}

/// For `#[serde(with)]`: an `OsString` as its bytes alone, with no name of a system.
pub mod os_bytes {
    use std::ffi::{OsStr, OsString};
    use std::os::unix::ffi::{OsStrExt, OsStringExt};

    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(text: &OsStr, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(text.as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<OsString, D::Error> {
        serde_bytes::deserialize(deserializer).map(OsString::from_vec)
    }
}
