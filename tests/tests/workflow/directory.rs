//! `worker-proxy run` in a directory that is not a git repository.

use testkit::TestHost;
use testkit::git::{SampleRepository, run_shell};
use testkit::model::{Gate, Reply, ScriptedModel};

use crate::fixture::{CliOutput, build_cli_command, build_command_reply, start_model_with_command};

/// Creates a sample repository, deletes its `.git`, and runs `script` in it.
fn create_non_git_directory(script: &str) -> SampleRepository {
    let sample = SampleRepository::new();
    sample.run_shell(&format!("rm -r .git; mkdir ../tmp; {script}"));
    sample
}

fn build_run_command(sample: &SampleRepository, model: &ScriptedModel) -> tokio::process::Command {
    let mut command = build_cli_command("run", model, sample);
    command.args(["--approve", "all", "Go"]).env("TMPDIR", sample.get_sibling_path("tmp"));
    command
}

#[tokio::test]
async fn changes_are_applied_byte_for_byte_without_the_agents_git_directory() {
    let sample = create_non_git_directory(
        r"echo '*.bat text eol=crlf' >.gitattributes; printf 'a\r\n' | tee crlf a.bat >b.bat; echo 1 >key; chmod 600 key",
    );
    let script = r"printf 'b\r\n' | tee -a crlf >>b.bat; echo 2 >>key; rm test.sh; chmod +x add.sh; printf '\0\377' >'né w'
        git config core.fsmonitor 'touch ran'; git init -q inner; echo 1 >inner/a";
    CliOutput::capture(&mut build_run_command(&sample, &start_model_with_command(script).await))
        .await
        .assert_exit(0, &["Applied to", "7 files changed"]);
    let file_listing =
        sample.run_shell("find . ../tmp -mindepth 1 | sort | xargs -d '\n'; stat -c %a key; test -x add.sh");
    assert_eq!(
        file_listing,
        "./.gitattributes ./.gitignore ./a.bat ./add.sh ./b.bat ./crlf ./inner ./inner/a ./key ./né w\n600"
    );
    let read_file = |name| std::fs::read(sample.path().join(name)).unwrap();
    assert_eq!(
        ["crlf", "a.bat", "b.bat", "né w"].map(read_file),
        [&b"a\r\nb\r\n"[..], b"a\r\n", b"a\r\nb\r\n", b"\0\xff"]
    );
}

#[tokio::test]
async fn line_endings_are_preserved_whatever_the_file_names() {
    let sample = create_non_git_directory(
        r"echo '* text=auto' >.gitattributes; printf 'a\r\n' >'é [*].cs'; echo a >'é [x].cs'; mkdir work",
    );
    CliOutput::capture(&mut build_run_command(&sample, &start_model_with_command("echo b | tee -a *.cs").await))
        .await
        .assert_exit(0, &["2 files changed"]);
    let read_file = |name| std::fs::read_to_string(sample.path().join(name)).unwrap();
    assert_eq!(["é [*].cs", "é [x].cs"].map(read_file), ["a\r\nb\r\n", "a\nb\n"]);
}

#[tokio::test]
async fn changes_that_create_or_modify_a_repository_are_saved_as_a_patch() {
    for (setup_script, script) in [
        ("true", "git init -q --bare --template= x; touch x/objects/keep x/refs/keep"),
        ("true", "mkdir .hg; echo '[hooks]' >.hg/hgrc"),
        ("git init -q --bare --template= x", "echo '[core]' >>x/config"),
        ("git init -q x; echo 1 >x/a", "echo 2 >x/a"),
    ] {
        let (sample, list_files_command) =
            (create_non_git_directory(setup_script), "find . -type f -exec cksum {} + | sort");
        let file_listing = sample.run_shell(list_files_command);
        let output = CliOutput::capture(&mut build_run_command(&sample, &start_model_with_command(script).await))
            .await
            .assert_exit(1, &["changes a repository"]);
        assert_eq!(sample.run_shell(list_files_command), file_listing, "{script}");
        run_shell(&sample.get_sibling_path("tmp"), output.stdout.split_once("read them:").unwrap().1);
        assert_ne!(sample.run_shell(list_files_command), file_listing, "{script}");
    }
}

#[tokio::test]
async fn the_users_own_files_are_never_overwritten() {
    for (script, user_file) in
        [("echo theirs >add.sh", "add.sh"), ("rm .gitignore; mkdir out; echo theirs >out/a", "out/a")]
    {
        let (sample, gate) = (create_non_git_directory("mkdir out; echo 0 >out/a"), Gate::new());
        let model = ScriptedModel::start([
            build_command_reply(script),
            Reply::wait_for_gate(&gate).then(Reply::from_text("Done.")),
        ])
        .await;
        let child = build_run_command(&sample, &model).spawn().unwrap();
        model.wait_for_requests(2).await;
        sample.run_shell(&format!("echo mine >{user_file}"));
        gate.open();
        CliOutput::wait_for(child).await.assert_exit(1, &["were not applied", user_file, "changes.patch"]);
        assert_eq!(sample.run_shell(&format!("cat {user_file} .gitignore")), "mine\nout/");
    }
}

