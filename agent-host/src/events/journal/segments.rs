//! Encoded events, packed into segments so that consecutive events are copied or evicted together.

use std::collections::VecDeque;

/// A segment takes no more events once it has this many bytes. It is also the usual size of a busy turn's frames.
const SEGMENT_BYTES: usize = if cfg!(test) { 1 << 10 } else { 60 << 10 };

#[derive(Debug)]
struct Segment {
    first_sequence: u64,
    /// The total size in bytes of all earlier segments.
    offset: usize,
    /// Each event's part, followed by a comma.
    parts: Vec<u8>,
    /// The offset of each part in `parts`. Only a segment's last part can extend past `SEGMENT_BYTES`.
    start_offsets: Vec<u16>,
}

impl Segment {
    fn get_next_sequence(&self) -> u64 {
        self.first_sequence + self.start_offsets.len() as u64
    }

    fn get_end_offset(&self) -> usize {
        self.offset + self.parts.len()
    }
}

/// Consecutive events, ready to go into a frame.
pub(super) struct EventBatch<'a> {
    pub parts: &'a [u8],
    pub last_sequence: u64,
    pub end_offset: usize,
}

#[derive(Debug)]
pub(super) struct SegmentQueue(VecDeque<Segment>);

impl Default for SegmentQueue {
    fn default() -> Self {
        Self(VecDeque::with_capacity(1))
    }
}

impl SegmentQueue {
    pub(super) fn get_last_sequence(&self) -> u64 {
        self.0.back().map_or(0, |newest_segment| newest_segment.get_next_sequence() - 1)
    }

    pub(super) fn get_oldest_sequence(&self) -> u64 {
        self.0.front().map_or(1, |oldest_segment| oldest_segment.first_sequence)
    }

    fn get_end_offset(&self) -> usize {
        self.0.back().map_or(0, Segment::get_end_offset)
    }

    pub(super) fn get_retained_bytes(&self) -> usize {
        self.get_end_offset() - self.0.front().map_or(0, |oldest_segment| oldest_segment.offset)
    }

    pub(super) fn get_bytes_after_oldest_segment(&self) -> usize {
        self.get_end_offset() - self.0.front().map_or(0, Segment::get_end_offset)
    }

    /// Adds the next event, and returns whether it opened a segment.
    pub(super) fn push(&mut self, encode: impl FnOnce(u64, &mut Vec<u8>)) -> bool {
        let is_new_segment = self.0.back().is_none_or(|newest_segment| newest_segment.parts.len() >= SEGMENT_BYTES);
        if is_new_segment {
            self.shrink_newest_segment();
            // Most turns are short, so the first segment starts small.
            let capacity = if self.0.is_empty() { 1 << 10 } else { SEGMENT_BYTES + SEGMENT_BYTES / 16 };
            let (first_sequence, offset) = (self.get_last_sequence() + 1, self.get_end_offset());
            self.0.push_back(Segment {
                first_sequence,
                offset,
                parts: Vec::with_capacity(capacity),
                start_offsets: Vec::new(),
            });
        }
        if let Some(newest_segment) = self.0.back_mut() {
            let sequence = newest_segment.get_next_sequence();
            newest_segment.start_offsets.push(newest_segment.parts.len() as u16);
            encode(sequence, &mut newest_segment.parts);
            newest_segment.parts.push(b',');
        }
        is_new_segment
    }

    /// Reduces the newest segment's spare capacity to an eighth of its length.
    pub(super) fn shrink_newest_segment(&mut self) {
        if let Some(newest_segment) = self.0.back_mut() {
            newest_segment.parts.shrink_to(newest_segment.parts.len() + newest_segment.parts.len() / 8);
        }
    }

    /// The events from `sequence` to the end of its segment.
    pub(super) fn get_batch(&self, sequence: u64) -> Option<EventBatch<'_>> {
        let segment = self.0.get(self.0.partition_point(|segment| segment.get_next_sequence() <= sequence))?;
        let start = *segment.start_offsets.get(sequence.checked_sub(segment.first_sequence)? as usize)?;
        Some(EventBatch {
            parts: &segment.parts[start.into()..segment.parts.len() - 1],
            last_sequence: segment.get_next_sequence() - 1,
            end_offset: segment.get_end_offset(),
        })
    }

    /// Drops the segments that lie wholly before both `offset` and `sequence`. The newest is never dropped.
    pub(super) fn evict_before(&mut self, offset: usize, sequence: u64) {
        while self
            .0
            .get(1)
            .is_some_and(|next_segment| next_segment.offset <= offset && next_segment.first_sequence <= sequence)
        {
            self.0.pop_front();
        }
    }
}
