//! Registering memory that the program owns, splitting and freezing it, and getting it back.

use std::io::Write;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{Mmap, MmapMut, MmapOptions};
use softverbs::*;

use crate::rig::*;

/// Sends `owner` as it is, then receives into it, and returns it.
fn echo<T: AsMut<[u8]> + Send + 'static>(rig: &Rig, mut owner: T) -> T {
    let [mut a, mut b] = rig.pair();
    owner.as_mut().copy_from_slice(b"question");
    b.qp.post_receive(rig.room(8)).unwrap();
    let sent = a.run(Request::send(rig.pd.register(owner).unwrap()));
    assert_eq!(b.done().bytes(), b"question");
    a.qp.post_receive(sent.into_buffer().unwrap()).unwrap();
    b.qp.post(Request::send(b"answer")).unwrap();
    let buffer = a.done().into_buffer().unwrap();
    assert_eq!(&buffer[..], b"answer");
    let mut owner: T = buffer.into_owner().unwrap();
    assert_eq!(owner.as_mut(), b"answeron");
    owner
}

#[test]
fn each_kind_of_owner_is_used_in_place_and_comes_back() {
    let (rig, vec) = (Rig::new(), vec![0; 8]);
    let address = vec.as_ptr();
    let vec = echo(&rig, vec);
    assert_eq!(vec.as_ptr(), address);
    echo(&rig, Box::<[u8]>::from([0; 8]));
    echo(&rig, MmapMut::map_anon(8).unwrap());
    // The bytes of an array lie inside the value, and move with it.
    echo(&rig, [0; 8]);
}

#[test]
fn the_owner_stays_registered_while_anything_uses_its_memory() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let mut first = rig.pd.register(b"abcdef".to_vec()).unwrap();
    b.qp.post_receive(first.split_off(2)).unwrap();
    let first = first.into_owner::<Vec<u8>>().unwrap_err();
    assert_eq!(a.run(Request::send(b"XY")).status(), Status::Success);
    drop(b.done());
    let first = first.into_owner::<Box<[u8]>>().unwrap_err();
    assert_eq!(&first[..], b"ab");
    assert_eq!(first.into_owner::<Vec<u8>>().unwrap(), b"abXYef");
}

#[test]
fn memory_in_flight_outlives_every_handle_of_the_program() {
    let (rig, bytes) = (Rig::new(), Arc::<[u8]>::from(*b"kept"));
    let [mut a, mut b] = rig.pair();
    let frozen = rig.pd.register_read_only(Arc::clone(&bytes), Access::NONE);
    // The peer has no receive yet, so the send stays in flight.
    a.qp.post(Request::send(frozen.unwrap())).unwrap();
    assert_eq!(Arc::strong_count(&bytes), 2);
    b.qp.post_receive(rig.room(4)).unwrap();
    assert_eq!(b.done().bytes(), b"kept");
    drop(a.done());
    assert_eq!(Arc::strong_count(&bytes), 1);
}

#[test]
fn a_refused_registration_returns_the_owner() {
    let pd = Rig::new().pd;
    assert_eq!(blamed(pd.register(Vec::new())), "the length of the memory");
    let refused = pd.register_pool(vec![1, 2], 3).unwrap_err();
    assert_eq!(refused.to_string(), "capacity is 3, and the limit is 2");
    let refused = (pd.register_read_only(refused.into_owner(), Access::WRITE)).unwrap_err();
    assert_eq!(blamed(Err::<(), _>(refused.error().clone())), "access");
    assert_eq!(refused.into_owner(), [1, 2]);
}