#[tokio::test]
async fn a_partially_applied_patch_is_rolled_back() {
    let sample =
        create_non_git_directory("mkdir out dir; echo 1 | tee out/a dir/a >file; ln -s add.sh link; chmod 600 test.sh");
    let list_files_command = "find . -printf '%p %m %l\\n' | sort; cat add.sh test.sh file dir/a out/a";
    let initial_state = sample.run_shell(list_files_command);
    // Git finds that the ignored directory conflicts only when it writes `out`.
    let script = "rm -r dir file link; ln -s .. dir; mkdir file; echo 2 | tee add.sh file/new out test.sh";
    CliOutput::capture(&mut build_run_command(&sample, &start_model_with_command(script).await))
        .await
        .assert_exit(1, &["were not applied", "'out'"]);
    assert_eq!(sample.run_shell(list_files_command), initial_state);
}

#[tokio::test]
async fn a_moved_file_keeps_its_private_mode() {
    let sample = create_non_git_directory("echo 1 >key; chmod 600 key");
    CliOutput::capture(&mut build_run_command(
        &sample,
        &start_model_with_command("mkdir config; mv key config/").await,
    ))
    .await
    .assert_exit(0, &[]);
    assert_eq!(sample.run_shell("stat -c %a config/key"), "600");
}

#[tokio::test]
async fn the_agent_and_the_user_are_told_that_ignored_files_are_not_kept() {
    for (setup_script, has_notice) in [("true", true), ("rm .gitignore", false)] {
        let (sample, model) =
            (create_non_git_directory(setup_script), start_model_with_command("mkdir out; echo 1 >out/report").await);
        let output = CliOutput::capture(&mut build_run_command(&sample, &model)).await.assert_exit(0, &[]);
        let notices = [
            output.stdout.contains("--in-place keeps"),
            model.get_requests()[0].get_last_user_text().contains("not kept"),
        ];
        assert_eq!((notices, sample.path().join("out/report").exists()), ([has_notice; 2], !has_notice));
    }
}

#[tokio::test]
async fn the_edits_of_a_failed_turn_are_saved_as_a_patch() {
    let (sample, model) = (
        create_non_git_directory("true"),
        ScriptedModel::start([build_command_reply("echo 1 >half"), Reply::from_error(400, "no")]).await,
    );
    CliOutput::capture(&mut build_run_command(&sample, &model)).await.assert_exit(1, &["changes.patch"]);
    sample.run_shell("test ! -e half; grep -q half ../tmp/.turnbridge-copy-*/changes.patch");
}

#[tokio::test]
async fn an_explicit_host_needs_access_to_only_the_directory() {
    let (sample, model) = (create_non_git_directory("true"), start_model_with_command("ls -A >seen").await);
    let host = TestHost::start_with(&["--workspace-root", sample.path().to_str().unwrap()]).await;
    CliOutput::capture(build_run_command(&sample, &model).args(["--host", host.url.as_str()]))
        .await
        .assert_exit(0, &["1 file changed"]);
    assert_eq!(sample.run_shell("grep -vx .git seen"), sample.run_shell("ls -A"));
}

#[tokio::test]
async fn a_directory_that_is_too_large_or_contains_home_is_rejected() {
    let (sample, model) = (create_non_git_directory("truncate -s 1025M large"), start_model_with_command("true").await);
    CliOutput::capture(&mut build_run_command(&sample, &model)).await.assert_exit(1, &["over 1024 MiB", "--in-place"]);
    for variable in ["HOME", "TMPDIR"] {
        CliOutput::capture(build_run_command(&sample, &model).env(variable, sample.path()))
            .await
            .assert_exit(2, &["could read and change all of"]);
    }
}

#[tokio::test]
async fn line_endings_are_preserved_by_a_successful_turn_and_by_a_failed_turns_patch() {
    let setup_script = r"printf '* text=auto\n*.bat eol=crlf\n' >.gitattributes; printf 'a\r\nb\r\n' >crlf
        printf 'a\nb\n' | tee lf >lf.bat; printf 'a\r\nb\nc\r\n' >mixed; printf 'moved\r\n' >old
        printf '[core]\nautocrlf = true\n[apply]\nwhitespace = fix\n' >../gitconfig";
    let script = "sed -i s/b/B/ crlf lf lf.bat mixed; mv old new";
    for (last_reply, exit_code) in [(Reply::from_text("Done."), 0), (Reply::from_error(400, "no"), 1)] {
        let (sample, model) = (
            create_non_git_directory(setup_script),
            ScriptedModel::start([build_command_reply(script), last_reply]).await,
        );
        let output = CliOutput::capture(&mut build_run_command(&sample, &model)).await;
        if let Some((_, apply_command)) = output.stdout.split_once("read them:") {
            sample.run_shell(&format!("GIT_CONFIG_GLOBAL=$PWD/../gitconfig {apply_command}"));
        }
        let read_file = |name| std::fs::read_to_string(sample.path().join(name)).unwrap();
        let expected = ["a\r\nB\r\n", "a\nB\n", "a\nB\n", "a\r\nB\nc\r\n", "moved\r\n"];
        assert_eq!(["crlf", "lf", "lf.bat", "mixed", "new"].map(read_file), expected, "exit code {exit_code}");
        output.assert_exit(exit_code, &["modified  mixed", "added     new", "deleted   old"]);
    }
}

#[tokio::test]
async fn global_git_excludes_do_not_apply_outside_a_repository() {
    let sample = create_non_git_directory("mkdir -p ../config/git; echo '*.log' >../config/git/ignore");
    let model = start_model_with_command("echo 1 >new.log").await;
    let mut command = build_run_command(&sample, &model);
    CliOutput::capture(command.env("XDG_CONFIG_HOME", sample.get_sibling_path("config"))).await.assert_exit(0, &[]);
    assert_eq!(sample.run_shell("cat new.log"), "1");
}
