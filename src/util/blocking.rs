//! Moves long computations off a worker, where they would hold up every other host.

use tokio::sync::Semaphore;

/// `limit` bounds the threads that this kind of work takes, so that the workers keep their cores.
pub async fn compute<T: Send + 'static>(
    limit: &'static Semaphore,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let permit = limit.acquire().await;
    let done = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work()
    });
    done.await.expect("the work does not panic")
}
