//! Replies to requests, and the receipts that consume approvals.

use super::*;

test_on_both_databases!(
    the_first_reply_wins,
    a_receipt_needs_its_own_approval_and_is_unique,
    a_late_approval_authorizes_no_call,
    a_message_is_not_resent_while_its_outcome_is_unknown,
    a_receipt_that_waits_for_input_can_only_end,
    receipts_per_run_are_limited,
);

fn build_reply(request_id: &str, reply: InputReply) -> CommandRecord {
    let kind =
        InputRequestKind::Approval { tool: "call_x".into(), detail: json!({"arguments": {"message": "approved"}}) };
    CommandRecord {
        by: json!(Identity { issuer: "i".into(), workload: "w".into(), delegated_user: None }),
        at: jiff::Timestamp::now(),
        action: CommandAction::Reply {
            request: InputRequest { id: request_id.into(), kind },
            reply,
            message: Box::<Message>::default(),
        },
    }
}

async fn store_reply_outcome(store: &Store, run: &RunRecord, request_id: &str, outcome: ReplyOutcome) {
    let (entries, reply_outcomes) = ([].into(), vec![(request_id.into(), outcome)]);
    store
        .append_batch(LogBatch { run: run.id, epoch: 1, after_seq: 1, entries, progress: run.progress, reply_outcomes })
        .await
        .unwrap();
}

fn build_receipt(run: RunUuid, call_id: &str) -> Receipt {
    serde_json::from_value(json!({
        "run": run, "callId": call_id, "connection": "x", "cardHash": "c", "startedAt": jiff::Timestamp::now(),
        "requestHash": "r", "outcome": "unknown", "result": "",
    }))
    .unwrap()
}

async fn begin_call(
    store: &Store,
    run: RunUuid,
    call_id: &str,
    message: &str,
    needs_approval: bool,
) -> Result<Option<CallRejection>> {
    let request_hash = hash_tool_call("call_x", &json!({"message": message}));
    let call = PartnerCall { run, call_id, request_hash, message_hash: message.into(), needs_approval };
    store.insert_receipt(&call, &build_receipt(run, call_id)).await
}

async fn the_first_reply_wins(store: Store) {
    let run = admit_new_run(&store, "m").await;
    assert!(store.list_open_commands(run.id, 1).await.unwrap().is_empty());
    assert!(store.queue_command(run.id, &build_reply("r", InputReply::Deny), "first").await.unwrap());
    assert!(!store.queue_command(run.id, &build_reply("r", InputReply::Approve), "second").await.unwrap());
    let open_commands = store.list_open_commands(run.id, 1).await.unwrap();
    assert!(matches!(
        open_commands[..],
        [CommandRecord { action: CommandAction::Reply { reply: InputReply::Deny, .. }, .. }]
    ));

    store_reply_outcome(&store, &run, "r", ReplyOutcome::Applied).await;
    assert!(store.list_open_commands(run.id, 1).await.unwrap().is_empty());
    assert_eq!(store.find_reply_outcome(run.id, "first").await.unwrap(), Some(ReplyOutcome::Applied));
    assert_eq!(store.find_reply_outcome(run.id, "second").await.unwrap(), None);

    assert!(!store.has_cancellation(run.id).await.unwrap());
    store
        .queue_command(
            run.id,
            &CommandRecord { action: CommandAction::Cancel, ..build_reply("", InputReply::Deny) },
            "",
        )
        .await
        .unwrap();
    assert!(store.has_cancellation(run.id).await.unwrap());
}

async fn a_receipt_needs_its_own_approval_and_is_unique(store: Store) {
    let mut run = admit_new_run(&store, "m").await;
    let id = run.id;
    let begin_run_call = |call_id, message, needs_approval| begin_call(&store, id, call_id, message, needs_approval);
    store.queue_command(id, &build_reply("denied", InputReply::Deny), "a").await.unwrap();
    assert!(matches!(begin_run_call("1", "approved", true).await, Ok(Some(CallRejection::NotApproved))));
    store.queue_command(id, &build_reply("approved", InputReply::Approve), "b").await.unwrap();
    assert!(matches!(begin_run_call("1", "something else", true).await, Ok(Some(CallRejection::NotApproved))));

    let outcomes = join_all((0..4).map(|_| begin_run_call("1", "approved", true))).await;
    assert_eq!(outcomes.iter().filter(|outcome| matches!(outcome, Ok(Some(CallRejection::Duplicate(_))))).count(), 3);
    assert!(matches!(begin_run_call("2", "approved", true).await, Ok(Some(CallRejection::NotApproved))));
    append_status(&store, &mut run, RunState::Cancelled).await;
    assert!(matches!(begin_run_call("3", "ungated", false).await, Err(StoreError::Fenced)));
    assert_eq!(store.list_receipts(id).await.unwrap().len(), 1);
}

