// The id that a program gave a request is not that of a queue pair.

use softverbs::*;

fn take_the_one_for_the_other(completion: Completion, qp: &QueuePair) -> bool {
    qp.id() == completion.id() //~ E0308
}

fn main() {}
