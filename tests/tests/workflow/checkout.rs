//! Checkout and write-back on the host.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use codec::configure::CheckoutSpec;
use codec::event::ApprovalRequired;
use codec::{Event, RunConfig, Secret, WorkspaceSpec};
use serde_json::json;
use testkit::agents::create_run_config;
use testkit::git::{GIT_TOKEN, HttpsGitServer, SampleRepository};
use testkit::model::{Reply, ScriptedModel};
use testkit::{TestHost, collect_turn};
use worker_proxy::{Approver, Decision, LocalPool, Pool, RemoteAgentProxy, Repository};

use crate::fixture::{CheckoutFixture, build_command_reply, start_pool};

struct DenyPushApprover;

#[async_trait]
impl Approver for DenyPushApprover {
    async fn decide(&self, request: &ApprovalRequired) -> Decision {
        if request.command.as_ref().unwrap().contains("push") { Decision::Deny } else { Decision::APPROVE }
    }
}

fn start_pool_with_server_ca(server: &HttpsGitServer) -> LocalPool {
    start_pool(&["--git-ca-file".as_ref(), server.ca_file().as_ref()])
}

async fn assert_turn_fixes_failing_test(pool: LocalPool, repository: Repository, sample: &SampleRepository) {
    let model = ScriptedModel::start([
        build_command_reply("sh test.sh"),
        Reply::from_tool_call("str_replace_editor", json!({"path": "add.sh", "old_str": " - ", "new_str": " + "})),
        build_command_reply("rm -rf out && sh test.sh"),
        build_command_reply("touch pushed && git push origin main"),
        Reply::from_text("Fixed."),
    ]);
    let (model, branch) = (model.await, repository.branch_from("main", "fix").await.unwrap());
    let run = pool.acquire(branch.writable(create_run_config(&model)).await.unwrap()).await.unwrap();
    let agent = RemoteAgentProxy::new(&run).with_approver(Arc::new(DenyPushApprover));
    let (events, outcome) = collect_turn(agent.turn("Make the failing test pass").await.unwrap()).await;
    assert_eq!(branch.apply(run.id(), outcome.unwrap().write_back.as_ref()).await, Ok(1));

    let results = model.get_last_request().get_tool_results();
    assert_eq!([&results[0], &results[2]], ["[exit code 1]", "tests pass\n[exit code 0]"]);
    let decisions = events.iter().filter_map(|event| match &event.event {
        Event::ApprovalResolved(resolution) => Some(resolution.approved),
        _ => None,
    });
    assert_eq!(decisions.collect::<Vec<_>>(), [true, false]);
    assert_eq!(sample.run_shell("git log --format=%an --name-only main..fix"), "Turnbridge\n\nadd.sh");
    assert_eq!(sample.run_shell("git status --short; git for-each-ref refs/agentweaver"), "");
    assert_eq!(sample.run_shell("git switch -q fix && sh test.sh"), "tests pass");
}

#[tokio::test]
async fn a_turn_fixes_a_failing_test_and_commits_to_the_branch() {
    let sample = SampleRepository::new();
    assert_turn_fixes_failing_test(start_pool(&[]), sample.open_repository(), &sample).await;
}

#[tokio::test]
async fn a_turn_commits_through_an_authenticated_https_server() {
    let sample = SampleRepository::new();
    let server = HttpsGitServer::start(&sample).await;
    assert_turn_fixes_failing_test(
        start_pool_with_server_ca(&server),
        sample.open_repository().through(server.to_git_server()),
        &sample,
    )
    .await;
    assert_eq!(
        server.run_shell("git rev-parse fix; git for-each-ref refs/agentweaver"),
        sample.run_shell("git rev-parse fix")
    );
}

#[tokio::test]
async fn a_worker_needs_no_clone_and_the_agent_never_sees_the_token() {
    let sample = SampleRepository::new();
    let server = HttpsGitServer::start(&sample).await;
    let mirror = Repository::mirror(server.to_git_server(), &sample.get_sibling_path("mirror")).await.unwrap();
    let fixture = CheckoutFixture::with_repository(start_pool_with_server_ca(&server), mirror).await;

    // Written to a file, because events would have the token redacted.
    fixture.commit_script("{ env; git config --list; cat .git/config; } >seen").await;
    let command_output = server.run_shell("git show work:seen");
    assert!(command_output.contains("user.name=Turnbridge"), "{command_output}");
    assert!(
        [GIT_TOKEN, "Authorization", &server.url].iter().all(|secret| !command_output.contains(secret)),
        "{command_output}"
    );

    let successor_mirror =
        Repository::mirror(server.to_git_server(), &sample.get_sibling_path("successor")).await.unwrap();
    let (_, write_back) = fixture.run_script("echo more >more").await.unwrap();
    let adopted_branch = successor_mirror.existing_branch("work").await.unwrap();
    assert_eq!(adopted_branch.apply(fixture.run.id(), Some(&write_back)).await, Ok(1));
    assert_eq!(server.run_shell("git show work:more"), "more");
}

