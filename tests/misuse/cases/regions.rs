// A view of a region cannot outlive it.

use std::sync::atomic::AtomicU64;

use softverbs::*;

fn keep_the_words_of_a_region_that_is_gone(region: SharedRegion) -> &'static [AtomicU64] {
    region.words() //~ E0515
}

fn drop_the_parents_first_which_is_fine(device: Device) -> Result<(Buffer, QueuePair)> {
    let (pd, cq) = (device.protection_domain()?, device.completion_queue()?);
    Ok((pd.buffer(8)?, QueuePair::rc(&pd, &cq).build()?))
}

fn main() {}
