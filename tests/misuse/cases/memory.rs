// The device gets only memory that a region owns, and a peer only memory that is never a slice.

use softverbs::*;

fn receive_into_unregistered_memory(qp: &mut QueuePair, bytes: &mut [u8]) {
    let _ = qp.post_receive(bytes); //~ E0277
}

fn read_into_unregistered_memory(bytes: Vec<u8>, from: RemoteRegion) {
    let _ = Request::read(bytes, from); //~ E0277
}

fn lend_a_buffer_in_place_of_giving_it(qp: &mut QueuePair, buffer: &mut Buffer) {
    let _ = qp.post_receive(buffer); //~ E0277
}

fn copy_a_buffer(buffer: &Buffer) -> Buffer {
    Clone::clone(buffer) //~ E0277
}

fn slice_what_a_peer_may_write(region: &SharedRegion) -> &[u8] {
    region //~ E0308
}

fn index_what_a_peer_may_write(region: &SharedRegion) -> u8 {
    region.slice(..)[0] //~ E0608
}

fn let_a_peer_reach_a_buffer(buffer: &Buffer) -> RemoteRegion {
    buffer.remote() //~ E0599
}

fn main() {}
