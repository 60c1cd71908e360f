//! Authentication: resolves a bearer token to a [`Caller`].

mod authenticator;
mod caller;
mod error;
mod issuer;
mod key_cache;

pub(crate) use self::{
    authenticator::{Authenticator, get_bearer_token},
    caller::{Caller, Identity},
    error::TokenError,
    issuer::DEV_ISSUER,
};
