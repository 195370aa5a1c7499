//! Rows encoded as MessagePack with named fields, for types too varied for the compact codec.

use bytes::Bytes;
use foreshore_model::{Error, Result, msgpack};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn row(value: &impl Serialize) -> Bytes {
    msgpack::to_vec(value).expect("it is plain data").into()
}

pub fn read<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    msgpack::from_slice(row)
        .map_err(|cause| Error::internal(format!("a stored row is damaged: {cause}")))
}
