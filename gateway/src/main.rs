//! `a2a-gateway`.

fn main() -> std::process::ExitCode {
    worker_proxy::LocalPool::become_host_if_asked();
    gateway::main(None)
}
