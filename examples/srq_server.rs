//! An echo server whose clients all draw on one shared receive queue, which refills itself.
//!
//! `srq_server 127.0.0.1:7471`. Any client will do that sends, and receives the answer: rdma-core's
//! `rdma_client -s 127.0.0.1`, or this folder's `async_echo client 127.0.0.1:7471`.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;

use softverbs::{Device, EventKind, Listener, Operation, QueuePair, Request, SharedReceiveQueue};
use softverbs::{Status, Subject};

const DEPTH: u32 = 32;
const LIMIT: u32 = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: srq_server ADDRESS")?;
    let device = Device::system_or_software()?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue()?);

    // Half of the buffers are posted, and the others are on their way back to clients, or spare.
    let pool = pd.pool(2 * DEPTH as usize, 8192)?;
    let srq = SharedReceiveQueue::rc(&pd)
        .depth(DEPTH)
        .refill(&pool, LIMIT)
        .build()?;
    let clients = Arc::new(Mutex::new(HashMap::new()));

    // The queue needs no help with its events. They are only shown here.
    let (events, known) = (device.events(), Arc::clone(&clients));
    thread::spawn(move || {
        while let Ok(event) = events.wait(None) {
            match (event.kind, event.subject) {
                (EventKind::LimitReached, _) => println!("fewer than {LIMIT} receives were left"),
                (EventKind::LastReceive, Subject::QueuePair(id)) => {
                    known.lock().unwrap().remove(&id);
                    println!("queue pair {id} has left");
                }
                _ => println!("{event:?}"),
            }
        }
    });

    let listener = Listener::bind(&pd, address)?;
    println!("listening at {} on {device}", listener.local_addr());
    let builder = QueuePair::rc(&pd, &cq)
        .shared_receives(&srq)
        .send_depth(2 * DEPTH);
    let known = Arc::clone(&clients);
    thread::spawn(move || {
        while let Ok(request) = listener.next_request(None) {
            // The lock is taken first, so that no message is seen before its queue pair is.
            let (mut clients, peer) = (known.lock().unwrap(), request.peer_addr());
            let accepted = builder
                .build()
                .and_then(|mut qp| request.accept(&mut qp, &[]).map(|()| qp));
            match accepted {
                Ok(qp) => _ = clients.insert(qp.id(), qp),
                Err(error) => eprintln!("{peer}: {error}"),
            }
        }
    });

    loop {
        let completion = cq.wait(None)?;
        let (id, mut clients) = (completion.queue_pair(), clients.lock().unwrap());
        if completion.status() != Status::Success {
            clients.remove(&id);
        } else if completion.operation() == Operation::Receive
            && let (Some(qp), Some(message)) = (clients.get_mut(&id), completion.into_buffer())
        {
            // When the send's completion is dropped, the buffer goes back to the pool.
            qp.post(Request::send(message))?;
        }
    }
}
