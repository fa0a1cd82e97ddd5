// A queue pair takes only what its transport can do.

use softverbs::transport::{Rc, Uc, Ud};
use softverbs::*;

fn read_on_an_unreliable_connection(qp: &mut QueuePair<Uc>, buffer: Buffer, from: RemoteRegion) {
    let _ = qp.post(Request::read(buffer, from)); //~ E0308
}

fn send_a_datagram_to_nobody(qp: &mut QueuePair<Ud>) {
    let _ = qp.post(Request::send(b"")); //~ E0277
}

fn connect_a_datagram_queue_pair(qp: &mut QueuePair<Ud>, peer: &Endpoint) {
    let _ = qp.connect(peer); //~ E0599
}

fn receive_datagrams_with_no_room_for_their_headers(builder: QueuePairBuilder<Ud>, srq: &SharedReceiveQueue<Rc>) {
    let _ = builder.shared_receives(srq); //~ E0308
}

fn main() {}