#[tokio::test]
async fn an_invalid_token_or_an_unknown_certificate_authority_is_reported() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start([]).await);
    let server = HttpsGitServer::start(&sample).await;
    let branch = sample.open_repository().through(server.to_git_server()).branch_from("main", "work").await.unwrap();
    let config = branch.writable(create_run_config(&model)).await.unwrap();

    let error = start_pool(&[]).acquire(config.clone()).await.unwrap_err();
    assert!(error.code == "workspace_git_failed" && error.message.contains("certificate"), "{error:?}");
    let config = RunConfig { repository_access_token: Some(Secret::new("a-wrong-token")), ..config };
    let error = start_pool_with_server_ca(&server).acquire(config).await.unwrap_err();
    assert!(error.message.contains("refused the one given"), "{error:?}");
}

#[tokio::test]
async fn a_checkout_that_does_not_match_its_spec_is_rejected() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start([]).await);
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let config = branch.read_only(create_run_config(&model)).await.unwrap();
    let build_valid_spec = || config.workspace.get_checkout().unwrap().clone();
    let parent_commit = sample.run_shell("git rev-parse main~");

    for (expected_code, checkout) in [
        (
            "workspace_base_commit_mismatch",
            CheckoutSpec { base_commit_sha: parent_commit.clone(), ..build_valid_spec() },
        ),
        ("workspace_tree_mismatch", CheckoutSpec { expected_tree_hash: parent_commit, ..build_valid_spec() }),
        ("workspace_git_failed", CheckoutSpec { source_ref: "no-such-branch".into(), ..build_valid_spec() }),
        (
            "workspace_source_repository_missing",
            CheckoutSpec { source: format!("{}-gone", build_valid_spec().source), ..build_valid_spec() },
        ),
        (
            "workspace_scratch_root_mismatch",
            CheckoutSpec { scratch_root: Some(sample.get_sibling_path("scratch")), ..build_valid_spec() },
        ),
        ("workspace_configuration_invalid", CheckoutSpec { source: model.base_url(), ..build_valid_spec() }),
    ] {
        let config = RunConfig { workspace: WorkspaceSpec::LocalReadOnly(checkout), ..config.clone() };
        assert_eq!(start_pool(&[]).acquire(config).await.unwrap_err().code, expected_code);
    }
    let full_disk_pool = start_pool(&["--min-free-mib".as_ref(), "999999999999".as_ref()]);
    assert_eq!(full_disk_pool.acquire(config).await.unwrap_err().code, "insufficient_ephemeral_storage");
}

#[tokio::test]
async fn a_directory_outside_the_root_is_refused_and_the_host_stays_usable() {
    let (host, model, sample) = (TestHost::start().await, ScriptedModel::start([]).await, SampleRepository::new());
    std::os::unix::fs::symlink(sample.path(), host.get_workspace_path().join("link")).unwrap();
    let outside_directories = [
        sample.path(),
        host.get_workspace_path().join("../.."),
        host.get_workspace_path().join("link"),
        PathBuf::from("r1"),
    ];
    for directory in outside_directories {
        let config = RunConfig { workspace: WorkspaceSpec::Shared(directory), ..host.build_config(&model) };
        let error = host.configure_run(&config).await.unwrap_err();
        assert!(error.message.contains("--workspace-root"), "{error:?}");
    }
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let error = host.configure_run(&branch.writable(host.build_config(&model)).await.unwrap()).await.unwrap_err();
    assert!(error.message.contains("sourceRepositoryPath"), "{error:?}");
    host.configure_run(&host.build_config(&model)).await.unwrap();
}

