//! The `agent-host` program does not start with unsafe or invalid flags.

use std::process::{Command, Stdio};

#[test]
fn invalid_flags_stop_the_host_with_their_cause() {
    let cases = [
        (["--listen", "0.0.0.0:0"], 1, "needs --tls-dir"),
        (["--tls-dir", "/no/such/directory"], 1, "/no/such/directory"),
        (["--turn-seconds", "1h"], 2, "--turn-seconds"),
    ];
    for (flags, code, cause) in cases {
        let output = Command::new(env!("CARGO_BIN_EXE_agent-host"))
            .env_clear()
            .args(flags)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && message.contains(cause), "{flags:?}: {message}");
    }
}
