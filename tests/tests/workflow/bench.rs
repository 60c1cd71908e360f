//! Benchmarks checkout and write-back through a real host against tuned git commands, on a packed repository.
//!
//! Run it on tmpfs: a disk can take minutes to delete this many files, and its latency would hide the differences.
//!
//! `TMPDIR=/dev/shm cargo test --workspace --test workflow -- --ignored --nocapture --test-threads=1 bench`

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use codec::{WriteBack, route};
use reqwest::Method;
use testkit::TestHost;
use testkit::git::{SampleRepository, run_shell};
use testkit::model::ScriptedModel;

const ROUND_COUNT: usize = 3;
const EDITED_FILE_COUNT: usize = 10;
/// The simulated turn time, in which the host refreshes its index. Plain git does that in its first `add`.
const TURN_DURATION: Duration = Duration::from_secs(2);
const CLONE_COMMAND: &str = "git clone -q --depth 1 --no-tags --template= -c checkout.workers=0 -c core.fsync=none \
    -c index.skipHash=true -c maintenance.auto=false -c gc.auto=0";

fn format_file_name(index: usize) -> String {
    format!("d{}/f{index}.txt", index / 50)
}

/// Creates the branch `files`, with `file_count` files of about 1.5 KB that compress like source code.
fn create_sample(file_count: usize) -> SampleRepository {
    let (sample, mut rng) = (SampleRepository::new(), fastrand::Rng::with_seed(1));
    let mut import_stream = String::from("commit refs/heads/files\ncommitter Dev <dev@example.com> 1 +0000\ndata 0\n");
    for index in 0..file_count {
        writeln!(import_stream, "M 644 inline {}\ndata <<END", format_file_name(index)).unwrap();
        (0..40)
            .for_each(|_| writeln!(import_stream, "    let value_{} = compute({});", rng.u8(..), rng.u32(..)).unwrap());
        import_stream += "END\n";
    }
    std::fs::write(sample.get_sibling_path("import"), import_stream).unwrap();
    sample.run_shell(
        "git -c pack.compression=1 fast-import --quiet --depth=0 <../import; git config receive.autoGc false",
    );
    sample
}

fn edit_files(checkout: &Path, text: &str) {
    (0..EDITED_FILE_COUNT).for_each(|index| std::fs::write(checkout.join(format_file_name(index * 7)), text).unwrap());
}

async fn measure_duration<T>(durations: &mut Vec<Duration>, operation: impl Future<Output = T>) -> T {
    let start_time = Instant::now();
    let result = operation.await;
    durations.push(start_time.elapsed());
    result
}

async fn compare_with_git(file_count: usize) {
    let (sample, model) = (create_sample(file_count), ScriptedModel::start([]).await);
    let branch = sample.open_repository().branch_from("files", "work").await.unwrap();
    let mut steps = ["checkout", "first write-back", "later write-back"].map(|name| (name, Vec::new(), Vec::new()));
    for round in 0..ROUND_COUNT {
        let [(_, host_checkout_durations, git_checkout_durations), write_backs @ ..] = &mut steps;
        let host = TestHost::start_with(&["--workspace-root", sample.path().to_str().unwrap()]).await;
        let config = branch.writable(host.build_config(&model)).await.unwrap();
        let clone_command = format!("{CLONE_COMMAND} -b work 'file://{}' plain", sample.path().display());
        measure_duration(git_checkout_durations, async { run_shell(host.directory(), &clone_command) }).await;
        measure_duration(host_checkout_durations, host.configure_run(&config)).await.unwrap();
        tokio::time::sleep(TURN_DURATION).await;

        let tree_hash = &config.workspace.get_checkout().unwrap().expected_tree_hash;
        let host_checkout_directory =
            host.directory().join("scratch").join(git::hash_run_id(&config.run_id)).join(tree_hash);
        for (name, host_durations, git_durations) in write_backs {
            let (git_clone_directory, text) = (host.directory().join("plain"), format!("{name} {round}"));
            edit_files(&host_checkout_directory, &format!("ours: {text}"));
            let reply = measure_duration(host_durations, host.build_request(Method::POST, route::WRITE_BACK).send())
                .await
                .unwrap();
            assert_eq!(reply.json::<WriteBack>().await.unwrap().changed_path_count, EDITED_FILE_COUNT as u64);
            edit_files(&git_clone_directory, &text);
            let push_command =
                format!("git add -A; git commit -qm Edit; git push -q origin HEAD:refs/heads/plain-{round}");
            measure_duration(git_durations, async { run_shell(&git_clone_directory, &push_command) }).await;
        }
    }
    for (name, host_durations, git_durations) in steps {
        let [host_ms, git_ms] = [host_durations, git_durations]
            .map(|mut durations| durations.select_nth_unstable(ROUND_COUNT / 2).1.as_secs_f64() * 1e3);
        println!(
            "{file_count:>6} files, {name:<17}{host_ms:>7.0} ms beside git's {git_ms:>7.0} ms: {:.2} of its time",
            host_ms / git_ms
        );
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn checkout_and_write_back_with_5_000_files() {
    compare_with_git(5_000).await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn checkout_and_write_back_with_50_000_files() {
    compare_with_git(50_000).await;
}