#[test]
fn a_read_only_map_is_sent_in_slices_and_read_by_the_peer() {
    let (rig, mut file) = (Rig::new(), tempfile::tempfile().unwrap());
    let [mut a, mut b] = rig.pair();
    file.write_all(&pattern(9000)).unwrap();
    // The map is private, because a kernel before 6.2 cannot pin a read-only shared one.
    // SAFETY: the file has no name, and this test does not change it again.
    let map = unsafe { MmapOptions::new().map_copy_read_only(&file) }.unwrap();
    let whole = rig.pd.register_read_only(map, Access::READ).unwrap();
    let part = whole.slice(4000..).slice(90..100);
    b.qp.post_receives([rig.room(10), rig.room(9000)]).unwrap();
    (a.qp
        .post_all([part.clone(), whole.clone()].map(Request::send)))
    .unwrap();
    assert_eq!(b.done().bytes(), &pattern(9000)[4090..4100]);
    assert!(b.done().bytes() == pattern(9000));
    let read = b.run(Request::read(rig.room(10), part.remote().unwrap()));
    assert_eq!(read.bytes(), &part[..]);

    drop(part);
    let whole = whole.into_owner::<Mmap>().unwrap_err();
    drop((a.done(), a.done()));
    assert!(whole.into_owner::<Mmap>().unwrap()[..] == pattern(9000));
    assert_eq!(rig.buffer(b"private").freeze().remote(), None);
}

#[test]
fn a_peer_writes_a_vec_until_the_program_takes_it_back() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let region = rig.pd.register_shared(vec![0; 5], Access::WRITE).unwrap();
    let (remote, slice) = (region.remote(), region.slice(..));
    let status = a.run(Request::write(b"hello", remote)).status();
    let region = region.into_owner::<Vec<u8>>().unwrap_err();
    drop(slice);
    let vec: Vec<u8> = region.into_owner().unwrap();
    let late = a.run(Request::write(b"late", remote)).status();
    assert_eq!((status, late), (Status::Success, Status::RemoteAccess));
    assert_eq!(vec, b"hello");
    rig.forgive("bad-key");
}

#[test]
fn a_raw_range_at_any_alignment_leaves_its_neighbours_alone() {
    let pd = Rig::new().pd;
    for (start, len) in [(0, 16), (1, 3), (3, 5), (5, 21), (8, 7), (7, 2)] {
        let mut owner = vec![u64::MAX; 4];
        let first = NonNull::new(owner.as_mut_ptr().cast::<u8>().wrapping_add(start)).unwrap();
        let range = NonNull::slice_from_raw_parts(first, len);
        // SAFETY: the range lies in the vector's heap block, which only the region accesses.
        let region = unsafe { pd.register_raw(range, owner, Access::NONE) }.unwrap();
        for (from, to) in (0..=len).flat_map(|from| (from..=len).map(move |to| (from, to))) {
            let (mut expected, mut read) = (vec![0; len], vec![0; to - from]);
            region.write(0, &expected);
            expected[from..to].copy_from_slice(&pattern(len + 1)[from + 1..to + 1]);
            region.write(from, &expected[from..to]);
            region.read(from, &mut read);
            assert_eq!(
                (&contents(&region), &read[..]),
                (&expected, &expected[from..to])
            );
        }
        let words = ((start + len) / 8).saturating_sub(start.div_ceil(8));
        assert_eq!(region.words().len(), words);
        assert!(region.words().iter().all(|word| word.load(Relaxed) == 0));
        let owner: Vec<u64> = region.into_owner().unwrap();
        let bytes = owner.iter().flat_map(|word| word.to_ne_bytes());
        let changed = bytes.enumerate().filter(|(_, byte)| *byte != 0xff);
        assert!(changed.map(|(at, _)| at).eq(start..start + len));
    }
}

#[test]
fn a_file_that_is_no_dma_buf_is_refused() {
    let (rig, file) = (Rig::new(), tempfile::tempfile().unwrap());
    // SAFETY: the file is not mapped.
    let refused = unsafe { rig.pd.register_dma_buf(&file, 0, 4096, Access::READ) }.unwrap_err();
    let Error::Call {
        function, errno, ..
    } = refused
    else {
        panic!("{refused}")
    };
    assert_eq!(function, "ibv_reg_dmabuf_mr");
    assert!(errno == libc::EOPNOTSUPP || rig.device.backend() == Backend::System);
}

