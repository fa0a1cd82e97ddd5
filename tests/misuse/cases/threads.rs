// A queue has one poster and one poller at a time.

use softverbs::*;

fn two_pollers_take_each_others_events(cq: &mut CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| cq.wait(None));
        scope.spawn(|| cq.wait(None)); //~ E0499
    });
}

fn post_through_a_shared_reference(qp: &QueuePair) {
    let _ = qp.post(Request::send(b"")); //~ E0596
}

fn main() {}
