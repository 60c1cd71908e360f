//! Watches that fill a reflector store, report each change, and resume after an outage.

use std::{collections::HashSet, fmt::Debug, hash::Hash, time::Duration};

use codec::ErrorCode;
use futures::{Stream, StreamExt};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        reflector::{Store, store::Writer},
        watcher::{self, Event},
    },
};
use net::backoff::add_jitter;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::api;
use crate::error::Error;

/// A watch is reopened after this long, which is how a connection that died silently is detected.
const WATCH_TIMEOUT_SECONDS: u32 = 60;
const RESUME_DELAY: Duration = Duration::from_secs(2);

/// Stops its watch on drop.
pub(super) type WatchTask = AbortOnDropHandle<()>;

/// The events of the objects that `config` selects, without `managedFields`, which nothing here reads.
pub(super) fn stream_events<K>(
    api: Api<K>,
    config: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<K>>> + Send
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    watcher::watcher(api, config.timeout(WATCH_TIMEOUT_SECONDS))
        .modify(|object| object.meta_mut().managed_fields = None)
}

/// Applies `events` to the store of `writer`, and calls `on_change` with the UID and new state of each changed object.
/// The state is `None` for a deleted object, including one that was deleted during an outage.
///
/// Returns once the initial list has been reported. An error before that is returned; later ones are retried.
pub(super) async fn start_reflector<K>(
    action: &'static str,
    writer: Writer<K>,
    events: impl Stream<Item = watcher::Result<Event<K>>> + Send + 'static,
    mut on_change: impl FnMut(&str, Option<&K>) + Send + 'static,
) -> Result<(Store<K>, WatchTask), Error>
where
    K: Resource + Clone + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    let store = writer.as_reader();
    let mut events = events.reflect(writer).boxed();
    let (reader, mut uids_before_list) = (store.clone(), HashSet::new());
    let mut report_event = move |event: &Event<K>| match event {
        Event::Apply(object) => on_change(&get_uid(object), Some(object)),
        Event::Delete(object) => on_change(&get_uid(object), None),
        Event::Init => uids_before_list = reader.state().iter().map(|object| get_uid(&**object)).collect(),
        Event::InitApply(_) => {}
        // The reflector replaces the store's contents at once, with no event for the objects that it drops.
        Event::InitDone => {
            let listed_objects: Vec<_> = reader.state().into_iter().map(|object| (get_uid(&*object), object)).collect();
            let mut deleted_uids = std::mem::take(&mut uids_before_list);
            listed_objects.iter().for_each(|(uid, _)| _ = deleted_uids.remove(uid));
            deleted_uids.iter().for_each(|uid| on_change(uid, None));
            listed_objects.iter().for_each(|(uid, object)| on_change(uid, Some(object)));
        }
    };
    loop {
        let event = events.next().await.ok_or_else(|| api::create_timeout_error(action))?;
        let event = event.map_err(|error| convert_watch_error(action, error))?;
        report_event(&event);
        if matches!(event, Event::InitDone) {
            break;
        }
    }
    let task = tokio::spawn(async move {
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => report_event(&event),
                Err(error) => {
                    tracing::warn!(error = %convert_watch_error(action, error), "a watch failed and will be resumed");
                    tokio::time::sleep(add_jitter(RESUME_DELAY)).await;
                }
            }
        }
    });
    Ok((store, AbortOnDropHandle::new(task)))
}

/// Watches the object called `name`. The receiver holds the result of `parse`, or `None` while there is no such object.
pub(super) async fn watch_object<K, T>(
    action: &'static str,
    api: Api<K>,
    dynamic_type: K::DynamicType,
    name: &str,
    parse: impl Fn(&K) -> T + Send + 'static,
) -> Result<(watch::Receiver<Option<T>>, WatchTask), Error>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
    T: Send + Sync + 'static,
{
    let (sender, receiver) = watch::channel(None);
    let events = stream_events(api, watcher::Config::default().fields(&format!("metadata.name={name}")));
    let publish = move |_: &str, object: Option<&K>| drop(sender.send_replace(object.map(&parse)));
    let (_, task) = start_reflector(action, Writer::new(dynamic_type), events, publish).await?;
    Ok((receiver, task))
}

fn get_uid(object: &impl Resource) -> String {
    object.uid().unwrap_or_default()
}

fn convert_watch_error(action: &str, error: watcher::Error) -> Error {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => api::convert_error(action, &error),
        WatchError(status) => api::convert_error(action, &kube::Error::Api(status)),
        NoResourceVersion => Error::permanent(ErrorCode::KubernetesRefused, format!("cannot {action}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    fn create_object(name: &str, uid: &str) -> ConfigMap {
        serde_json::from_value(json!({"metadata": {"name": name, "uid": uid}})).unwrap()
    }

    #[tokio::test]
    async fn a_new_list_reports_the_objects_deleted_in_an_outage_before_their_successors() {
        let events = [
            Event::Init,
            Event::InitApply(create_object("a", "old")),
            Event::InitDone,
            // This list is interrupted, and its object is absent from the next.
            Event::Init,
            Event::InitApply(create_object("b", "transient")),
            Event::Init,
            Event::InitApply(create_object("a", "new")),
            Event::InitDone,
        ];
        let (sender, changes) = std::sync::mpsc::channel();
        let on_change = move |uid: &str, object: Option<&_>| sender.send((uid.to_owned(), object.is_some())).unwrap();
        let events = futures::stream::iter(events.map(Ok));
        let (store, task) = start_reflector("watch", Writer::default(), events, on_change).await.unwrap();
        task.await.unwrap();
        let expected = [("old", true), ("old", false), ("new", true)].map(|(uid, exists)| (uid.to_owned(), exists));
        assert_eq!((Vec::from_iter(changes), store.len()), (expected.to_vec(), 1));
    }
}
