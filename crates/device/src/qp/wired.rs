//! The send queue of a QP whose peer is on the wire. The transport's requester decides what is sent
//! and when a request has ended; this gives it the requests, their bytes and their completions.

use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use softverbs_model::timers::{RNR_RETRY_FOR_EVER, retry_timeout};
use softverbs_model::trace::{PendingWqe, TraceEvent};
use softverbs_model::{
    Access, CompletionError, DeliveryError, Destination, DropReason, Operation, QpAttributes,
    QpState, SendFlags,
};
use softverbs_os::pages::MappingProbe;
use softverbs_os::span::Span;
use softverbs_os::trace;
use softverbs_roce::packet::{Packet, PacketHeader, TransportService};
use softverbs_roce::transport::{self, Requester, RequesterConfig, RequesterError, RequesterWqe};

use super::Qp;
use super::send_queue::SendQueue;
use super::work::Work;
use crate::link::udp::{Attachment, Incident, Owner, Path, Sender};
use crate::memory::mapped::Part;

#[derive(Debug)]
pub(super) struct Wired {
    attachment: Attachment,
    /// Made for the first request, from the attributes that the QP has then.
    requester: Option<Requester>,
    /// How many requests were left waiting the last time.
    known: usize,
    /// Whether `softverbs ps` has been told of an obstacle.
    is_set_back: bool,
}

impl Wired {
    /// Starts afresh with the next request. Nothing may be in flight.
    pub fn restart(&mut self) {
        self.requester = None;
    }
}

fn config(attributes: &QpAttributes) -> RequesterConfig {
    RequesterConfig {
        first_psn: attributes.sq_psn,
        mtu: attributes.path_mtu.bytes(),
        timeout: retry_timeout(attributes.timeout),
        retries: attributes.retry_count,
        rnr_retries: Some(attributes.rnr_retry).filter(|count| *count != RNR_RETRY_FOR_EVER),
        max_rd_atomic: attributes.max_rd_atomic,
    }
}

impl Qp {
    pub(super) fn attach_to_wire(&self, sends: &mut SendQueue, path: Path) {
        let attributes = QpAttributes {
            rq_psn: self.slot().psn(),
            ..sends.attributes
        };
        let owner = Owner::Qp(self.this.clone());
        sends.wired = Some(Box::new(Wired {
            attachment: Attachment::new(
                &self.device,
                owner,
                self.qpn,
                self.qp_type,
                &attributes,
                path,
            ),
            requester: None,
            known: 0,
            is_set_back: false,
        }));
    }

