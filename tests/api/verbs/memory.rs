//! Buffers, pools and shared regions, with no traffic.

use std::io::Write;

use softverbs::*;

use crate::rig::*;

#[test]
fn the_buffers_of_a_pool_do_not_overlap_and_come_back() {
    let rig = Rig::new();
    let pool = rig.pd.pool(3, 65).unwrap();
    let mut buffers: Vec<_> = pool.drain().collect();
    for (mark, buffer) in (1..).zip(&mut buffers) {
        assert_eq!(buffer.write(&[mark; 100]).unwrap(), 65);
        assert_eq!(
            blamed(buffer.extend_from_slice(&[0])),
            "the length of the buffer"
        );
    }
    assert!(
        (1..)
            .zip(&buffers)
            .all(|(mark, buffer)| buffer[..] == [mark; 65])
    );
    assert!(pool.take().is_none());
    buffers.truncate(1);
    assert_eq!((pool.available(), pool.take().unwrap().len()), (2, 0));
}

#[test]
#[should_panic = "more than the buffer's capacity"]
fn a_buffer_cannot_grow_into_its_neighbour() {
    Rig::new().room(8).set_len(9);
}

#[test]
fn rights_combine_and_show_as_they_are_written() {
    let mut access = Access::NONE;
    assert_eq!(format!("{access:?}"), "NONE");
    access |= Access::WINDOWS | Access::READ;
    assert_eq!(format!("{access:?}"), "READ | WINDOWS");
    assert!(access.contains(Access::READ) && !access.contains(Access::READ | Access::WRITE));
}

#[test]
fn a_copy_at_any_offset_and_length_leaves_its_neighbours_alone() {
    let region = Rig::new().pd.shared_region(27, Access::NONE).unwrap();
    for (start, end) in (0..=27).flat_map(|start| (start..=27).map(move |end| (start, end))) {
        let (mut expected, mut read) = (vec![0xff; 27], vec![0; end - start]);
        region.write(0, &expected);
        expected[start..end].copy_from_slice(&pattern(end - start));
        region.write(start, &expected[start..end]);
        region.read(start, &mut read);
        assert_eq!((contents(&region), read), (expected, pattern(end - start)));
    }
}

#[test]
#[should_panic = "not within the region"]
fn a_copy_cannot_leave_its_region() {
    Rig::new()
        .pd
        .shared_region(9, Access::NONE)
        .unwrap()
        .write(2, &[0; 8]);
}

#[test]
fn endpoints_and_remote_regions_survive_each_of_their_forms() {
    let (endpoint, remote) = (
        Rig::new().end().qp.endpoint().unwrap(),
        RemoteRegion::new(1 << 40, 2, 3),
    );
    assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()), Ok(endpoint));
    assert_eq!(format!("{endpoint}\r\n").parse(), Ok(endpoint));
    assert_eq!(
        remote.to_string(),
        "0000010000000000000000000000000200000003"
    );
    assert_eq!(remote.to_string().parse(), Ok(remote));
    #[cfg(feature = "serde")]
    {
        let json = serde_json::to_string(&(endpoint, remote)).unwrap();
        assert_eq!(
            serde_json::from_str::<(Endpoint, RemoteRegion)>(&json).unwrap(),
            (endpoint, remote)
        );
    }
    let text = endpoint.to_string();
    for bad in [
        "",
        "é",
        &text[1..],
        &text[2..],
        &format!("02{}", &text[2..]),
        &format!("+1{}", &text[2..]),
    ] {
        assert_eq!(blamed(bad.parse::<Endpoint>()), "the endpoint");
    }
    assert_eq!(blamed(remote.slice(1..3)), "the range");
    let vast = RemoteRegion::new(0, u64::MAX, 0);
    assert_eq!(vast.slice(vast.len() - 8..).unwrap().len(), 8);
    assert_eq!(blamed(vast.slice(..=u64::MAX)), "the range");
}
