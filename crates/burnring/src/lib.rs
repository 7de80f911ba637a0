//! Run one Burn job on many processes, hosts and kinds of device.
