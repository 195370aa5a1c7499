//! Values of any size, which pass through a chunk at a time and are never held whole.

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::IntoResponse;
use bytes::{Buf, BytesMut};
use foreshore_model::limits::{CHUNK, VALUE};
use foreshore_model::{Error, Format, LargeValue, ReadLevel, Result, UploadId, Value};
use foreshore_protocol::{ChunkId, requests};
use futures::{StreamExt, TryStreamExt, stream};

use crate::failure::HttpResult;
use crate::request::{ApiRequest, BYTE_ORDER_MARK, pieces};

/// The body as a value for one put to a record, staged on the core if it is over a chunk.
pub(crate) async fn receive(http: &mut ApiRequest, ns: &str, id: &str) -> Result<Value> {
    VALUE.check(http.declared.unwrap_or(0))?;
    let mut buffer = BytesMut::new();
    http.fill(&mut buffer, CHUNK.max).await?;
    if buffer.starts_with(BYTE_ORDER_MARK) && http.format(ns).await? == Format::Json {
        buffer.advance(BYTE_ORDER_MARK.len());
        http.fill(&mut buffer, CHUNK.max).await?;
    }
    if buffer.len() <= CHUNK.max {
        return Ok(Value::Inline(buffer.freeze()));
    }
    stage(http, ns, id, buffer).await.map(Value::Large).map_err(Error::into_not_written)
}

async fn stage(
    http: &mut ApiRequest,
    ns: &str,
    id: &str,
    mut buffer: BytesMut,
) -> Result<LargeValue> {
    let (upload, mut hasher, mut index) = (UploadId(rand::random()), blake3::Hasher::new(), 0);
    while !buffer.is_empty() {
        let bytes = buffer.split_to(CHUNK.max.min(buffer.len())).freeze();
        hasher.update(&bytes);
        let chunk = ChunkId { ns: ns.into(), id: id.into(), upload, index };
        http.send(requests::PutChunk { chunk, bytes }).await?;
        http.fill(&mut buffer, CHUNK.max).await?;
        index += 1;
    }
    let digest = hasher.finalize().as_bytes().to_vec().into();
    let value = LargeValue { upload, len: hasher.count(), digest };
    http.timeout += value.verification_time();
    http.send(requests::FinishUpload { ns: ns.into(), id: id.into(), value: value.clone() })
        .await?;
    Ok(value)
}

/// A failure on the way leaves the body short of its stated length, which every client notices.
pub(crate) fn send(
    mut http: ApiRequest,
    media_type: &'static str,
    first: ChunkId,
    value: LargeValue,
) -> HttpResult {
    // The chunks came before the item, which this node has shown.
    http.context.level = Some(ReadLevel::Local);
    let headers = [(CONTENT_TYPE, media_type.into()), (CONTENT_LENGTH, value.len.to_string())];
    let start = (http, first, blake3::Hasher::new(), value);
    let chunks = stream::try_unfold(start, |(mut http, mut next, mut hasher, value)| async {
        if next.index == value.chunk_count() {
            return Ok(None);
        }
        let chunk = http.send(requests::GetChunk(next.clone())).await?;
        let chunk = chunk.ok_or_else(|| Error::history_lost("the value has been replaced"))?;
        hasher.update(&chunk);
        next.index += 1;
        if next.index == value.chunk_count() && hasher.finalize() != value.digest[..] {
            return Err(Error::internal(format!("the large value of {:?} is damaged", next.id)));
        }
        let chunk = pieces(chunk, ()).map(|Ok(piece)| Ok::<_, Error>(piece));
        Ok(Some((chunk, (http, next, hasher, value))))
    });
    Ok((headers, Body::from_stream(chunks.try_flatten())).into_response())
}