#[test]
fn the_parts_of_a_buffer_are_filled_separately_and_join_again() {
    let rig = Rig::new();
    let ([mut a, _b], pool) = (rig.pair(), rig.pd.register_pool(vec![0; 17], 8).unwrap());
    let source = rig.pd.register_read_only(pattern(8), Access::READ).unwrap();
    let (mut head, neighbour) = (pool.take().unwrap(), pool.take().unwrap());
    assert!(pool.take().is_none());
    let tail = head.split_off(3);
    let read = |part, range| Request::read(part, source.slice(range).remote().unwrap());
    a.qp.post_all([read(tail, 3..8), read(head, 0..3)]).unwrap();
    let [mut tail, mut head] = [(); 2].map(|()| a.done().into_buffer().unwrap());

    let neighbour = tail.unsplit(neighbour).unwrap_err();
    head.set_len(2);
    let tail = head.unsplit(tail).unwrap_err();
    head.set_len(3);
    head.unsplit(tail).unwrap();
    assert_eq!((&head[..], head.capacity()), (&pattern(8)[..], 8));
    drop((head, neighbour));
    assert_eq!(pool.available(), 2);
    assert_eq!(pool.into_owner::<Vec<u8>>().unwrap()[..8], pattern(8));
}

#[test]
fn a_split_buffer_returns_to_its_pool_with_its_last_part() {
    let pool = Rig::new().pd.pool(2, 64).unwrap();
    let _neighbour = pool.take().unwrap();
    for _ in 0..2 {
        let mut buffer = pool.take().unwrap();
        assert_eq!(buffer.capacity(), 64);
        let [empty, tail, middle, head] = [64, 40, 1, 0].map(|at| buffer.split_off(at));
        let frozen = middle.freeze();
        let slice = frozen.slice(..);
        drop((tail, frozen, head));
        assert_eq!(pool.available(), 0);
        drop(slice);
        assert_eq!(pool.available(), 1);
        drop((empty, buffer));
        assert_eq!(pool.available(), 1);
    }
}

#[test]
#[cfg(feature = "bytes")]
fn buffers_work_with_the_bytes_traits() {
    use bytes::{Buf, BufMut, Bytes};

    let rig = Rig::new();
    let mut buffer = rig.room(8);
    buffer.put_u16(7);
    buffer.put_slice(b"hello");
    assert_eq!(buffer.remaining_mut(), 1);
    let (address, mut frozen) = (buffer[2..].as_ptr(), buffer.freeze());
    assert_eq!(frozen.get_u16(), 7);
    let text = frozen.copy_to_bytes(4);
    assert_eq!((text.as_ptr(), frozen.chunk()), (address, &b"o"[..]));

    let [mut a, mut b] = rig.pair();
    let constant = Bytes::from_static(b"constant");
    let frozen = rig.pd.register_read_only(constant, Access::NONE).unwrap();
    b.qp.post_receive(rig.room(8)).unwrap();
    drop(a.run(Request::send(frozen.clone())));
    assert_eq!(b.done().bytes(), frozen.into_owner::<Bytes>().unwrap());
}

#[tokio::test]
#[cfg(feature = "tokio")]
async fn tasks_wait_for_a_buffer_in_order_and_a_cancelled_one_passes_its_turn_on() {
    let pool = Rig::new().pd.pool(1, 8).unwrap();
    let held = ends(pool.take_async()).await;
    let mut first = Box::pin(pool.take_async());
    assert!(poll_once(first.as_mut()).is_pending());
    let (second, ()) = tokio::join!(biased; ends(pool.take_async()), async {
        drop(held);
        assert!(cancelled(pool.take_async()).is_pending());
        drop(first);
    });
    tokio::join!(biased; ends(pool.take_async()), async { drop(second) });
    assert_eq!(pool.available(), 1);
}
