//! Calls to other organisations' agents. The gateway makes them, so a pod never holds a partner's credential.

mod broker;
mod calls;
mod cancel;
mod client;
mod in_flight;

pub(crate) use self::{
    broker::build_broker_router,
    calls::{CALL_DEPTH_KEY, PartnerService, generate_broker_token, list_allowed_connections},
};
