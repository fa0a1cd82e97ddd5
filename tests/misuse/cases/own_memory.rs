// Memory that the program has registered cannot be touched or freed behind the device's back.

use softverbs::*;

fn change_a_registered_vec(pd: &ProtectionDomain, mut vec: Vec<u8>) {
    let _buffer = pd.register(vec);
    vec[0] = 1; //~ E0382
}

fn free_a_vec_that_a_peer_may_write(pd: &ProtectionDomain, vec: Vec<u8>) {
    let _region = pd.register_shared(vec, Access::WRITE);
    drop(vec); //~ E0382
}

fn register_borrowed_memory(pd: &ProtectionDomain) -> Buffer {
    let mut stack = [0; 8];
    pd.register(&mut stack).unwrap() //~ E0597
}

fn register_borrowed_memory_read_only(pd: &ProtectionDomain, vec: Vec<u8>) -> FrozenBuffer {
    pd.register_read_only(&vec, Access::READ).unwrap() //~ E0597
}

fn let_the_device_write_shared_bytes(pd: &ProtectionDomain, bytes: std::sync::Arc<[u8]>) {
    let _ = pd.register(bytes); //~ E0277
}

fn take_the_owner_back_in_flight(qp: &mut QueuePair, buffer: Buffer) {
    let _ = qp.post_receive(buffer);
    let _ = buffer.into_owner::<Vec<u8>>(); //~ E0382
}

fn keep_a_view_across_the_deregistration(buffer: Buffer) -> u8 {
    let view = &buffer[..];
    let _ = buffer.into_owner::<Vec<u8>>(); //~ E0505
    view[0]
}

fn keep_a_view_of_a_part_that_is_split_off(qp: &mut QueuePair, mut buffer: Buffer) -> u8 {
    let view = &buffer[..];
    let _ = qp.post_receive(buffer.split_off(1)); //~ E0502
    view[1]
}

fn change_a_frozen_buffer(mut frozen: FrozenBuffer) {
    frozen[0] = 1; //~ E0594
}

fn receive_into_a_frozen_buffer(qp: &mut QueuePair, frozen: FrozenBuffer) {
    let _ = qp.post_receive(frozen); //~ E0277
}

fn register_a_raw_range_in_safe_code(pd: &ProtectionDomain, range: std::ptr::NonNull<[u8]>) {
    let _ = pd.register_raw(range, (), Access::NONE); //~ E0133
}

fn change_one_part_while_another_is_in_flight_which_is_fine(qp: &mut QueuePair, mut buffer: Buffer) {
    let _ = qp.post_receive(buffer.split_off(1));
    buffer[0] = 1;
}

fn main() {}