#[tokio::test]
async fn a_read_only_checkout_allows_builds_and_has_no_write_back() {
    let (sample, model) = (
        SampleRepository::new(),
        ScriptedModel::start([build_command_reply("echo x >built; ls"), Reply::from_text("Ok")]).await,
    );
    let (branch, pool) = (sample.open_repository().branch_from("main", "work").await.unwrap(), start_pool(&[]));
    let run = pool.acquire(branch.read_only(create_run_config(&model)).await.unwrap()).await.unwrap();
    let outcome = RemoteAgentProxy::new(&run).turn("Build").await.unwrap().finish().await.unwrap();
    assert_eq!(model.get_last_request().get_tool_results(), ["add.sh\nbuilt\ntest.sh\n[exit code 0]"]);
    assert_eq!((outcome.write_back, sample.run_shell("git for-each-ref refs/agentweaver")), (None, String::new()));
}

#[tokio::test]
async fn the_agent_can_run_git_and_delete_the_git_directory() {
    for options in ["", "--object-format=sha256"] {
        let sample = SampleRepository::with_init_options(options);
        let fixture = CheckoutFixture::new(&sample).await;
        let script = "git status --short; git log --format=%s; echo a >>add.sh; git diff --name-only
            git stash -q; git stash pop -q; git switch -qc mine; git commit -qam One; echo b >b; git add b
            git commit -qm Two; git fsck --no-dangling";
        let (output, write_back) = fixture.run_script(script).await.unwrap();
        assert_eq!(output, "Second\nadd.sh");
        assert_eq!(fixture.apply_write_back(&write_back).await, Ok(2));
        assert_eq!(fixture.commit_script("rm -r .git; echo c >c").await, 1);
        assert_eq!(fixture.commit_script("true").await, 0);
        assert_eq!(sample.run_shell("git rev-list --count main..work; git fsck --no-dangling"), "2");
    }
}

#[tokio::test]
async fn every_kind_of_change_is_written_back() {
    let sample = SampleRepository::new();
    sample.run_shell("mkdir dir linked; for f in dir/a linked/a file pipe repo; do echo 1 >$f; done; git add -A; git commit -qm More");
    let fixture = CheckoutFixture::new(&sample).await;
    let script = r#"echo 'echo $(($1 + $2))' >add.sh; chmod +x test.sh; mkdir out; echo 1 >out/ignored
        rm -r dir file linked pipe repo; echo 1 >dir; mkdir file; echo 1 >file/a; ln -s file linked; mkfifo pipe new-pipe
        echo 1 >'-é *'; echo 1 >"$(printf 'new\nline')"
        git init -q repo; echo 1 >repo/a; git -C repo add a; git -C repo -c user.name=A -c user.email=a@b commit -qm A
        git init -q repo/deep; echo 1 >repo/deep/b; git init -q empty
        git init -q other; git init -q other/empty; git init -q repo/deep/empty"#;
    assert_eq!(fixture.commit_script(script).await, 14);
    let listing = sample.run_shell("git -c core.quotePath=false ls-tree -r work | cut -c4-7,54-");
    let expected = "644 -é *\n644 .gitignore\n644 add.sh\n644 dir\n644 file/a\n000 linked\n644 \"new\\nline\"\n\
        644 repo/a\n644 repo/deep/b\n755 test.sh";
    assert_eq!(listing, expected);
    assert_eq!(sample.run_shell("git show work:add.sh"), "echo $(($1 + $2))");
}

#[tokio::test]
async fn nothing_that_the_agent_writes_is_run_outside_the_sandbox() {
    let sample = SampleRepository::new();
    // The dates are fixed, so that the agent can recreate the submodule with the same commit hash.
    let create_submodule_script = "git init -q sub; GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000' \
        GIT_AUTHOR_NAME=A GIT_COMMITTER_NAME=A git -C sub -c user.email=a@b commit -qm A --allow-empty";
    sample.run_shell(&format!("{create_submodule_script}; git add sub; git commit -qm Sub"));
    let fixture = CheckoutFixture::new(&sample).await;
    let marker_path = sample.get_sibling_path("ran");
    // The canary script creates a file in the checkout too, since the host's git has no write access to `marker_path`.
    let script = format!(
        r#"{create_submodule_script}
        mkdir hooks; printf '#!/bin/sh\ntouch "%s/ran" {}\ncat\n' "$PWD" >canary; chmod +x canary
        for hook in pre-commit pre-push pre-receive post-index-change reference-transaction; do cp canary hooks/$hook; done
        echo '* filter=canary diff=canary' >.gitattributes
        for repository in . sub; do for key in core.fsmonitor filter.canary.clean diff.canary.textconv; do
            git -C $repository config $key "$PWD/canary"; done; git -C $repository config core.hooksPath "$PWD/hooks"; done"#,
        marker_path.display()
    );
    let (_, write_back) = fixture.run_script(&script).await.unwrap();
    sample.run_shell(&format!(
        "git archive {} hooks | tar x; git config core.hooksPath \"$PWD/hooks\"",
        write_back.result_commit_sha
    ));
    assert_eq!(fixture.apply_write_back(&write_back).await, Ok(7));
    assert_eq!(fixture.commit_script("test ! -e ran; echo more >>add.sh").await, 1);
    fixture.branch.read_patch(1 << 20).await.unwrap();
    assert!(!marker_path.exists());

    // Control: an ordinary git does run the canary, inside the sandbox and outside.
    fixture.run_script("test ! -e ran; git -C sub status </dev/null; test -e ran").await.unwrap();
    sample.run_shell("git branch control");
    assert!(marker_path.exists());
}

