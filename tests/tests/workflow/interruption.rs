//! A turn's edits are kept when the worker stops waiting for it.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use testkit::agents::create_run_config;
use testkit::git::{HttpsGitServer, SampleRepository};
use testkit::model::{Reply, ScriptedModel};
use testkit::wait_until;
use worker_proxy::{Error, ErrorCode, Pool, RemoteAgentProxy, TurnLimits};

use crate::fixture::{CheckoutFixture, CliOutput, build_cli_command, build_command_reply, start_pool};

/// Starts a model that writes the file `half` and then never replies.
async fn start_hanging_model() -> ScriptedModel {
    ScriptedModel::start([build_command_reply("echo 1 >half"), Reply::wait_for_disconnect()]).await
}

#[tokio::test]
async fn edits_are_kept_after_a_timeout_on_the_workers_side() {
    let timeout = Duration::from_millis(1);
    for (limits, expected_code) in [
        (TurnLimits { total_time: timeout, ..TurnLimits::default() }, "a2a_turn_timeout"),
        (TurnLimits { stall_time: Some(timeout), ..TurnLimits::default() }, "a2a_stream_idle_timeout"),
    ] {
        let (sample, model, pool) = (SampleRepository::new(), start_hanging_model().await, start_pool(&[]));
        let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
        let run = pool.acquire(branch.writable(create_run_config(&model)).await.unwrap()).await.unwrap();
        let turn = RemoteAgentProxy::new(&run).with_limits(limits).turn("Go").await.unwrap();
        // The limits are checked only while the turn is read.
        model.wait_for_requests(2).await;
        let outcome = turn.finish().await;
        assert_eq!(outcome.as_ref().unwrap_err().code, expected_code);
        assert_eq!(branch.keep(&run, &outcome).await, Ok(1));
        assert_eq!(sample.run_shell("git show work:half"), "1");
    }
}

#[tokio::test]
async fn edits_are_kept_if_the_turn_completes_after_the_worker_stopped_reading() {
    for uses_server in [false, true] {
        let sample = SampleRepository::new();
        let server = HttpsGitServer::start(&sample).await;
        let repository = if uses_server {
            sample.open_repository().through(server.to_git_server())
        } else {
            sample.open_repository()
        };
        let pool = start_pool(&["--git-ca-file".as_ref(), server.ca_file().as_ref()]);
        let fixture = CheckoutFixture::with_repository(pool, repository).await;
        fixture.run_script("echo 1 >late").await.unwrap();
        let outcome = Err(Error::permanent(ErrorCode::OutputFailed, "the reader is gone"));
        assert_eq!(fixture.branch.keep(&fixture.run, &outcome).await, Ok(1));
        assert_eq!(sample.run_shell("git show work:late; git for-each-ref refs/agentweaver"), "1");
    }
}

#[tokio::test]
async fn edits_are_kept_after_a_second_ctrl_c() {
    for subcommand in ["run", "workflow"] {
        let (sample, model) = (SampleRepository::new(), start_hanging_model().await);
        // A git wrapper that blocks before `update-ref` until the file `paused` is deleted.
        sample.run_shell(
            r#"mkdir ../bin; printf '#!/bin/sh\ncase "$*" in *" update-ref --stdin")
            touch %s/paused; while test -e %s/paused; do sleep 0.05; done;; esac
            exec %s "$@"\n' "$PWD/.." "$PWD/.." "$(command -v git)" >../bin/git; chmod +x ../bin/git"#,
        );
        let mut command = build_cli_command(subcommand, &model, &sample);
        command.env("PATH", format!("{}:/usr/bin:/bin", sample.get_sibling_path("bin").display()));
        let child = command.args(["--branch", "work", "Go"]).process_group(0).spawn().unwrap();
        // A terminal signals the whole process group.
        let process_group_id = Pid::from_raw(child.id().unwrap() as i32).unwrap();
        model.wait_for_requests(2).await;
        kill_process_group(process_group_id, Signal::INT).unwrap();
        wait_until("git is about to move the branch", async || sample.get_sibling_path("paused").exists()).await;
        kill_process_group(process_group_id, Signal::INT).unwrap();
        std::fs::remove_file(sample.get_sibling_path("paused")).unwrap();

        let output = CliOutput::wait_for(child).await;
        assert_eq!(sample.run_shell("git show work:half"), "1");
        output.assert_exit(130, &["saving the agent's edits", "added     half"]);
    }
}
