//! Webhooks and their deliveries.

use super::*;

test_on_both_databases!(
    webhook_count_and_rate_are_limited,
    a_delivery_has_one_claimant_and_misses_no_status,
    webhook_credentials_are_erased_after_the_last_delivery,
);

async fn webhook_count_and_rate_are_limited(store: Store) {
    let (run, other_run) = (admit_new_run(&store, "a").await.id, admit_new_run(&store, "b").await.id);
    let add_webhook = async |run, id: &str, per_minute| {
        store.add_webhook(run, &Webhook { id: id.into(), ..Webhook::default() }, per_minute).await.unwrap()
    };
    for index in 0..MAX_WEBHOOKS {
        assert_eq!(add_webhook(run, &index.to_string(), NonZeroU32::MAX).await, WebhookInsertion::Added);
    }
    assert_eq!(add_webhook(run, "one more", NonZeroU32::MAX).await, WebhookInsertion::TooMany);

    assert_eq!(add_webhook(other_run, "w", NonZeroU32::MIN).await, WebhookInsertion::Added);
    store.delete_webhook(other_run, "w").await.unwrap();
    assert!(matches!(add_webhook(other_run, "w", NonZeroU32::MIN).await, WebhookInsertion::RateLimited { .. }));
    assert_eq!(
        add_webhook(run, "0", NonZeroU32::MIN).await,
        WebhookInsertion::Added,
        "a replacement consumes no quota"
    );
    admit_new_run(&store, "runs have a rate of their own").await;
}

async fn a_delivery_has_one_claimant_and_misses_no_status(store: Store) {
    let mut run = admit_new_run(&store, "m").await;
    store.add_webhook(run.id, &Webhook::default(), NonZeroU32::MAX).await.unwrap();
    assert_eq!(store.list_next_deliveries().await.unwrap(), []);

    append_status(&store, &mut run, RunState::Running).await;
    assert_eq!(store.list_next_deliveries().await.unwrap()[0].0, run.agent.tenant);
    assert!(store.claim_delivery(&"globex".parse().unwrap(), i64::MAX).await.unwrap().is_none());
    let claims = join_all((0..4).map(|_| store.claim_delivery(&run.agent.tenant, i64::MAX))).await;
    let mut claims: Vec<_> = claims.into_iter().filter_map(|claim| claim.unwrap()).collect();
    assert_eq!(claims.len(), 1);
    // A status that is appended during a delivery is due after it.
    append_status(&store, &mut run, RunState::Completed).await;
    claims[0].sent_seq = 2;
    store.finish_delivery(&claims[0], get_unix_millis()).await.unwrap();

    let mut last_delivery = store.claim_delivery(&run.agent.tenant, i64::MAX).await.unwrap().unwrap();
    assert_eq!(last_delivery.sent_seq, 2);
    assert_eq!(store.find_status_after(run.id, 1).await.unwrap().unwrap().state, RunState::Running);
    assert_eq!(store.find_status_at(run.id, 9).await.unwrap().unwrap().state, RunState::Completed);
    last_delivery.sent_seq = 3;
    store.finish_delivery(&last_delivery, get_unix_millis()).await.unwrap();
    assert_eq!(store.list_next_deliveries().await.unwrap(), []);
}

async fn webhook_credentials_are_erased_after_the_last_delivery(store: Store) {
    let mut run = admit_new_run(&store, "m").await;
    let webhook = json!({"id": "w", "authentication": {"scheme": "Bearer", "credentials": "secret"}});
    let webhook: Webhook = serde_json::from_value(webhook).unwrap();
    let is_stored = async || {
        let row = sqlx::query_scalar::<_, String>("SELECT body || credentials FROM webhooks");
        row.fetch_one(&store.reader).await.unwrap().contains("secret")
    };
    let tenant = run.agent.tenant.clone();
    let deliver_up_to = async |seq| {
        let mut delivery = store.claim_delivery(&tenant, i64::MAX).await.unwrap().unwrap();
        assert_eq!(delivery.webhook.authentication.as_ref().unwrap().credentials, "secret");
        delivery.sent_seq = seq;
        store.finish_delivery(&delivery, get_unix_millis()).await.unwrap();
    };
    store.add_webhook(run.id, &webhook, NonZeroU32::MAX).await.unwrap();
    append_status(&store, &mut run, RunState::Running).await;
    deliver_up_to(2).await;
    append_status(&store, &mut run, RunState::Completed).await;
    deliver_up_to(2).await;
    assert!(is_stored().await, "a retry needs the credentials");
    deliver_up_to(3).await;
    assert!(!is_stored().await);
    store.add_webhook(run.id, &webhook, NonZeroU32::MAX).await.unwrap();
    assert!(!is_stored().await, "a replacement with no pending delivery stores none");
}
