//! How a requester makes its responder fail, on either link: it sends an RDMA write to an address
//! that cannot exist.
//!
//! Any adapter rejects that write with a remote access error. A softverbs responder decodes the
//! status to fail with from the address.

use crate::{CompletionError, DeliveryError, Key, RemoteAddress, Status};

/// An MR may have this key, but no MR has an address in the last page.
const KEY: Key = Key(u32::MAX);
const LAST_PAGE: u64 = !0xfff;

/// The address to write to, so that the responder fails with `status`.
pub fn address_for(status: Status) -> RemoteAddress {
    RemoteAddress {
        address: LAST_PAGE | status as u64,
        rkey: KEY,
    }
}

/// Returns the injected error that `place` encodes, or `error` if it encodes none.
#[cold]
pub fn decode(place: RemoteAddress, error: DeliveryError) -> DeliveryError {
    let number = place.address.checked_sub(LAST_PAGE);
    let status = number.and_then(|number| Status::try_from(number as u32).ok());
    let asked = status.map(CompletionError::Injected);
    (asked.filter(|injected| place.rkey == KEY && injected.is_remote()))
        .map_or(error, DeliveryError::Failed)
}
