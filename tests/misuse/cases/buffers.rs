// A buffer is not the program's while the device has it.

use softverbs::*;

fn change_a_send_in_flight(qp: &mut QueuePair, mut buffer: Buffer) {
    let _ = qp.post(Request::send(buffer));
    buffer[0] = 1; //~ E0382
}

fn read_a_receive_before_its_completion(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    let _ = qp.post_receive(buffer);
    buffer[0] //~ E0382
}

fn free_a_read_in_flight(qp: &mut QueuePair, buffer: Buffer, from: RemoteRegion) {
    let _ = qp.post(Request::read(buffer, from));
    drop(buffer); //~ E0382
}

fn post_one_buffer_twice(srq: &SharedReceiveQueue, buffer: Buffer) {
    let _ = srq.post_receive(buffer);
    let _ = srq.post_receive(buffer); //~ E0382
}

fn keep_a_view_across_the_post(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    let view = &buffer[..];
    let _ = qp.post_receive(buffer); //~ E0505
    view[0]
}

fn keep_a_view_of_a_buffer_that_is_posted_again(qp: &mut QueuePair, completion: Completion) -> u8 {
    let view = completion.bytes();
    let _ = qp.post_receives(completion.into_buffers()); //~ E0505
    view[0]
}

fn free_inline_data_before_the_post(qp: &mut QueuePair, bytes: Vec<u8>) {
    let request = Request::send(&bytes[..]);
    drop(bytes); //~ E0505
    let _ = qp.post(request);
}

fn change_inline_data_after_the_post_which_is_fine(qp: &mut QueuePair, mut bytes: Vec<u8>) {
    let _ = qp.post(Request::send(&bytes[..]));
    bytes.clear();
}

fn main() {}
