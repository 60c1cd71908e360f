//! Line endings and white space in edits.

use serde_json::json;

use crate::fixture::*;

#[tokio::test]
async fn every_kind_of_edit_preserves_mixed_line_endings() {
    let agent = TestAgent::start().await;
    let build_patch_call =
        |hunk: &str| ("apply_patch", json!({ "patch": format!("--- a/f\n+++ b/f\n@@ -1,5 +1,5 @@\n{hunk}") }));
    let build_replace_call =
        |old: &str, new: &str| ("str_replace_editor", json!({"path": "f", "old_str": old, "new_str": new}));
    for (tool, arguments) in [
        build_replace_call("a\nb\nc\nd\ne", "a\nb\nx\nd\ne"),
        build_replace_call("a\r\nb\nc\r\nd\ne", "a\r\nb\nx\r\nd\ne"),
        ("write_file", json!({"path": "f", "content": "a\nb\nx\nd\ne\n"})),
        build_patch_call(" a\n b\n-c\n+x\n d\n e\n"),
        build_patch_call("-a\n-b\n-c\n-d\n-e\n+a\n+b\n+x\n+d\n+e\n"),
    ] {
        agent.write_file("f", "a\r\nb\nc\r\nd\ne\r\n");
        agent.call_tool(tool, arguments.clone()).await.unwrap();
        assert_eq!(agent.read_file("f"), "a\r\nb\nx\r\nd\ne\r\n", "{arguments}");
    }
}

#[tokio::test]
async fn a_white_space_mismatch_is_reported_with_the_nearest_lines() {
    const FILE_CONTENT: &str = "// é\nfn main() {\n\tlet a = 1; \n\n\tlet\u{a0}b = 2;\n}\n";
    let agent = TestAgent::start().await;
    agent.write_file("f", FILE_CONTENT);
    let build_replace_call = |old: &str| ("str_replace_editor", json!({"path": "f", "old_str": old, "new_str": "x"}));
    let patch_call = ("apply_patch", json!({"patch": "*** Update File: f\n fn main() {\n-    let a = 1;\n+x\n"}));
    for ((tool, arguments), location, expected_lines) in [
        (build_replace_call("    let a = 1;"), "line 3", "\tlet a = 1; \n"),
        (build_replace_call("a=1;\nlet b"), "lines 3 to 5", "\tlet a = 1; \n\n\tlet\u{a0}b = 2;\n"),
        (patch_call, "lines 2 to 3", "fn main() {\n\tlet a = 1; \n"),
    ] {
        let error = agent.call_tool(tool, arguments).await.unwrap_err();
        assert_contains(&error, &format!("differs only in white space from {location}."));
        assert!(error.ends_with(&format!(":\n{expected_lines}")), "{error}");
    }
    let (tool, arguments) = build_replace_call("let a = 3;");
    assert!(!agent.call_tool(tool, arguments).await.unwrap_err().contains("white space"));
    assert_eq!(agent.read_file("f"), FILE_CONTENT);
}