    pub(crate) fn take_responses(&self, packets: &[Packet<'_>]) {
        let sends = &mut *self.sends.lock();
        self.pump(sends, packets);
        self.report(sends);
    }

    /// Gives the requester these responses, and lets it send what it may.
    pub(super) fn pump(&self, sends: &mut SendQueue, responses: &[Packet<'_>]) {
        if sends.waiting.is_empty() || !matches!(self.slot().state(), QpState::Rts | QpState::Sqd) {
            return;
        }
        let Some(mut wired) = sends.wired.take() else {
            return;
        };
        let Wired {
            attachment,
            requester,
            known,
            is_set_back,
        } = &mut *wired;
        let requester = requester.get_or_insert_with(|| Requester::new(config(&sends.attributes)));
        attachment.with_sender(&self.device, |sender| {
            let now = Instant::now();
            let queue = &mut Queue {
                qp: self,
                fresh: sends.waiting.len().saturating_sub(*known),
                sends,
                sender,
                survey: self.device.wire.survey(),
            };
            (responses.iter()).for_each(|packet| requester.receive(now, packet, queue));
            requester.advance(now, queue);
        });
        *known = sends.waiting.len();
        let retransmitted = requester.take_retransmitted();
        if retransmitted > 0 || requester.is_starved() || *is_set_back {
            self.device.count(Incident::Retransmitted, retransmitted);
            *is_set_back = self.publish_setback(sends, requester, retransmitted);
        }
        requester
            .deadline()
            .inspect(|time| self.wake_at(sends, *time));
        if let Some(oldest) = sends.waiting.front().filter(|_| requester.is_starved()) {
            let (qpn, request, later) = (self.qpn, &oldest.request, sends.waiting.len() - 1);
            trace::emit(|| {
                TraceEvent::RnrRetry(PendingWqe {
                    qpn,
                    request,
                    later,
                })
            });
        }
        sends.wired = Some(wired);
    }

    /// A request as the transport sees it. One that is too long seems empty, and fails when it is sent.
    pub(super) fn describe(&self, work: &Work<'_>, attributes: &QpAttributes) -> RequesterWqe {
        let request = work.request;
        let (service, destination) = match request.destination {
            Destination::Connected => (TransportService::of(self.qp_type), attributes.dest_qpn),
            Destination::Srq(srq) => (
                TransportService::Xrc { srq: srq.get() },
                attributes.dest_qpn,
            ),
            Destination::Datagram(to) => {
                let (qkey, source) = (to.qkey(attributes.qkey), self.qpn);
                (TransportService::Ud { qkey, source }, to.qpn)
            }
        };
        RequesterWqe {
            service,
            destination,
            work: transport::WqeOp::new(request.operation, self.measure(work).unwrap_or(0)),
            solicited: request.flags.contains(SendFlags::SOLICITED),
            fence: request.flags.contains(SendFlags::FENCE),
        }
    }

    /// Copies the bytes at `offset` of what a request sends, or of what it has brought back.
    pub(super) fn copy_out(
        &self,
        work: &Work<'_>,
        offset: u32,
        to: &mut [u8],
    ) -> Result<(), CompletionError> {
        if let Operation::AtomicWrite { bytes, .. } = work.request.operation {
            to.copy_from_slice(&bytes[..to.len()]);
            return Ok(());
        }
        locally(|| {
            self.gather(work, offset, to.len() as u32, |bytes| {
                bytes.copy_to(Span::from(&mut *to));
                Ok(())
            })
        })
    }
}

/// Uses our own memory. Only our own threads can hold the pins that this needs, and not for long.
fn locally(mut attempt: impl FnMut() -> Result<(), DeliveryError>) -> Result<(), CompletionError> {
    loop {
        match attempt() {
            Ok(()) => return Ok(()),
            Err(DeliveryError::Failed(fault)) => return Err(fault),
            Err(_) => std::thread::yield_now(),
        }
    }
}

struct Queue<'a, 's> {
    qp: &'a Qp,
    sends: &'a mut SendQueue,
    sender: &'a mut Sender<'s>,
    /// How many of the last requests are being posted now.
    fresh: usize,
    survey: MappingProbe<'a>,
}

impl Queue<'_, '_> {
    /// Checks that a request's buffer has not been unmapped since the post.
    fn check_pages(
        &mut self,
        index: usize,
        bytes: Range<u32>,
        needs: Access,
    ) -> Result<(), CompletionError> {
        if index + self.fresh >= self.sends.waiting.len() && needs.is_empty() {
            return Ok(());
        }
        let (host, scope) = (self.qp.device.host(), self.qp.scope());
        self.sends.waiting[index].with_sent(|work| {
            let part = Part {
                offset: bytes.start,
                len: bytes.end - bytes.start,
                goes_on: work.payload.len() > bytes.end.into(),
            };
            let list = work.list().iter().copied();
            (host.check_list_pages(&mut self.survey, scope, list, part, needs))
                .map_err(CompletionError::LocalKey)
        })
    }
}

impl transport::RequesterBackend for Queue<'_, '_> {
    type Error = CompletionError;

    fn request(&mut self, index: usize) -> Option<RequesterWqe> {
        let may_go = self.qp.slot().state() != QpState::Sqd || Some(index) < self.sends.draining;
        let stored = self.sends.waiting.get(index).filter(|_| may_go)?;
        Some(stored.with_sent(|work| self.qp.describe(work, &self.sends.attributes)))
    }

    fn admit(&mut self, now: Instant, len: u32) -> Result<(), Instant> {
        self.sender.admit(now, len, self.qp.qp_type.is_reliable())
    }

    fn transmit(
        &mut self,
        index: usize,
        header: &PacketHeader,
        bytes: Range<u32>,
    ) -> Result<(), CompletionError> {
        let qp = self.qp;
        self.check_pages(index, bytes.clone(), Access::empty())?;
        self.sends.waiting[index]
            .own_failure()
            .map_or(Ok(()), Err)?;
        self.sends.waiting[index].with_sent(|work| {
            if bytes.start == 0 {
                if work.request.operation.scatters() && self.sends.attributes.max_rd_atomic == 0 {
                    return Err(CompletionError::NoInitiatorDepth);
                }
                if qp.measure(work)? > bytes.end {
                    qp.check_list(work)?;
                }
            }
            (self.sender).push(header, bytes.len(), |payload| {
                qp.copy_out(work, bytes.start, payload)
            })
        })
    }

    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), CompletionError> {
        self.check_pages(0, offset..offset + bytes.len() as u32, Access::LOCAL_WRITE)?;
        self.sends.waiting[0].with(|work| {
            locally(|| {
                self.qp.scatter(work, offset, bytes.len() as u32, |buffer| {
                    buffer.copy_from(Span::from(bytes));
                    Ok(())
                })
            })
        })
    }

    fn run_local(&mut self) -> Poll<Result<(), CompletionError>> {
        if let Some(fault) = self.sends.waiting[0].own_failure() {
            return Poll::Ready(Err(fault));
        }
        match self
            .qp
            .attempt_local(&self.sends.waiting[0].request.operation)
        {
            Ok(()) => Poll::Ready(Ok(())),
            Err(DeliveryError::Failed(fault)) => Poll::Ready(Err(fault)),
            Err(_) => Poll::Pending,
        }
    }

    fn complete(&mut self, outcome: Result<(), RequesterError<CompletionError>>) {
        let (qp, sends) = (self.qp, &mut *self.sends);
        let Some(stored) = sends.waiting.pop_front() else {
            return;
        };
        sends.draining = sends.draining.map(|left| left.saturating_sub(1));
        let QpAttributes {
            address, dest_qpn, ..
        } = sends.attributes;
        let outcome = outcome.map_err(|failure| match failure {
            RequesterError::Local(fault) => fault,
            RequesterError::Remote(nak) if stored.fate.failure.is_some() => {
                CompletionError::Injected(nak.status())
            }
            RequesterError::Remote(nak) => CompletionError::Nak(nak.status()),
            RequesterError::BadResponse => CompletionError::BadResponse,
            RequesterError::RnrRetriesExceeded => CompletionError::RnrRetryExceeded,
            RequesterError::RetriesExceeded => {
                let gid = address.global.unwrap_or_default().destination;
                CompletionError::RetryExceeded(DropReason::NoAnswer(dest_qpn, gid))
            }
        });
        qp.send_cq.catch_up();
        stored.with(|work| match outcome {
            Ok(()) => qp.finish(sends, work, work.payload.len() as u32),
            Err(fault) => qp.fail(sends, work, fault),
        });
    }
}
