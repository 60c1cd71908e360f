//! Waiting with a timeout.

use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(120);

pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.expect("TIMEOUT elapsed")
}

pub async fn wait_until<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    with_timeout(async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    })
    .await
}
