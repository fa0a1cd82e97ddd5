//! Wraps a route through shared memory, and records in the capture the packets that each request stands
//! for. The transport's own code makes them: its requester cuts the request, and its responder answers.

use softverbs_model::{DeliveryError, Destination, ImmOrInv, QpType};
use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::{AtomicEth, Feth, Nak, Packet, PacketHeader, Reth, TransportService};
use softverbs_roce::transport::{
    ExecuteError, PacketPayload, ProtocolViolation, Responder, ResponderBackend,
    ResponderCheckpoint, ResponderConfig,
};

use super::retry::HeadProgress;
use super::{Attempt, ShmRoute, Step};
use crate::link::udp::requester::transport_wqe;

#[derive(Debug, Default)]
pub(super) struct Captured {
    /// The responder's message sequence number: how many messages it has completed.
    msn: u32,
}

impl Captured {
    /// The request is recorded before it is sent, so that in a shared file no answer precedes it.
    #[cold]
    pub fn send(
        &mut self,
        route: &mut ShmRoute,
        attempt: &Attempt<'_>,
        head: &mut HeadProgress,
    ) -> Result<Step, DeliveryError> {
        let address = match attempt.wr.request.destination {
            Destination::Datagram(to) => to.address,
            _ => attempt.attributes.address,
        };
        let ip_udp = attempt.links.local_envelope(&address);
        let is_new = head.offset == 0 && !head.is_captured;
        // A datagram that takes the wire is recorded there.
        if is_new && !route.takes_wire(attempt.links, attempt.wr) {
            head.is_captured = true;
            attempt.for_each_packet(|packet| {
                attempt.record(&ip_udp, packet);
                true
            });
        }
        let outcome = route.send(attempt, head);
        let verdict = match outcome {
            _ if !attempt.qp.qp_type.is_reliable() => return outcome,
            Ok(Step::Done) => Ok(()),
            Err(DeliveryError::Failed(error)) if error.is_remote() => {
                Err(ExecuteError::Nak(Nak::of(&error)))
            }
            Err(DeliveryError::NoReceive(timer)) => {
                head.is_captured = false;
                Err(ExecuteError::NoReceive { timer })
            }
            _ => return outcome,
        };
        let ip_udp = IpUdpHeader::new(ip_udp.destination, ip_udp.source);
        self.record_responses(&mut Replay {
            attempt,
            ip_udp,
            verdict,
            read: 0,
        });
        outcome
    }

    fn record_responses(&mut self, replay: &mut Replay<'_>) {
        let Attempt { qp, attributes, .. } = *replay.attempt;
        let mut responder = Responder::new(ResponderConfig {
            service: TransportService::of(qp.qp_type),
            requester: qp.qpn,
            first_psn: attributes.sq_psn,
            mtu: attributes.path_mtu.bytes(),
        });
        let progress = ResponderCheckpoint {
            msn: self.msn,
            ..responder.progress()
        };
        responder.resume(progress, std::iter::empty());
        replay.attempt.for_each_packet(|packet| {
            responder.receive(&packet, replay);
            replay.verdict.is_ok()
        });
        while responder.owes_response() {
            responder.respond(replay);
        }
        self.msn = responder.progress().msn;
    }
}

impl Attempt<'_> {
    /// Calls `take` with the request's packets while it returns `true`. A packet whose bytes cannot be
    /// read is left out, as it would not be sent.
    fn for_each_packet(&self, mut take: impl FnMut(Packet<'_>) -> bool) {
        let mtu = match self.qp.qp_type {
            QpType::Ud => self.qp.device.adapter.port.mtu,
            _ => self.attributes.path_mtu,
        };
        let wqe = transport_wqe(self.qp, self.wr, self.attributes);
        for piece in wqe.pieces(mtu.bytes(), self.attributes.sq_psn) {
            let payload = &mut vec![0; piece.payload.len()];
            if self
                .wr
                .copy_out(self.qp, piece.payload.start, payload)
                .is_ok()
                && !take(Packet {
                    header: piece.header,
                    payload,
                })
            {
                break;
            }
        }
    }

    fn record(&self, ip_udp: &IpUdpHeader, packet: Packet<'_>) {
        if let Some(capture) = &self.links.wire.capture {
            capture.record_local(self.links, ip_udp, packet);
        }
    }
}

/// Gives the transport's responder the result that the request has had, and records what it answers.
struct Replay<'a> {
    attempt: &'a Attempt<'a>,
    ip_udp: IpUdpHeader,
    verdict: Result<(), ExecuteError>,
    /// How many bytes of a read's response have been recorded.
    read: u32,
}

impl Replay<'_> {
    /// Copies what the request has brought back, from its local buffers.
    fn response(&self, offset: u32, to: &mut [u8]) -> Result<(), ExecuteError> {
        (self.attempt.wr.copy_out(self.attempt.qp, offset, to)).map_err(|_| ExecuteError::Later)
    }
}

impl ResponderBackend for Replay<'_> {
    fn send(
        &mut self,
        _: TransportService,
        _: PacketPayload,
        _: ImmOrInv,
    ) -> Result<(), ExecuteError> {
        self.verdict
    }

    fn write(
        &mut self,
        _: TransportService,
        _: Reth,
        _: PacketPayload,
        _: Option<u32>,
    ) -> Result<(), ExecuteError> {
        self.verdict
    }

    fn admit_read(&mut self, _: TransportService, _: Reth) -> Result<(), ExecuteError> {
        self.verdict
    }

    fn atomic(&mut self, _: TransportService, _: AtomicEth) -> Result<u64, ExecuteError> {
        let mut original = [0; 8];
        self.verdict
            .and_then(|()| self.response(0, &mut original))?;
        Ok(u64::from_ne_bytes(original))
    }

    fn atomic_write(
        &mut self,
        _: TransportService,
        _: Reth,
        _: [u8; 8],
    ) -> Result<(), ExecuteError> {
        self.verdict
    }

    fn flush(&mut self, _: TransportService, _: Feth, _: Reth) -> Result<(), ExecuteError> {
        self.verdict
    }

    /// The packets are our own, so they break no rule of the protocol.
    fn violated(&mut self, _: ProtocolViolation) {}

    fn transmit(&mut self, header: &PacketHeader) {
        self.attempt.record(
            &self.ip_udp,
            Packet {
                header: *header,
                payload: &[],
            },
        );
    }

    fn transmit_read(
        &mut self,
        _: TransportService,
        header: &PacketHeader,
        _: Reth,
        len: u32,
    ) -> Result<(), ExecuteError> {
        let payload = &mut vec![0; len as usize];
        self.response(self.read, payload)?;
        self.read += len;
        self.attempt.record(
            &self.ip_udp,
            Packet {
                header: *header,
                payload,
            },
        );
        Ok(())
    }
}
