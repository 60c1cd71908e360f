//! Releases: the files that define agents, and the agent cards that are built from them.

mod card;
mod definition;
mod directory;

pub(crate) use self::{
    card::{CardSigner, JWKS_PATH, RPC_SEGMENT, SignedCard},
    definition::{PARTNER_OPERATION, Release},
    directory::{check_against_policy, read_directory, read_withdrawn_versions},
};
