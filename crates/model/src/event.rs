//! The kinds of asynchronous event.

numbered! {
    /// What an asynchronous event reports.
    pub enum EventKind {
        CqError = 0 => "IBV_EVENT_CQ_ERR",
        QpFatal = 1 => "IBV_EVENT_QP_FATAL",
        QpRequestError = 2 => "IBV_EVENT_QP_REQ_ERR",
        QpAccessError = 3 => "IBV_EVENT_QP_ACCESS_ERR",
        Established = 4 => "IBV_EVENT_COMM_EST",
        SendQueueDrained = 5 => "IBV_EVENT_SQ_DRAINED",
        DeviceFatal = 8 => "IBV_EVENT_DEVICE_FATAL",
        PortActive = 9 => "IBV_EVENT_PORT_ACTIVE",
        PortError = 10 => "IBV_EVENT_PORT_ERR",
        SrqLimit = 15 => "IBV_EVENT_SRQ_LIMIT_REACHED",
        LastReceive = 16 => "IBV_EVENT_QP_LAST_WQE_REACHED",
    }
}

impl EventKind {
    /// Whether the event is about a QP, a CQ or an SRQ, rather than the device or its port.
    pub fn has_object(self) -> bool {
        !matches!(self, Self::DeviceFatal | Self::PortActive | Self::PortError)
    }
}