/// Populates the submodule `sub`, and its submodule `inner`, like `git submodule update --init --recursive`.
const INIT_SUBMODULES_SCRIPT: &str = "export GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000' GIT_AUTHOR_NAME=A
    export GIT_COMMITTER_NAME=A GIT_AUTHOR_EMAIL=a@b GIT_COMMITTER_EMAIL=a@b
    git init -q sub/inner; git init -q --separate-git-dir .git/of-sub sub
    for directory in sub/inner sub; do echo 1 >$directory/a; echo built >$directory/.gitignore
        git -C $directory add -A 2>/dev/null; git -C $directory commit -qm A; done";

async fn start_fixture_with_submodules() -> (SampleRepository, CheckoutFixture) {
    let sample = SampleRepository::new();
    sample.run_shell(&format!("{INIT_SUBMODULES_SCRIPT}; git add sub; git commit -qm Sub"));
    let fixture = CheckoutFixture::new(&sample).await;
    (sample, fixture)
}

#[tokio::test]
async fn a_submodule_can_be_initialized_built_in_and_removed() {
    let (_sample, fixture) = start_fixture_with_submodules().await;
    assert_eq!(fixture.commit_script("mkdir sub/out; echo ignored >sub/out/a").await, 0);
    assert_eq!(fixture.commit_script(&format!("rm -r sub/out; {INIT_SUBMODULES_SCRIPT}; touch sub/built")).await, 0);
    assert_eq!(fixture.commit_script("rm -r sub; touch .gitmodules").await, 2);
}

#[tokio::test]
async fn a_change_in_a_submodule_is_kept_as_plain_files_and_reported() {
    for (init_script, script, path) in [
        ("true", "echo 2 >sub/a", "sub/a"),
        (INIT_SUBMODULES_SCRIPT, "echo 2 >sub/a", "sub/a"),
        (INIT_SUBMODULES_SCRIPT, "echo 2 >sub/new; touch .gitmodules", "sub/new"),
        (INIT_SUBMODULES_SCRIPT, "echo 2 >sub/a; git -C sub commit -qam B", "sub/a"),
        (INIT_SUBMODULES_SCRIPT, "echo 2 >sub/inner/a", "sub/inner/a"),
        (INIT_SUBMODULES_SCRIPT, "echo a >.gitignore; echo 2 >sub/inner/a", "sub/inner/a"),
        (INIT_SUBMODULES_SCRIPT, "mkdir sub/out; echo 2 >sub/out/new", "sub/out/new"),
    ] {
        let (sample, fixture) = start_fixture_with_submodules().await;
        let (_, write_back) = fixture.run_script(&format!("{init_script}; {script}")).await.unwrap();
        for _ in 0..2 {
            let error = fixture.apply_write_back(&write_back).await.unwrap_err();
            assert!(error.code == "writeback_submodule_changed" && error.message.contains("\"sub\""), "{error:?}");
        }
        assert_eq!(sample.run_shell(&format!("git show work:{path}")), "2");
        assert_eq!(fixture.commit_script("echo 1 >later").await, 1);
    }
}

#[tokio::test]
async fn a_same_size_edit_is_detected_before_and_after_the_index_refresh() {
    let sample = SampleRepository::new();
    let fixture = CheckoutFixture::new(&sample).await;
    assert_eq!(
        fixture
            .commit_script("printf E | dd of=add.sh conv=notrunc; sleep 1.2; printf M | dd of=test.sh conv=notrunc")
            .await,
        2
    );
}
