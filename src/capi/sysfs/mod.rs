//! What programs read outside the API: `/sys/class/infiniband*` and `/dev/infiniband`.

mod read;
