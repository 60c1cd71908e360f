//! Keeps the files in `docs/contracts` equal to what the types generate.

use serde_json::Value;
use std::path::Path;

/// Panics if `docs/contracts/{name}` differs from `generated_json`. Rewrites the file if `UPDATE_CONTRACTS` is set.
pub fn assert_contract_is_current(name: &str, generated_json: &Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/contracts").join(name);
    if std::env::var_os("UPDATE_CONTRACTS").is_some() {
        std::fs::write(&path, format!("{generated_json:#}\n")).unwrap();
    }
    let published_json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let update_hint = "run `UPDATE_CONTRACTS=1 cargo test --workspace published_`, and review the change";
    assert!(published_json == *generated_json, "docs/contracts/{name} differs from the types: {update_hint}");
}
