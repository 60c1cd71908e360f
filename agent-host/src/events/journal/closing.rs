//! The frames after a turn's last event: its answer and write-back, if any, and its status. Each is one item.

use super::completion::{TurnCompletion, get_terminal_state};
use codec::frame::{FrameWriter, get_cursor_after_event};
use codec::{Failure, PartForm};

#[derive(Debug, Default)]
pub(super) struct ClosingFrames {
    frames: Box<[u8]>,
    start_offsets: [usize; 3],
    frame_count: usize,
}

impl ClosingFrames {
    pub(super) fn new(
        writer: &FrameWriter,
        form: PartForm,
        last_sequence: u64,
        result: &Result<TurnCompletion, Failure>,
    ) -> Self {
        let (mut frames, mut start_offsets, mut frame_count) = (Vec::with_capacity(512), [0; 3], 0);
        let mut add_frame = |write_frame: &dyn Fn(u64, &mut Vec<u8>)| {
            start_offsets[frame_count] = frames.len();
            frame_count += 1;
            write_frame(get_cursor_after_event(last_sequence) + frame_count as u64, &mut frames);
        };
        if let Ok(TurnCompletion { answer, write_back, .. }) = result {
            if !answer.is_empty() {
                add_frame(&|cursor, buffer| writer.append_answer(cursor, answer, buffer));
            }
            if let Some(write_back) = write_back {
                add_frame(&|cursor, buffer| writer.append_write_back(cursor, form, write_back, buffer));
            }
        }
        add_frame(&|cursor, buffer| {
            writer.append_status(cursor, get_terminal_state(result), result.as_ref().err(), buffer)
        });
        Self { frames: frames.into(), start_offsets, frame_count }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frame_count == 0
    }

    pub(super) fn get_item_count(&self) -> u64 {
        self.frame_count as u64
    }

    /// The encoded frames after the first `item_count` closing items.
    pub(super) fn get_frames_after(&self, item_count: u64) -> &[u8] {
        self.start_offsets[..self.frame_count].get(item_count as usize).map_or(&[], |start| &self.frames[*start..])
    }
}
