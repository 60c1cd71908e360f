//! A run's branch holds exactly the paths that the agent changed, whatever git converts or ignores.

use testkit::git::SampleRepository;

use crate::fixture::{CheckoutFixture, CliOutput, build_cli_command, start_model_with_command};

/// Commits files whose blobs do not match the attributes that are committed after them.
const COMMIT_UNNORMALIZED_FILES_SCRIPT: &str = r#"printf 'a\r\nb\r\n' | tee crlf.txt >"$(printf 'é "\n.txt')"
    printf 'a\r\nb\n' >mixed.bat; printf 'a\n' >lf.bat; echo '$Id: old $' >ident.c; printf '\377\376a\0' >utf16.rc
    git add -A; git commit -qm Files
    printf '*.txt text\n*.bat text eol=crlf\n*.c ident\n*.rc working-tree-encoding=UTF-16\n' >.gitattributes
    git add .gitattributes; git commit -qm Attributes; rm mixed.bat; printf 'a\r\nb\n' >mixed.bat"#;

/// Runs `script` as the agent's command, with `HOME=../home`. Returns the name-status diff from `main` to `work`.
async fn list_branch_changes(sample: &SampleRepository, script: &str) -> String {
    let model = start_model_with_command(script).await;
    let mut command = build_cli_command("run", &model, sample);
    command.env("HOME", sample.get_sibling_path("home")).args(["--approve", "all", "--branch", "work", "Go"]);
    CliOutput::capture(&mut command).await.assert_exit(0, &[]);
    let tool_result = &model.get_last_request().get_tool_results()[0];
    assert!(tool_result.ends_with("[exit code 0]"), "{tool_result}");
    sample.run_shell("git diff-tree -r --name-status main work")
}

#[tokio::test]
async fn a_file_that_only_git_would_convert_is_not_committed() {
    for script in ["echo 1 >>add.sh", "touch ./*; echo 1 >>add.sh"] {
        let sample = SampleRepository::new();
        sample.run_shell(&format!("{COMMIT_UNNORMALIZED_FILES_SCRIPT}; touch ./*"));
        assert_eq!(list_branch_changes(&sample, script).await, "M\tadd.sh");
        assert_eq!(sample.run_shell("git rev-list --count main..work"), "1");
    }
}

#[tokio::test]
async fn an_ignored_path_that_the_agent_force_added_is_committed() {
    let sample = SampleRepository::new();
    sample.run_shell("echo '*.log' >.gitignore; echo 1 | tee a.log >kept.log; git add -f .; git commit -qm Logs");
    sample.run_shell("mkdir -p .git/info; echo private >>.git/info/exclude");
    let script = "git mv a.log b.log; touch forced.log left-out.log private; git add -f forced.log; git add -A";
    assert_eq!(list_branch_changes(&sample, script).await, "D\ta.log\nA\tb.log\nA\tforced.log");
}

#[tokio::test]
async fn changing_the_attributes_commits_no_other_file() {
    for (setup_script, script, expected) in [
        (COMMIT_UNNORMALIZED_FILES_SCRIPT, "rm .gitattributes", "D\t.gitattributes"),
        (r"printf 'a\r\n' >crlf; git add crlf; git commit -qm A", "echo '* text' >.gitattributes", "A\t.gitattributes"),
    ] {
        let sample = SampleRepository::new();
        sample.run_shell(setup_script);
        assert_eq!(list_branch_changes(&sample, &format!("{script}; touch ./*")).await, expected);
    }
}

#[tokio::test]
async fn an_edit_is_normalized_and_a_mode_change_keeps_the_blob_in_later_turns_too() {
    let sample = SampleRepository::new();
    sample.run_shell(COMMIT_UNNORMALIZED_FILES_SCRIPT);
    let fixture = CheckoutFixture::new(&sample).await;
    assert_eq!(fixture.commit_script(r"chmod +x crlf.txt; printf 'b\r\n' >>lf.bat").await, 2);
    assert_eq!(fixture.commit_script("touch ./*").await, 0);
    assert_eq!(sample.run_shell("git show work:lf.bat"), "a\nb");
    let expected = sample.run_shell("git ls-tree main crlf.txt").replace("100644", "100755");
    assert_eq!(sample.run_shell("git ls-tree work crlf.txt"), expected);
}

#[tokio::test]
async fn global_filters_and_autocrlf_add_no_changed_paths() {
    let sample = SampleRepository::new();
    sample.run_shell(
        r"printf 'lower\n' >filtered; printf 'a\n' >converted; echo 'filtered filter=upper' >.gitattributes
        git add -A; git commit -qm Files; mkdir ../home; export HOME=$PWD/../home
        git config --global filter.upper.clean 'tr a-z A-Z'; git config --global core.autocrlf true
        git config core.fileMode false; printf 'a\r\n' >converted; chmod +x test.sh; touch filtered",
    );
    assert_eq!(list_branch_changes(&sample, "echo 1 >>add.sh").await, "M\tadd.sh");
}

#[tokio::test]
async fn a_new_file_that_an_exclude_file_names_is_not_committed() {
    let print_patterns_command = r"printf '\357\273\277/build/\r\n# comment\r\n*.log\r\n!kept.log\r\n*.sh\r\n'";
    for (setup_script, agent_script) in [
        (format!("mkdir .git/info; {print_patterns_command} >.git/info/exclude"), "true".to_owned()),
        (
            format!("mkdir -p ../home/.config/git; {print_patterns_command} >../home/.config/git/ignore"),
            "true".to_owned(),
        ),
        (
            format!("mkdir ../home; {print_patterns_command} >../home/x; git config core.excludesFile '~/x'"),
            "true".to_owned(),
        ),
        ("true".to_owned(), format!("mkdir -p .git/info; {print_patterns_command} >.git/info/exclude")),
    ] {
        let sample = SampleRepository::new();
        sample.run_shell(&setup_script);
        let script = format!("{agent_script}; mkdir build; echo 1 | tee -a build/a a.log kept.log add.sh");
        assert_eq!(list_branch_changes(&sample, &script).await, "M\tadd.sh\nA\tkept.log", "{setup_script}");
    }
}

#[tokio::test]
async fn a_repository_whose_configuration_refers_to_the_home_directory_can_be_checked_out() {
    let sample = SampleRepository::new();
    sample.run_shell("mkdir ../home; git config include.path '~/shared'");
    let model = start_model_with_command("echo 1 >>add.sh").await;
    let mut command = build_cli_command("run", &model, &sample);
    CliOutput::capture(command.env("HOME", sample.get_sibling_path("home")).arg("Go"))
        .await
        .assert_exit(0, &["modified  add.sh"]);
}

#[tokio::test]
async fn an_exclude_file_that_links_out_of_the_checkout_is_ignored() {
    let sample = SampleRepository::new();
    sample.run_shell("echo new >../outside");
    let script = format!(
        "mkdir -p .git/info; ln -s {} .git/info/exclude; echo 1 >new",
        sample.get_sibling_path("outside").display()
    );
    assert_eq!(list_branch_changes(&sample, &script).await, "A\tnew");
}
