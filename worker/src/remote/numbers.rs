//! Fetches a `Vec` of numbers bit by bit, straight into its place.
//!
//! Fresh memory costs several times what a copy does. This way the result is the only fresh memory.

use std::any::Any;
use std::fmt;

use futures::future::{BoxFuture, OptionFuture, join};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_transport::payload::{CodecError, Decoder, Numbers};

use super::fetch::{Piece, fetch_unboxed};

/// A `Vec` of numbers.
pub type AnyVec = Box<dyn Any + Send>;

pub fn unreadable(cause: impl fmt::Display) -> Box<Report> {
    Box::new(Report::new(ErrorKind::Method, format!("a `Remote` cannot be read: {cause}")))
}

/// Appends the pieces' numbers to `values`. `decode` reads a piece that Python has made, as that type.
///
/// # Errors
/// When an owner is gone, or has something else.
pub fn fetch_numbers(
    pieces: Vec<Piece>,
    mut values: AnyVec,
    decode: fn(&mut Decoder) -> Result<AnyVec, CodecError>,
) -> BoxFuture<'static, Result<AnyVec, Box<Report>>> {
    Box::pin(async move {
        let total = pieces.iter().flat_map(|piece| &piece.items).map(ExactSizeIterator::len).sum();
        let (is_one_piece, beginnings) = (pieces.len() == 1, fetch_unboxed(pieces.clone(), true).await?);
        for (Piece { handle, mut items }, beginning) in pieces.into_iter().zip(beginnings) {
            let mut next = Some(beginning);
            while let Some(mut decoder) = next.take().map(Decoder::new) {
                let Some(numbers) = decoder.peek_numbers() else {
                    let whole = decode(&mut decoder).map_err(unreadable)?;
                    if is_one_piece {
                        return Ok(whole);
                    }
                    let appended = Numbers::of(&*whole).map(|numbers| numbers.append_to(&mut *values, total));
                    appended.transpose().map_err(unreadable)?;
                    break;
                };
                let count = numbers.bytes.len() / numbers.kind.size();
                items = items.map(|items| items.start + count..items.end).filter(|rest| !rest.is_empty());
                if count == 0 && items.is_some() {
                    return Err(unreadable("its owner has sent none of its items"));
                }
                let rest = items.is_some().then(|| Piece { handle: handle.clone(), items: items.clone() });
                // The owner copies the next while this one is appended.
                let fetching = OptionFuture::from(rest.map(|rest| fetch_unboxed(vec![rest], true)));
                let (fetched, appended) =
                    join(fetching, async { numbers.append_to(&mut *values, total) }).await;
                appended.map_err(unreadable)?;
                next = fetched.transpose()?.and_then(|mut payloads| payloads.pop());
            }
        }
        Ok(values)
    })
}
