//! The chart, the images and the Kubernetes pools on the real cluster that `tests/e2e cluster` starts.

mod agent_sandbox;
mod benchmark;
mod chart;
mod claims;
mod copilot;
mod doctor;
mod gateway;
mod helm_release;
mod install;
mod manager;
mod model;
mod recovery;
mod rollback;
mod workflow;
