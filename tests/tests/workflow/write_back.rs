//! Creation of a run's branch on the worker, and validation of the write-backs that update it.

use codec::{RunId, WriteBack};
use testkit::git::{HttpsGitServer, SampleRepository, run_shell};
use worker_proxy::Repository;

use crate::fixture::{CheckoutFixture, start_pool};

#[tokio::test]
async fn an_invalid_write_back_does_not_move_the_branch() {
    let sample = SampleRepository::new();
    let fixture = CheckoutFixture::new(&sample).await;
    let (_, valid_write_back) = fixture.run_script("echo 1 >new").await.unwrap();
    let (base_commit, unpushed_ref) =
        (&valid_write_back.base_commit_sha, git::format_write_back_prefix(fixture.run.id()) + &"0".repeat(32));
    let modify_write_back = |edit: &dyn Fn(&mut WriteBack)| {
        let mut write_back = valid_write_back.clone();
        edit(&mut write_back);
        write_back
    };
    let push_commit = |ref_suffix: char, extra_entry: &str, parents: &str| {
        let tree = sample.run_shell(&format!("{{ git ls-tree main; printf \"{extra_entry}\\n\"; }} | git mktree"));
        let commit = sample.run_shell(&format!("git commit-tree -m Forged {parents} {tree}"));
        let ref_name = format!("{}{ref_suffix}", &unpushed_ref[..unpushed_ref.len() - 1]);
        sample.run_shell(&format!("git update-ref {ref_name} {commit}"));
        WriteBack {
            writeback_ref: Some(ref_name),
            result_commit_sha: commit,
            result_tree_sha: tree,
            ..valid_write_back.clone()
        }
    };
    let blob_entry_prefix = "100644 blob $(git rev-parse main:add.sh)";

    for (reason, write_back) in [
        ("another run", modify_write_back(&|write_back| write_back.run_id = "other".into())),
        ("another branch", modify_write_back(&|write_back| write_back.source_ref = "refs/heads/main".into())),
        ("malformed", modify_write_back(&|write_back| write_back.result_commit_sha = "--help".into())),
        ("disagree", modify_write_back(&|write_back| write_back.has_changes = false)),
        ("disagree", modify_write_back(&|write_back| write_back.writeback_ref = None)),
        (
            "not one of this run's",
            modify_write_back(&|write_back| write_back.writeback_ref = Some("refs/heads/main".into())),
        ),
        ("never pushed", modify_write_back(&|write_back| write_back.writeback_ref = Some(unpushed_ref.clone()))),
        ("another commit", modify_write_back(&|write_back| write_back.result_commit_sha = "1".repeat(40))),
        ("another tree", modify_write_back(&|write_back| write_back.result_tree_sha = "1".repeat(40))),
        ("miscounts", modify_write_back(&|write_back| write_back.changed_path_count = 2)),
        ("not one commit", push_commit('1', &format!("{blob_entry_prefix}\\tnew"), "-p main -p main~")),
        ("not one commit", push_commit('2', &format!("{blob_entry_prefix}\\tnew"), "")),
        ("submodule", push_commit('3', &format!("160000 commit {base_commit}\\tsub"), "-p main")),
        ("reserves", push_commit('4', &format!("{blob_entry_prefix}\\t.GIT"), "-p main")),
    ] {
        let error = fixture.apply_write_back(&write_back).await.unwrap_err();
        assert!(error.code == "writeback_invalid" && error.message.contains(reason), "{reason}: {error:?}");
    }
    assert_eq!(fixture.branch.apply(fixture.run.id(), None).await.unwrap_err().code, "writeback_missing");
    assert_eq!(&sample.run_shell("git rev-parse work"), base_commit);
    assert_eq!(fixture.apply_write_back(&valid_write_back).await, Ok(1));
}

#[tokio::test]
async fn applying_is_idempotent_also_for_the_same_tree_under_another_commit() {
    let sample = SampleRepository::new();
    let fixture = CheckoutFixture::new(&sample).await;
    let (first_write_back, second_write_back) =
        (fixture.run_script("echo 1 >a").await.unwrap().1, fixture.run_script("echo 1 >b").await.unwrap().1);
    for write_back in [&first_write_back, &first_write_back, &second_write_back, &first_write_back, &second_write_back]
    {
        assert_eq!(fixture.apply_write_back(write_back).await, Ok(1));
    }
    assert_eq!(sample.run_shell("git rev-parse work"), second_write_back.result_commit_sha);
    sample.run_shell("git branch -f work $(git commit-tree -m Squashed -p main 'work^{tree}')");
    assert_eq!(fixture.apply_write_back(&second_write_back).await, Ok(1));
}

#[tokio::test]
async fn a_moved_or_checked_out_branch_is_not_updated_and_the_write_back_ref_is_kept() {
    let sample = SampleRepository::new();
    let fixture = CheckoutFixture::new(&sample).await;
    let (_, write_back) = fixture.run_script("echo kept >new").await.unwrap();
    sample.run_shell("git switch -q work");
    assert_eq!(fixture.apply_write_back(&write_back).await.unwrap_err().code, "writeback_branch_in_use");
    assert!(!fixture.branch.delete_if_unchanged().await.unwrap());

    let moved_commit = sample.run_shell("git commit -qm Mine --allow-empty; git switch -q main; git rev-parse work");
    let error = fixture.apply_write_back(&write_back).await.unwrap_err();
    let ref_name = write_back.writeback_ref.unwrap();
    assert!(error.code == "writeback_base_mismatch" && error.message.contains(&ref_name), "{error:?}");
    assert_eq!(sample.run_shell(&format!("git rev-parse work; git show {ref_name}:new")), moved_commit + "\nkept");
}

