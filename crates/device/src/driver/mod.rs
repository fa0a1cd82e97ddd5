//! Starts and stops the device, and passes what peers send to the objects that it concerns.

pub mod repair;