async fn a_late_approval_authorizes_no_call(store: Store) {
    let run = admit_new_run(&store, "m").await;
    for (request, outcome) in [("late", ReplyOutcome::TooLate), ("timely", ReplyOutcome::Applied)] {
        store.queue_command(run.id, &build_reply(request, InputReply::Approve), request).await.unwrap();
        store_reply_outcome(&store, &run, request, outcome).await;
        assert_eq!(store.find_reply_outcome(run.id, request).await.unwrap(), Some(outcome));
        let rejection = begin_call(&store, run.id, "1", "approved", true).await.unwrap();
        assert_eq!(rejection.is_none(), outcome == ReplyOutcome::Applied, "{rejection:?}");
    }
}

async fn a_message_is_not_resent_while_its_outcome_is_unknown(store: Store) {
    let run = admit_new_run(&store, "m").await.id;
    let outcomes = join_all(["1", "2", "3", "4"].map(|call_id| begin_call(&store, run, call_id, "pay", false))).await;
    assert_eq!(
        outcomes.iter().filter(|outcome| matches!(outcome, Ok(Some(CallRejection::OutcomeUnknown(_))))).count(),
        3
    );

    let mut first_receipt = store.list_receipts(run).await.unwrap().remove(0);
    store.update_receipt(&first_receipt).await.unwrap();
    first_receipt.remote_task = Some("a\0task".into());
    store.update_receipt(&first_receipt).await.unwrap();
    assert!(matches!(begin_call(&store, run, "5", "pay", false).await, Ok(Some(CallRejection::OutcomeUnknown(_)))));
    store.update_receipt(&Receipt { outcome: CallOutcome::Completed, ..first_receipt.clone() }).await.unwrap();
    // Another gateway's polling of the same task times out.
    store.update_receipt(&first_receipt).await.unwrap();
    let stored_receipt = store.find_receipt_by_task(run, &first_receipt.connection, "a\0task").await.unwrap();
    assert_eq!(stored_receipt.unwrap().outcome, CallOutcome::Completed);
    assert!(matches!(begin_call(&store, run, "5", "pay", false).await, Ok(None)));
}

async fn a_receipt_that_waits_for_input_can_only_end(store: Store) {
    use CallOutcome::*;
    let run = admit_new_run(&store, "m").await.id;
    begin_call(&store, run, "1", "ask", false).await.unwrap();
    for (outcome, expected_outcome) in [
        (InputRequired, InputRequired),
        (Unknown, InputRequired),
        (Cancelled, Cancelled),
        (InputRequired, Cancelled),
        (Completed, Cancelled),
    ] {
        store.update_receipt(&Receipt { outcome, ..build_receipt(run, "1") }).await.unwrap();
        assert_eq!(store.list_receipts(run).await.unwrap()[0].outcome, expected_outcome, "after {outcome:?}");
    }
}

async fn receipts_per_run_are_limited(store: Store) {
    let (run, other_run) = (admit_new_run(&store, "a").await.id, admit_new_run(&store, "b").await.id);
    for call in (0..MAX_CALLS_PER_RUN).map(|index| index.to_string()) {
        assert!(matches!(begin_call(&store, run, &call, &call, false).await, Ok(None)));
    }
    assert!(matches!(begin_call(&store, run, "more", "more", false).await, Ok(Some(CallRejection::TooManyCalls))));
    assert!(matches!(begin_call(&store, run, "0", "0", false).await, Ok(Some(CallRejection::Duplicate(_)))));
    assert!(matches!(begin_call(&store, other_run, "more", "more", false).await, Ok(None)));
}
