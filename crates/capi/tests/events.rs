//! The events of a short program, as two readers get them.

use std::ptr::null_mut;
use std::sync::Mutex;

use softverbs_abi::*;
use softverbs_capi::linked::*;
use softverbs_model::{Key, Settings};
use softverbs_observe::events::{Event, EventData, Reader};

struct Recorder(Mutex<Vec<String>>);

impl Reader for Recorder {
    fn read(&self, event: &Event<'_>) {
        assert!(event.time >= event.call.start);
        let line = match event.data {
            EventData::Enter => event.call.function.into(),
            EventData::Created { kind, .. } => format!("created {}", kind.name()),
            EventData::Destroyed(_) => "destroyed".into(),
            EventData::Receive { id, list, .. } => format!("receive {id} of {}", list[0].length),
            EventData::Withdrawn { count, .. } => format!("withdrawn {count}"),
            EventData::Return {
                failure: Some(failure),
                ..
            } => format!("errno {}", failure.errno),
            _ => return,
        };
        self.0.lock().unwrap().push(line);
    }
}

#[test]
fn each_reader_gets_the_calls_and_what_they_did() {
    static READERS: [Recorder; 2] = [const { Recorder(Mutex::new(Vec::new())) }; 2];
    READERS.iter().for_each(|reader| subscribe(reader));
    let settings = Settings {
        netdev: Some("lo".into()),
        link: "shm".parse().unwrap(),
        ..Settings::default()
    };
    let device = PrivateDevice::new(&settings, false).unwrap();
    // SAFETY: each object is used as its man page says, while it is live.
    unsafe {
        let context = ibv_open_device(device.to_c());
        let mut attr = ibv_srq_init_attr::ZERO;
        (attr.attr.max_wr, attr.attr.max_sge) = (1, 1);
        let srq = ibv_create_srq(ibv_alloc_pd(context), &mut attr);
        assert_eq!(attr.attr.max_wr, 1);
        let mut sge = ibv_sge {
            addr: 0,
            length: 8,
            lkey: Key(0),
        };
        let sg_list = &raw mut sge;
        let receive = |wr_id, next| ibv_recv_wr {
            wr_id,
            next,
            sg_list,
            num_sge: 1,
        };
        let mut second = receive(2, null_mut());
        let (mut first, mut bad) = (receive(1, &mut second), null_mut());
        let post = (*context).ops.post_srq_recv.unwrap();
        assert_eq!(post(srq, &mut first, &mut bad), libc::ENOMEM);
        assert_eq!(bad, &raw mut second);
        assert_eq!(ibv_close_device(context), 0);
    }
    for reader in &READERS {
        assert_eq!(
            reader.0.lock().unwrap().join(", "),
            "ibv_open_device, created context, ibv_alloc_pd, created PD, ibv_create_srq, created SRQ, \
             ibv_post_srq_recv, receive 1 of 8, receive 2 of 8, withdrawn 1, errno 12, \
             ibv_close_device, destroyed"
        );
    }
}
