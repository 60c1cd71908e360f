//! The whole workflow in pods, with the repository on a git server and on a shared volume.

use serde_json::json;
use testkit::{
    agents,
    git::{HttpsGitServer, SampleRepository, run_shell},
};

use crate::{
    helm_release::HelmRelease,
    install::{build_worker_pod, run_pod},
    model::{self, NODE_IP},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn through_a_git_server_a_review_sends_work_back_and_a_failing_build_blocks_it() {
    let (release, sample) = (HelmRelease::create_namespace("workflow").await, SampleRepository::new());
    let (model, server) =
        (model::start_scripted_model(agents::reply_as_agent).await, HttpsGitServer::start_at(NODE_IP, &sample).await);
    release.run_kubectl(&["create", "configmap", "git-ca", "--from-file", server.ca_file().to_str().unwrap()]);
    release.deploy(json!({"host": {
        "env": {"AGENT_HOST_GIT_CA_FILE": "/git/ca.crt", "AGENT_HOST_ALLOW_PLAIN_HTTP_PROVIDER": true},
        "extraVolumes": [{"name": "git", "configMap": {"name": "git-ca"}}],
        "extraVolumeMounts": [{"name": "git", "mountPath": "/git"}],
    }}));
    let (pool, repository) = (release.connect_pool().await, sample.open_repository().through(server.to_git_server()));
    agents::assert_review_requests_revision(&pool, &model, &sample, &repository).await;
    agents::assert_failing_build_blocks(&pool, &model, &sample, &repository).await;
    release.wait_until_no_claims().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_worker_pod_runs_the_workflow_on_a_shared_volume() {
    let (release, sample, model) = (
        HelmRelease::create_namespace("shared").await,
        SampleRepository::new(),
        model::start_scripted_model(agents::reply_as_agent).await,
    );
    let volume_directory = release.create_volume("work");
    run_shell(
        volume_directory.path(),
        &format!("cp -r '{}' sample && chown -R 65532:65532 sample", sample.path().display()),
    );
    let notes = release.deploy(json!({"host": {"sharedVolumeClaim": "work"}}));

    let arguments =
        ["--workspace=/workspace/sample", "--branch=result", "--test-command=sh test.sh", agents::REVISED_ONCE_TASK];
    run_pod(&release, build_worker_pod(&notes, "workflow", &model, &arguments)).await;
    assert_eq!(run_shell(volume_directory.path(), "git --git-dir=sample/.git show result:add.sh"), "echo $(($1 + $2))");
}
