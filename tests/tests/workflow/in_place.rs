//! `worker-proxy run --in-place` where the git directory is outside the working tree.

use testkit::git::{SampleRepository, run_shell};

use crate::fixture::{CliOutput, build_cli_command, start_model_with_command};

const COMMIT_SCRIPT: &str = "echo 1 >new && git add new && git -c user.name=A -c user.email=a@b commit -qm Agent";

#[tokio::test]
async fn git_works_in_a_linked_worktree_and_in_a_submodule() {
    for (setup_script, directory) in [
        ("git worktree add -q ../linked", "../linked"),
        (
            "git clone -q . ../library; git -c protocol.file.allow=always submodule -q add \"$PWD/../library\" sub",
            "sub",
        ),
    ] {
        let sample = SampleRepository::new();
        sample.run_shell(&format!("mkdir ../cache; {setup_script}"));
        let [cache_directory, main_file] = [sample.get_sibling_path("cache"), sample.path().join("add.sh")];
        let script =
            format!("{COMMIT_SCRIPT} && touch {}/used && ! cat {}", cache_directory.display(), main_file.display());
        let model = start_model_with_command(&script).await;
        let mut command = build_cli_command("run", &model, &sample);
        command.env("AGENT_HOST_COMMAND_WRITABLE", &cache_directory).args([
            "--in-place",
            "--workspace",
            directory,
            "Go",
        ]);
        let output = CliOutput::capture(&mut command).await;
        assert_eq!(run_shell(&sample.path().join(directory), "git log -1 --format=%s; git status --short"), "Agent");
        output.assert_exit(0, &["can also write its git directory", "[exit code 0]"]);
    }
}

#[tokio::test]
async fn a_gitdir_without_a_back_reference_is_not_writable() {
    for setup_script in [
        "echo \"gitdir: $PWD/.git\" >../other/.git",
        "git worktree add -q ../linked; cp ../linked/.git ../other",
        "git worktree add -q ../linked; cp -r .git/worktrees/linked ../other/admin; echo 'gitdir: admin' >../other/.git
        echo \"$PWD/.git\" >../other/admin/commondir; echo ../.git >../other/admin/gitdir",
    ] {
        let sample = SampleRepository::new();
        sample.run_shell(&format!("mkdir ../other; {setup_script}"));
        let marker_path = sample.path().join(".git/written");
        let model = start_model_with_command(&format!("touch {}", marker_path.display())).await;
        let mut command = build_cli_command("run", &model, &sample);
        let output = CliOutput::capture(command.args(["--in-place", "--workspace", "../other", "Go"])).await;
        output.assert_exit(0, &["AGENT_HOST_COMMAND_WRITABLE", "Permission denied"]);
        assert!(!marker_path.exists());
    }
}
