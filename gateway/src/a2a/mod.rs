//! The public API: A2A 1.0 over HTTP+JSON and JSON-RPC, and its push notifications.
//!
//! `router` authenticates a request, `rest` or `rpc` parses it into a method with JSON parameters, `methods` executes
//! that, and `response` writes the result in the same binding.

mod discovery;
mod list;
mod methods;
mod push;
mod requests;
mod response;
mod rest;
mod router;
mod rpc;
mod state;
mod stream;
mod view;

pub(crate) use self::{push::WebhookSender, router::build_a2a_router, state::ApiState};
