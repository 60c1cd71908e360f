use super::budget::{JournalBudget, JournalLimits, MIB};
use super::completion::TurnCompletion;
use super::reader::{CursorError, JournalReader};
use super::store::Journal;
use codec::a2a::TaskState;
use codec::frame::{self, TurnStreamItem, get_cursor_after_event};
use codec::sse::SseReader;
use codec::{ErrorCode, Failure, PartForm, TaskId};
use futures::{FutureExt, StreamExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SENT_BYTES: usize = 4 << 10;
const TOTAL_BYTES: usize = 8 << 10;

fn create_budget(soft_limit_bytes: usize) -> Arc<JournalBudget> {
    let (normal_limits, reduced_limits) = (
        JournalLimits { max_sent_bytes: SENT_BYTES, max_total_bytes: TOTAL_BYTES },
        JournalLimits { max_sent_bytes: 1 << 10, max_total_bytes: 2 << 10 },
    );
    Arc::new(JournalBudget { used_bytes: AtomicUsize::new(0), soft_limit_bytes, normal_limits, reduced_limits })
}

fn create_journal(budget: &Arc<JournalBudget>) -> Arc<Journal> {
    Journal::new(TaskId::from_message_id("m"), "c", PartForm::Data, budget.clone())
}

fn fill_journal(journal: &Journal) {
    while journal.has_capacity() {
        journal.append_delta("filler");
    }
}

/// Polls once, checks that the items continue from `cursor` with no gap, and returns them.
fn poll_items(reader: &mut JournalReader, cursor: &mut u64) -> Option<Vec<TurnStreamItem>> {
    let mut chunk = reader.next().now_or_never()??;
    let (mut sse_reader, mut items) = (SseReader::new(usize::MAX), Vec::new());
    while let Some(message) = sse_reader.read_message(&mut chunk).unwrap() {
        for item in frame::decode_items(&message.data).unwrap() {
            *cursor += 1;
            assert_eq!(*cursor == 1, item == TurnStreamItem::Task);
            if let TurnStreamItem::Event(event) = &item {
                assert_eq!(get_cursor_after_event(event.sequence), *cursor);
            }
            items.push(item);
        }
        assert_eq!(message.last_event_id.as_deref(), Some(cursor.to_string().as_str()));
    }
    Some(items)
}

#[test]
fn any_mix_of_writing_reading_and_resuming_follows_the_cursor_rules() {
    let mut evicted_cursor_count = 0;
    for seed in 0..100 {
        let (mut rng, budget) = (fastrand::Rng::with_seed(seed), create_budget(usize::MAX / 4));
        let journal = create_journal(&budget);
        let mut readers: Vec<(JournalReader, u64)> = Vec::new();
        // Each event's text length: a lower bound on the bytes between two cursors.
        let (mut delta_lengths, mut max_cursor) = (Vec::new(), 0_u64);
        for _ in 0..400 {
            match rng.u8(..10) {
                0..4 if journal.has_capacity() => {
                    delta_lengths.push(if rng.u8(..50) == 0 { 2 * TOTAL_BYTES } else { rng.usize(1..300) });
                    journal.append_delta(&"x".repeat(delta_lengths[delta_lengths.len() - 1]));
                }
                4..8 if !readers.is_empty() => {
                    let index = rng.usize(..readers.len());
                    let (reader, cursor) = &mut readers[index];
                    poll_items(reader, cursor);
                    max_cursor = max_cursor.max(*cursor);
                }
                8 if !readers.is_empty() => drop(readers.swap_remove(rng.usize(..readers.len()))),
                _ => {
                    let cursor = rng.u64(..=delta_lengths.len() as u64 + 2);
                    match journal.open_reader(cursor) {
                        Ok(reader) if readers.len() < 3 => readers.push((reader, cursor)),
                        Ok(_) => {}
                        Err(CursorError::OutOfRange) => assert_eq!(cursor, delta_lengths.len() as u64 + 2),
                        Err(CursorError::Evicted) => {
                            let later_delta_lengths =
                                &delta_lengths[cursor.max(1) as usize - 1..max_cursor as usize - 1];
                            assert!(
                                later_delta_lengths.iter().map(|length| length + 140).sum::<usize>() > SENT_BYTES,
                                "seed {seed}"
                            );
                            evicted_cursor_count += 1;
                        }
                    }
                }
            }
            assert!(journal.state.lock().events.get_retained_bytes() < 6 * TOTAL_BYTES, "seed {seed}");
        }
        journal.close(&Ok(TurnCompletion { answer: "done".into(), ..TurnCompletion::default() }));
        for (mut reader, mut cursor) in readers {
            let remaining_items: Vec<_> =
                std::iter::from_fn(|| poll_items(&mut reader, &mut cursor)).flatten().collect();
            assert_eq!(
                remaining_items[remaining_items.len() - 2..],
                [TurnStreamItem::Text("done".into()), TurnStreamItem::Status(TaskState::Completed)]
            );
            assert_eq!(cursor, delta_lengths.len() as u64 + 4);
        }
        journal.release_budget();
        assert_eq!(budget.used_bytes.load(Relaxed), 0);
    }
    assert!(evicted_cursor_count > 100, "the seeds should reach evicted cursors, and reached {evicted_cursor_count}");
}

#[test]
fn a_full_journal_blocks_the_producer_until_it_is_read_but_can_be_closed() {
    let journal = create_journal(&create_budget(MIB));
    fill_journal(&journal);
    let mut capacity_future = Box::pin(journal.wait_for_capacity());
    assert!((&mut capacity_future).now_or_never().is_none());
    let (mut reader, mut cursor) = (journal.open_reader(0).unwrap(), 0);
    while poll_items(&mut reader, &mut cursor).is_some() {}
    assert!(capacity_future.now_or_never().is_some());

    fill_journal(&journal);
    journal.close(&Err(Failure::permanent(ErrorCode::TurnCancelled, "stop")));
    let last_item = std::iter::from_fn(|| poll_items(&mut reader, &mut cursor)).flatten().last();
    assert_eq!(last_item, Some(TurnStreamItem::Status(TaskState::Canceled)));
}

#[test]
fn one_oversized_event_does_not_block_the_producer() {
    let journal = create_journal(&create_budget(MIB));
    journal.append_delta(&"x".repeat(10 * TOTAL_BYTES));
    assert!(journal.has_capacity());
}

#[test]
fn journals_retain_less_when_the_budget_is_exceeded() {
    let budget = create_budget(2 * TOTAL_BYTES);
    let journals: Vec<_> = (0..4).map(|_| create_journal(&budget)).inspect(|journal| fill_journal(journal)).collect();
    let retained_bytes: Vec<_> =
        journals.iter().map(|journal| journal.state.lock().events.get_retained_bytes()).collect();
    assert!(retained_bytes[0] >= TOTAL_BYTES && retained_bytes[3] < TOTAL_BYTES / 2, "{retained_bytes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_burst_shares_writes_and_an_isolated_event_is_not_delayed() {
    let journal = create_journal(&create_budget(usize::MAX / 4));
    let (mut reader, write_count) = (journal.open_reader(1).unwrap(), Arc::new(AtomicUsize::new(0)));
    let reader_write_count = write_count.clone();
    tokio::spawn(async move {
        while reader.next().await.is_some() {
            reader_write_count.fetch_add(1, Relaxed);
        }
    });
    // Each delta is followed by another task's work, as when an HTTP connection delivers its next chunk.
    let count_writes_after = async |delta_count: usize| {
        let (journal, write_count) = (journal.clone(), write_count.clone());
        let producer = tokio::spawn(async move {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            for _ in 0..delta_count {
                journal.append_delta("word");
                tokio::spawn(async {}).await.unwrap();
            }
            write_count.load(Relaxed)
        });
        producer.await.unwrap()
    };
    assert_eq!(count_writes_after(1).await, 1);
    assert!(count_writes_after(40).await < 10);
}
