//! The worker and the host, across real processes and sockets.

mod agentweaver;
mod command_turns;
mod compromised_pod;
mod configure;
mod delivery;
mod faults;
mod interop;
mod limits;
mod memory;
mod pools;
mod raw_client;
mod release;
mod takeover;
mod termination;
mod tls;
mod turns;
