//! How a requester has its responder fail, on any link: by a write to a place that cannot exist.
//!
//! Any adapter refuses that as an access error. Our responder reads the status from the address.

use crate::{CompletionError, DeliveryError, Key, RemoteAddress, Status};

/// A region may have this key, but none has an address in the last page.
const KEY: Key = Key(u32::MAX);
const LAST_PAGE: u64 = !0xfff;

/// Where to write for `status`.
pub fn address_for(status: Status) -> RemoteAddress {
    RemoteAddress {
        address: LAST_PAGE | status as u64,
        rkey: KEY,
    }
}

/// The refusal of a request for `place`, unless that asks for another.
#[cold]
pub fn decode(place: RemoteAddress, refusal: DeliveryError) -> DeliveryError {
    let number = place.address.checked_sub(LAST_PAGE);
    let status = number.and_then(|number| Status::try_from(number as u32).ok());
    let asked = status.map(CompletionError::Injected);
    (asked.filter(|fault| place.rkey == KEY && fault.is_remote()))
        .map_or(refusal, DeliveryError::Failed)
}
