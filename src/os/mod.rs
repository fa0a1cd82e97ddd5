//! What the device needs from Linux, behind safe interfaces.
