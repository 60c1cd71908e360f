//! The benchmarks' load generator, mock model and baseline servers. `tests/bench` runs them.

mod floor;
mod load;
mod model;
mod sdk;
mod workload;

use std::net::Ipv4Addr;

use axum::{Router, routing::get, serve::ListenerExt};
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// A minimal axum server that streams a turn: no store, replay, auth or validation
    Floor,
    /// A server on the official Rust SDK
    SdkServer {
        /// Keep every event in the task, rather than only the last
        #[arg(long)]
        append: bool,
    },
    /// A mock model for the chat completions API
    Model(model::ModelScript),
    /// Runs turns, checks that every delta arrives in order, and prints how long they took
    Load(load::LoadArgs),
}

// Every subcommand, including the SDK server, uses the least CPU on a single-threaded runtime.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Floor => serve_routes(floor::build_router()).await,
        Command::SdkServer { append } => serve_routes(sdk::build_router(append)).await,
        Command::Model(script) => serve_routes(model::build_router(script)).await,
        Command::Load(load) => load.run_streams().await,
    }
}

async fn serve_routes(routes: Router) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    Ok(axum::serve(listener, routes.route("/healthz", get("ok"))).await?)
}
