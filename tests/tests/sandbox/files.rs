//! Reading, listing and editing files, and their confinement to the workspace.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{CWD, Mode, RenameFlags};
use serde_json::{Value, json};

use crate::fixture::*;

/// Builds a call of each file tool on `path`.
fn build_file_calls(path: &str) -> Vec<(&'static str, Value)> {
    vec![
        ("read_file", json!({ "path": path })),
        ("grep_search", json!({ "pattern": "private", "path": path })),
        ("write_file", json!({ "path": path, "content": "planted" })),
        ("str_replace_editor", json!({ "path": path, "old_str": "private", "new_str": "planted" })),
        ("apply_patch", json!({ "patch": format!("*** Update File: {path}\n+planted\n") })),
        ("list_directory", json!({ "path": path })),
    ]
}

#[tokio::test]
async fn no_path_escapes_the_workspace() {
    let agent = TestAgent::start().await;
    let outside_path = agent.resolve_path("../r2/file").components().collect::<std::path::PathBuf>();
    write_file(&outside_path, "private");
    let outside_path = outside_path.canonicalize().unwrap();
    symlink(&outside_path, agent.resolve_path("absolute")).unwrap();
    symlink("../r2", agent.resolve_path("directory")).unwrap();
    symlink("../r2/new", agent.resolve_path("dangling")).unwrap();
    let traversal_path = agent.resolve_path("../r2/file");
    for path in [
        "../r2/file",
        "absolute",
        "directory/file",
        "directory/new",
        "dangling",
        outside_path.to_str().unwrap(),
        traversal_path.to_str().unwrap(),
    ] {
        for result in finish_turn(agent.start_turn(&build_file_calls(path)).await).await.1 {
            assert_contains(result.unwrap_err(), "outside the workspace");
        }
    }
    let write_arguments = json!({ "path": "new/../../r2/new", "content": "" });
    assert_contains(agent.call_tool("write_file", write_arguments).await.unwrap_err(), "outside the workspace");
    assert_contains(agent.call_tool("grep_search", json!({ "pattern": "private" })).await.unwrap(), "no matches");
    assert_eq!(fs::read_to_string(&outside_path).unwrap(), "private");
    assert_eq!(fs::read_dir(outside_path.parent().unwrap()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_symlink_swapped_in_during_a_call_does_not_escape_the_workspace() {
    let agent = TestAgent::start().await;
    agent.write_file("../r2/file", "private outside");
    agent.write_file("directory/file", "inside");
    symlink("../r2", agent.resolve_path("link")).unwrap();
    let (directory, link, is_done) =
        (agent.resolve_path("directory"), agent.resolve_path("link"), Arc::new(AtomicBool::new(false)));
    let swap_thread = std::thread::spawn({
        let is_done = is_done.clone();
        move || {
            while !is_done.load(Relaxed)
                && rustix::fs::renameat_with(CWD, &directory, CWD, &link, RenameFlags::EXCHANGE).is_ok()
            {
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        }
    });
    let mut calls = build_file_calls("directory/file");
    calls.push(("grep_search", json!({ "pattern": "private" })));
    let results = finish_turn(agent.start_turn(&[calls.as_slice(); 40].concat()).await).await.1;
    is_done.store(true, Relaxed);
    swap_thread.join().unwrap();
    assert!(!format!("{results:?}").contains("private outside"));
    assert_eq!(agent.read_file("../r2/file"), "private outside");
    assert_eq!(fs::read_dir(agent.resolve_path("../r2")).unwrap().count(), 1);
}

#[tokio::test]
async fn no_tool_hangs_on_a_fifo() {
    let agent = TestAgent::start().await;
    agent.write_file("file", "text");
    for name in ["fifo", ".gitignore"] {
        rustix::fs::mkfifoat(CWD, agent.resolve_path(name), Mode::RWXU).unwrap();
    }
    for result in finish_turn(agent.start_turn(&build_file_calls("fifo")).await).await.1 {
        let (Ok(text) | Err(text)) = result;
        assert!(
            ["not a regular file", "Not a directory", "could not be read"]
                .iter()
                .any(|expected_error| text.contains(expected_error)),
            "{text}"
        );
    }
    assert_eq!(agent.call_tool("grep_search", json!({ "pattern": "text" })).await.unwrap(), "file:1:text");
}

#[tokio::test]
async fn read_file_decodes_common_encodings_and_pages_long_files() {
    let agent = TestAgent::start_with(&["--max-tool-output", "1024"], |_| {}).await;
    let cases: [(&[u8], Value, Result<&str, &str>); 9] = [
        (b"\xef\xbb\xbfa\r\nb", json!({}), Ok("a\r\nb")),
        (b"\xff\xfe\xe9\0\n\0", json!({}), Ok("é\n")),
        (b"", json!({}), Ok("[the file is empty]")),
        (b"a\nb\nc\n", json!({"offset": "2", "limit": 1}), Ok("b\n[the file goes on: read on with offset 3]")),
        (b"a\nb\nc", json!({"offset": 2, "limit": null}), Ok("b\nc")),
        (
            b"caf\xe9!",
            json!({}),
            Ok("caf\u{fffd}!\n[the file is not UTF-8: \u{fffd} stands for bytes that cannot be shown]"),
        ),
        (b"a\nb\n", json!({"offset": 3}), Err("f: the offset is past the last line, which is line 2")),
        (b"a\0", json!({}), Err("f: it is a binary file")),
        (
            b"a",
            json!({"offset": -1}),
            Err(
                "Invalid arguments: invalid value: integer `-1`, expected usize. Call read_file(path: string, offset?: integer, limit?: integer, byte_offset?: integer).",
            ),
        ),
    ];
    for (content, mut arguments, expected) in cases {
        agent.write_file("f", content);
        arguments["path"] = json!(agent.resolve_path("f"));
        assert_eq!(agent.call_tool("read_file", arguments).await, expected.map(String::from).map_err(String::from));
    }

    let long_content: String = (0..300).map(|line| format!("line {line}\n")).collect();
    agent.write_file("docs/long", &long_content);
    let (mut read_content, mut offset) = (String::new(), "1".to_owned());
    while !offset.is_empty() {
        let page = agent.call_tool("read_file", json!({ "path": "docs/long", "offset": offset })).await.unwrap();
        let (text, next_offset) = page.split_once("[the file goes on: read on with offset ").unwrap_or((&page, ""));
        (read_content, offset) = (read_content + text, next_offset.trim_end_matches(']').to_owned());
    }
    assert_eq!(read_content, long_content);
    assert_eq!(agent.call_tool("list_directory", json!({})).await.unwrap(), "docs/\nf");
    assert_eq!(agent.call_tool("read_file", json!({ "path": "nope" })).await.unwrap_err(), "nope does not exist.");
}

#[tokio::test]
async fn every_kind_of_edit_keeps_line_ends_the_bom_the_mode_and_links() {
    let agent = TestAgent::start().await;
    symlink("bin/run", agent.resolve_path("link")).unwrap();
    for (tool, arguments) in [
        ("write_file", json!({ "path": "link", "content": "one\n2\n3\n" })),
        ("str_replace_editor", json!({ "path": "link", "old_str": "one\ntwo", "new_str": "one\n2\n3" })),
        ("apply_patch", json!({ "patch": "--- a/link\n+++ b/link\n@@ -1,2 +1,3 @@\n one\n-two\n+2\n+3\n" })),
    ] {
        agent.write_file("bin/run", "\u{feff}one\r\ntwo\r\n");
        fs::set_permissions(agent.resolve_path("bin/run"), fs::Permissions::from_mode(0o751)).unwrap();
        agent.call_tool(tool, arguments).await.unwrap();
        assert_eq!(agent.read_file("bin/run"), "\u{feff}one\r\n2\r\n3\r\n", "{tool}");
        assert_eq!(agent.resolve_path("bin/run").metadata().unwrap().permissions().mode() & 0o777, 0o751);
        assert!(agent.resolve_path("link").is_symlink());
    }
    assert_eq!(fs::read_dir(agent.resolve_path("bin")).unwrap().count(), 1);
}

#[tokio::test]
async fn any_text_file_can_be_overwritten_and_the_result_reports_conversions() {
    let agent = TestAgent::start().await;
    let call_write_file =
        async |content: &str| agent.call_tool("write_file", json!({ "path": "f", "content": content })).await;
    agent.write_file("f", b"caf\xe9\r\n");
    assert_contains(call_write_file("caf\u{fffd}\n").await.unwrap_err(), "not UTF-8");
    assert_contains(call_write_file("thé\n").await.unwrap(), "is now UTF-8");
    assert_eq!(agent.read_file("f"), "thé\r\n");
    assert_contains(call_write_file("a\n").await.unwrap(), "keeps the line ends");

    let extend_file =
        || fs::File::options().write(true).open(agent.resolve_path("f")).unwrap().set_len(33 << 20).unwrap();
    extend_file();
    assert_contains(call_write_file("a\n").await.unwrap_err(), "binary");
    agent.write_file("f", "log\n".repeat(1 << 16));
    extend_file();
    assert_eq!(call_write_file("a\n").await.unwrap(), "Wrote f (2 bytes).");
    assert_eq!(agent.read_file("f"), "a\n");
}

#[tokio::test]
async fn an_ambiguous_or_unsafe_edit_changes_nothing() {
    let agent = TestAgent::start().await;
    agent.write_file("f", b"a a caf\xe9");
    agent.write_file(".git/config", "a");
    symlink(".git", agent.resolve_path("alias")).unwrap();
    let build_replace_arguments =
        |path: &str, old: &str, new: &str| json!({ "path": path, "old_str": old, "new_str": new });
    for (arguments, expected_error) in [
        (build_replace_arguments("f", "a ", "b "), "occurs 2 times"),
        (build_replace_arguments("f", "z", "b"), "does not occur"),
        (build_replace_arguments("f", "", "b"), "is empty"),
        (build_replace_arguments("f", "caf", "thé"), "not UTF-8"),
        (build_replace_arguments("alias/config", "a", "b"), "belongs to git"),
        (build_replace_arguments(".", "a", "b"), "is a directory"),
    ] {
        assert_contains(agent.call_tool("str_replace_editor", arguments).await.unwrap_err(), expected_error);
    }
    let replace_all_arguments = json!({ "path": "f", "old_str": "a ", "new_str": "b ", "replace_all": "True" });
    assert_eq!(agent.call_tool("str_replace_editor", replace_all_arguments).await.unwrap(), "Edited f in 2 places.");
    assert_eq!(fs::read(agent.resolve_path("f")).unwrap(), b"b b caf\xe9");
}

#[tokio::test]
async fn a_patch_adds_moves_and_deletes() {
    let agent = TestAgent::start().await;
    agent.write_file("old", "a\n");
    agent.write_file("gone", "a\n");
    let patch = "*** Begin Patch\n*** Add File: src/new\n+x\n\n+y\n*** Update File: old\n*** Move to: moved\n-a\n+b\n\
                 *** Delete File: gone\n*** End Patch\n";
    let results = agent.call_tool("apply_patch", json!({ "patch": patch })).await.unwrap();
    assert_eq!(results, "Added moved\nAdded src/new\nDeleted gone\nDeleted old");
    assert_eq!([agent.read_file("src/new"), agent.read_file("moved")], ["x\n\ny\n", "b\n"]);

    let patch = "diff --git a/moved b/back\nsimilarity index 100%\nrename from moved\nrename to back\n\
                 diff --git a/src/new b/src/new\ndeleted file mode 100644\n--- a/src/new\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-x\n-\n-y\n";
    let results = agent.call_tool("apply_patch", json!({ "patch": patch })).await.unwrap();
    assert_eq!(results, "Added back\nDeleted moved\nDeleted src/new");
}

#[tokio::test]
async fn calls_in_one_step_see_the_changes_before_them() {
    let agent = TestAgent::start().await;
    let build_write_call = |content| ("write_file", json!({ "path": "f", "content": content }));
    let read_call = ("read_file", json!({ "path": "f" }));
    let results = finish_turn(
        agent
            .start_turn(&[
                build_write_call("1"),
                read_call.clone(),
                read_call.clone(),
                build_write_call("2"),
                read_call,
            ])
            .await,
    )
    .await
    .1;
    assert_eq!([&results[1], &results[2], &results[4]].map(|result| result.as_deref().unwrap()), ["1", "1", "2"]);
    assert_contains(agent.call_tool("cat", json!({})).await.unwrap_err(), "The tools are: read_file, ");
}

#[tokio::test]
async fn a_line_longer_than_the_output_limit_is_read_in_pages() {
    let agent = TestAgent::start_with(&["--max-tool-output", "1024"], |_| {}).await;
    let long_line: String = (0..400).map(|index| format!("{index}é語🦀")).collect();
    for (content, offset) in [(format!("\u{feff}{long_line}\nlast\n"), 1), (format!("first\n{long_line}\nlast\n"), 2)] {
        agent.write_file("f", content);
        let (mut text, mut byte_offset) = (String::new(), Some(0));
        while let Some(start) = byte_offset {
            let arguments = json!({ "path": "f", "offset": offset, "byte_offset": start });
            let result = agent.call_tool("read_file", arguments).await.unwrap();
            let truncation_note =
                format!("\n[line {offset} is cut off here: read on with offset {offset} and byte_offset ");
            let (page, rest) = result.split_once(&truncation_note).unwrap_or((&result, ""));
            text += page;
            byte_offset = rest.split_once(';').map(|(number, _)| number.parse::<usize>().unwrap());
        }
        assert_eq!(text, format!("{long_line}\nlast\n"));
    }
    let result = agent.call_tool("read_file", json!({ "path": "f", "byte_offset": 100 })).await;
    assert_eq!(result.unwrap_err(), "f: byte_offset is past the end of line 1");
}
