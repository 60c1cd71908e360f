//! The reasons why a bearer token is not accepted.

#[derive(Debug, thiserror::Error)]
pub(crate) enum TokenError {
    #[error("the token is refused: {0}")]
    Invalid(&'static str),
    #[error("the keys of the token's issuer are unavailable; try again")]
    KeysUnavailable,
}