#[tokio::test]
async fn a_branch_that_moved_on_the_server_is_not_updated() {
    let sample = SampleRepository::new();
    let server = HttpsGitServer::start(&sample).await;
    let pool = start_pool(&["--git-ca-file".as_ref(), server.ca_file().as_ref()]);
    let fixture =
        CheckoutFixture::with_repository(pool, sample.open_repository().through(server.to_git_server())).await;
    let (_, write_back) = fixture.run_script("echo 1 >new").await.unwrap();
    let moved_commit = server.run_shell("git branch -f work main~; git rev-parse work");
    assert_eq!(fixture.apply_write_back(&write_back).await.unwrap_err().code, "writeback_base_mismatch");
    assert_eq!(server.run_shell("git rev-parse work"), moved_commit);
}

#[tokio::test]
async fn a_snapshot_holds_uncommitted_changes_and_leaves_the_working_tree_unchanged() {
    let sample = SampleRepository::new();
    let clean_branch = sample.open_repository().branch_from_working_tree("clean").await.unwrap();
    assert_eq!(
        (clean_branch.base_commit(), clean_branch.snapshot_commit().is_some()),
        (&*sample.run_shell("git rev-parse HEAD"), false)
    );

    sample.run_shell(
        "echo 1 >staged; git add staged; echo 2 >>add.sh; rm test.sh; echo 3 >untracked; mkdir out; echo 4 >out/a",
    );
    let initial_status = sample.run_shell("git status --short --branch");
    let dirty_branch = sample.open_repository().branch_from_working_tree("dirty").await.unwrap();
    assert!(dirty_branch.snapshot_commit().is_some());
    assert_eq!(sample.run_shell("git diff --name-status main dirty"), "M\tadd.sh\nA\tstaged\nD\ttest.sh\nA\tuntracked");
    assert_eq!(sample.run_shell("git status --short --branch"), initial_status);

    for (name, expected_code) in [("dirty", "workspace_branch_exists"), ("a..b", "workspace_source_ref_invalid")] {
        assert_eq!(sample.open_repository().branch_from_working_tree(name).await.unwrap_err().code, expected_code);
    }
}

#[tokio::test]
async fn new_shallow_and_linked_repositories_work() {
    let sample = SampleRepository::new();
    sample.run_shell("git init -q ../new; echo 1 >../new/a; git worktree add -q ../linked");
    sample.run_shell("git clone -q --depth 1 \"file://$PWD\" ../shallow");
    for name in ["new", "linked", "shallow"] {
        let directory = sample.get_sibling_path(name);
        let repository = Repository::discover(&directory).await.unwrap().unwrap();
        let fixture =
            CheckoutFixture::with_branch(start_pool(&[]), repository.branch_from_working_tree("work").await.unwrap())
                .await;
        assert_eq!(fixture.commit_script("echo made >made").await, 1, "{name}");
        assert_eq!(run_shell(&directory, "git show work:made"), "made");
    }
}

#[tokio::test]
async fn a_directory_belongs_to_a_repository_only_if_something_in_it_is_tracked() {
    let sample = SampleRepository::new();
    sample.run_shell("mkdir tracked untracked; echo 1 >tracked/a; echo 1 >untracked/a; git add tracked");
    assert_eq!(Repository::discover(&sample.path().join("tracked")).await.unwrap().unwrap().directory(), sample.path());
    assert!(Repository::discover(&sample.path().join("untracked")).await.unwrap().is_none());
    let untracked_repository = Repository::open(sample.path().join("untracked")).unwrap();
    assert!(untracked_repository.branch_from_working_tree(RunId::random().as_str()).await.is_err());
}

#[tokio::test]
async fn a_snapshot_runs_no_filter_that_an_agent_could_have_defined() {
    let sample = SampleRepository::new();
    let define_filter_script = format!(
        "git config filter.x.clean 'touch {}; cat'; echo '* filter=x' >.gitattributes",
        sample.get_sibling_path("ran").display()
    );
    sample.run_shell(&format!(
        "git init -q sub; cd sub; echo 1 >a; git add a; git commit -qm A; {define_filter_script}; echo 2 >a; cd .."
    ));
    sample.run_shell("git update-index --add sub; git init -q nested; echo 1 >nested/a");
    sample.open_repository().branch_from_working_tree("first").await.unwrap();
    assert_eq!(sample.run_shell("git diff --name-only main first"), "nested/a\nsub");

    sample.run_shell(&define_filter_script);
    assert_eq!(
        sample.open_repository().branch_from_working_tree("second").await.unwrap_err().code,
        "workspace_filter_refused"
    );
    sample.run_shell("test ! -e ../ran; git add .gitattributes; test -e ../ran");
}

#[tokio::test]
async fn a_snapshot_excludes_untracked_files_if_show_untracked_files_is_no() {
    let sample = SampleRepository::new();
    sample.run_shell("git config status.showUntrackedFiles no; echo 1 >key; echo 1 >>add.sh");
    sample.open_repository().branch_from_working_tree("work").await.unwrap();
    assert_eq!(sample.run_shell("git diff --name-only main work"), "add.sh");
}
