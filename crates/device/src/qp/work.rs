//! A send request with its bytes: borrowed while it is being posted, and owned if it has to wait.

use softverbs_model::trace::{SHORT_MESSAGE, TraceEvent};
use softverbs_model::{
    Access, CompletionError, DeliveryError, ImmOrInv, Operation, QpState, QpType, Qpn, SendFlags,
    SendRequest, Sge,
};
use softverbs_os::span::{GatherList, ScatterList, Span};
use softverbs_os::trace;

use super::Qp;
use crate::fault::Fate;
use crate::memory::access::CHUNK;
use crate::queues::responder::Envelope;

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Registered(&'a [Sge]),
    /// Bytes that are the program's again when the post returns.
    Inline(GatherList<'a>),
}

impl Payload<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Registered(list) => Sge::total(list),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Work<'a> {
    pub request: &'a SendRequest,
    pub payload: Payload<'a>,
    /// For a read or an atomic: how many of those an adapter would have in flight with it.
    pub outstanding: u8,
}

#[derive(Debug)]
pub(super) struct Stored {
    pub request: SendRequest,
    pub fate: Fate,
    payload: StoredPayload,
    outstanding: u8,
}

#[derive(Debug)]
enum StoredPayload {
    Registered(Box<[Sge]>),
    Inline(Box<[u8]>),
}

impl Work<'_> {
    pub fn store(&self) -> Stored {
        let payload = match self.payload {
            Payload::Registered(list) => StoredPayload::Registered(list.into()),
            Payload::Inline(bytes) => {
                let mut copy = vec![0; bytes.len()].into_boxed_slice();
                bytes.copy_to(Span::from(&mut copy[..]));
                StoredPayload::Inline(copy)
            }
        };
        Stored {
            request: *self.request,
            fate: Fate::default(),
            payload,
            outstanding: self.outstanding,
        }
    }

    #[inline(always)]
    pub fn envelope(&self, service_level: u8) -> Envelope {
        let imm_or_inv = match self.request.operation {
            Operation::Send(imm_or_inv) => imm_or_inv,
            Operation::Write {
                immediate: Some(immediate),
                ..
            } => ImmOrInv::Immediate(immediate),
            _ => ImmOrInv::None,
        };
        let is_solicited = self.request.flags.contains(SendFlags::SOLICITED);
        Envelope {
            imm_or_inv,
            is_solicited,
            service_level,
            source: Qpn::default(),
            has_grh: false,
        }
    }

    #[inline]
    pub fn list(&self) -> &[Sge] {
        if let Payload::Registered(list) = self.payload {
            list
        } else {
            &[]
        }
    }
}

impl Stored {
    pub fn with<T>(&self, use_work: impl FnOnce(&Work<'_>) -> T) -> T {
        let inline;
        let payload = match &self.payload {
            StoredPayload::Registered(list) => Payload::Registered(list),
            StoredPayload::Inline(bytes) => {
                inline = Span::from(&bytes[..]);
                Payload::Inline(inline.bytes())
            }
        };
        use_work(&Work {
            request: &self.request,
            payload,
            outstanding: self.outstanding,
        })
    }
}

impl Qp {
    /// A short message comes with its bytes, which spares the listener a system call.
    #[cold]
    pub(super) fn trace_post(&self, request: &SendRequest, list: &[Sge]) {
        let (len, mut bytes) = (Sge::total(list), Vec::new());
        if request.operation.gathers() && (1..=SHORT_MESSAGE).contains(&len) {
            bytes.resize(len as usize, 0);
            let whole = Sge::slice(list.iter().copied(), 0, len as u32);
            let copied =
                self.device
                    .host()
                    .with_list(self.scope(), whole, |from: GatherList<'_>| {
                        from.copy_to(Span::from(&mut bytes[..]));
                        Ok(())
                    });
            bytes.truncate(copied.map_or(0, |()| len as usize));
        }
        trace::emit(|| TraceEvent::Posted {
            qpn: self.qpn,
            request,
            list,
            bytes: &bytes,
        });
    }

    /// Stores a request that has to wait. An adapter never holds a datagram back for its receiver, and
    /// UCX reuses some buffers on the strength of that, so a datagram's bytes are taken now.
    #[cold]
    pub(super) fn keep(&self, work: &Work<'_>) -> Stored {
        let would_have_left = self.qp_type == QpType::Ud && self.slot().state() == QpState::Rts;
        let copy = |bytes: GatherList<'_>| {
            let payload = Payload::Inline(bytes);
            Ok(Work { payload, ..*work }.store())
        };
        // A fault is found again in the request's turn.
        let len = self.measure(work).ok().filter(|_| would_have_left);
        let copied = len.and_then(|len| self.gather(work, 0, len, copy).ok());
        Stored {
            fate: self.fate_of(work),
            ..copied.unwrap_or_else(|| work.store())
        }
    }

    /// The length of the message, if the QP can send it.
    #[inline(always)]
    pub(super) fn measure(&self, work: &Work<'_>) -> Result<u32, CompletionError> {
        let adapter = &self.device.adapter;
        let max = if self.qp_type == QpType::Ud {
            adapter.port.mtu.bytes()
        } else {
            adapter.profile().port.max_msg_sz
        };
        match (work.request.operation, work.payload.len()) {
            (operation, _) if self.qp_type == QpType::Ud && operation.is_one_sided() => {
                Err(CompletionError::OneSidedDatagram)
            }
            (Operation::Atomic { .. }, len) if len != 8 => Err(CompletionError::AtomicLength(len)),
            (_, len) if len > max.into() => Err(CompletionError::TooLong { len, max }),
            (_, len) => Ok(len as u32),
        }
    }

    /// Checks the keys of all that a request sends, as an adapter does before anything leaves. The
    /// list of a read or an atomic is checked only when the response arrives.
    pub(super) fn check_list(&self, work: &Work<'_>) -> Result<(), CompletionError> {
        if work.request.operation.scatters() {
            return Ok(());
        }
        for sge in work.list().iter().filter(|sge| sge.length > 0) {
            self.device
                .host()
                .check_key(&self.scope().local(*sge, Access::empty()))
                .map_err(CompletionError::LocalKey)?;
        }
        Ok(())
    }

    /// Calls `send` with `len` bytes of the message, at most [`CHUNK`], from `offset` on.
    #[inline(always)]
    pub(super) fn gather<T>(
        &self,
        work: &Work<'_>,
        offset: u32,
        len: u32,
        send: impl FnOnce(GatherList<'_>) -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        match work.payload {
            Payload::Inline(bytes) => send(bytes.split(offset as usize).1.split(len as usize).0),
            Payload::Registered(&[whole]) if whole.length == len && len > 0 => {
                self.device.host().with_piece(self.scope(), whole, send)
            }
            Payload::Registered(list) => self.device.host().with_list(
                self.scope(),
                Sge::slice(list.iter().copied(), offset, len.min(CHUNK)),
                send,
            ),
        }
    }

    /// As [`Qp::gather`], for the bytes that a read or an atomic brings back.
    #[inline(never)]
    pub(super) fn scatter<T>(
        &self,
        work: &Work<'_>,
        offset: u32,
        len: u32,
        fill: impl FnOnce(ScatterList<'_>) -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        self.device.host().with_list(
            self.scope(),
            Sge::slice(work.list().iter().copied(), offset, len.min(CHUNK)),
            fill,
        )
    }
}
