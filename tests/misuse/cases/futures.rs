// A future owns its memory, so cancelling or forgetting it gives nothing back to touch.

use softverbs::*;

async fn change_a_buffer_before_the_await(qp: &QueuePairHandle, mut buffer: Buffer) {
    let sending = qp.send(buffer);
    buffer[0] = 1; //~ E0382
    let _ = sending.await;
}

fn read_the_buffer_of_a_cancelled_read(qp: &QueuePairHandle, buffer: Buffer, from: RemoteRegion) -> u8 {
    drop(qp.read(buffer, from));
    buffer[0] //~ E0382
}

fn free_the_buffer_of_a_forgotten_write(qp: &QueuePairHandle, buffer: Buffer, to: RemoteRegion) {
    std::mem::forget(qp.write(buffer, to));
    drop(buffer); //~ E0382
}

fn lend_a_buffer_to_a_future(qp: &QueuePairHandle, buffer: &mut Buffer, from: RemoteRegion) {
    let _ = qp.read(buffer, from); //~ E0277
}

fn read_into_a_frozen_buffer(qp: &QueuePairHandle, frozen: FrozenBuffer, from: RemoteRegion) {
    let _ = qp.read(frozen, from); //~ E0277
}

fn main() {}
