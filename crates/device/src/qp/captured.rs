//! Shows a request that goes through shared memory in the capture, as the packets that it would be.

use softverbs_model::{DeliveryError, Destination, Operation, QpAttributes, QpType};
use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::{
    self, Aeth, Nak, Packet, PacketHeader, Position, Syndrome, TransportService,
};

use super::Qp;
use super::send_queue::{SendQueue, Step};
use super::work::Work;
use crate::link::udp::Capture;

/// One request, and where its packets are recorded.
struct Exchange<'a> {
    qp: &'a Qp,
    capture: &'a Capture,
    work: &'a Work<'a>,
    attributes: QpAttributes,
    envelope: IpUdpHeader,
    service: TransportService,
}

impl Qp {
    /// The request is recorded first, so that in a shared file no answer comes before it.
    #[cold]
    pub(super) fn attempt_captured(
        &self,
        capture: &Capture,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Result<Step, DeliveryError> {
        let (address, takes_wire) = match work.request.destination {
            Destination::Datagram(to) => (to.address, self.takes_wire(&sends.routes, &to)),
            _ => (sends.attributes.address, false),
        };
        let exchange = Exchange {
            qp: self,
            capture,
            work,
            attributes: sends.attributes,
            envelope: self.device.local_envelope(&address),
            service: TransportService::of(self.qp_type),
        };
        if !takes_wire
            && sends.head.offset == 0
            && !std::mem::replace(&mut sends.head.is_captured, true)
        {
            exchange.record_request();
        }
        let outcome = self.attempt_transfer(sends, work, len);
        if self.qp_type == QpType::Rc || self.qp_type == QpType::XrcSend {
            match outcome {
                Ok(Step::Done) => exchange.record_response(len),
                Err(DeliveryError::Failed(fault)) if fault.is_remote() => {
                    exchange.record_ack(0, Syndrome::Fatal(Nak::of(&fault)));
                }
                Err(DeliveryError::NoReceive(timer)) => {
                    exchange.record_ack(0, Syndrome::ReceiverNotReady { timer });
                    sends.head.is_captured = false;
                }
                _ => {}
            }
        }
        outcome
    }
}

impl Exchange<'_> {
    fn mtu(&self) -> u32 {
        match self.qp.qp_type {
            QpType::Ud => self.qp.device.adapter.port.mtu.bytes(),
            _ => self.attributes.path_mtu.bytes(),
        }
    }

    fn record_request(&self) {
        let request = self.qp.describe(self.work, &self.attributes);
        for piece in request.pieces(self.mtu(), self.attributes.sq_psn) {
            self.record(&self.envelope, piece.header, piece.payload);
        }
    }

    fn record_response(&self, len: u32) {
        let packets = self.attributes.path_mtu.packets(len);
        let aeth = Aeth {
            syndrome: Syndrome::ACK,
            msn: 0,
        };
        match self.work.request.operation {
            Operation::Send(_) | Operation::Write { .. } => {
                self.record_ack(packets - 1, Syndrome::ACK)
            }
            Operation::Atomic { .. } => {
                let mut original = [0; 8];
                if self.qp.copy_out(self.work, 0, &mut original).is_ok() {
                    let original = u64::from_ne_bytes(original);
                    self.answer(0, packet::PacketOp::AtomicAck { aeth, original }, 0..0);
                }
            }
            operation => {
                let len = if operation.scatters() { len } else { 0 };
                for (index, start) in (0..packets).zip((0..).step_by(self.mtu() as usize)) {
                    let position = Position::new(index == 0, index + 1 == packets);
                    let response = packet::PacketOp::read_response(position, aeth);
                    self.answer(index, response, start..len.min(start + self.mtu()));
                }
            }
        }
    }

    fn record_ack(&self, index: u32, syndrome: Syndrome) {
        self.answer(
            index,
            packet::PacketOp::Ack(Aeth { syndrome, msn: 0 }),
            0..0,
        );
    }

    fn answer(&self, index: u32, operation: packet::PacketOp, bytes: std::ops::Range<u32>) {
        let psn = self.attributes.sq_psn.after(index);
        let back = IpUdpHeader::new(self.envelope.destination, self.envelope.source);
        self.record(
            &back,
            PacketHeader::new(self.service, operation, self.qp.qpn, psn),
            bytes,
        );
    }

    /// What cannot be read is not sent either.
    fn record(&self, envelope: &IpUdpHeader, header: PacketHeader, bytes: std::ops::Range<u32>) {
        let payload = &mut vec![0; bytes.len()];
        if self.qp.copy_out(self.work, bytes.start, payload).is_ok() {
            self.capture
                .record_local(&self.qp.device, envelope, Packet { header, payload });
        }
    }
}
