//! The `agent-host` program.

fn main() -> std::process::ExitCode {
    agent_host::main(std::env::args_os()).into()
}
