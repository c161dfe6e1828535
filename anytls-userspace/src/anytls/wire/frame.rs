//! Frames: `command [u8] | stream id [u32] | length [u16] | payload`.

pub const HEADER: usize = 7;
pub const MAX_PAYLOAD: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Waste = 0,
    Syn = 1,
    Psh = 2,
    Fin = 3,
    Settings = 4,
    Alert = 5,
    UpdatePaddingScheme = 6,
    SynAck = 7,
    HeartRequest = 8,
    HeartResponse = 9,
    ServerSettings = 10,
}

impl Command {
    pub fn from_code(code: u8) -> Option<Self> {
        Some(match code {
            0 => Self::Waste,
            1 => Self::Syn,
            2 => Self::Psh,
            3 => Self::Fin,
            4 => Self::Settings,
            5 => Self::Alert,
            6 => Self::UpdatePaddingScheme,
            7 => Self::SynAck,
            8 => Self::HeartRequest,
            9 => Self::HeartResponse,
            10 => Self::ServerSettings,
            _ => return None,
        })
    }
}

/// The header of a frame whose payload is at most [`MAX_PAYLOAD`] bytes.
pub fn header(command: Command, id: u32, length: usize) -> [u8; HEADER] {
    debug_assert!(length <= MAX_PAYLOAD);
    let mut header = [command as u8; HEADER];
    header[1..5].copy_from_slice(&id.to_be_bytes());
    header[5..].copy_from_slice(&u16::try_from(length).unwrap_or(u16::MAX).to_be_bytes());
    header
}

/// Appends a frame, or several if the payload is too long for one.
pub fn encode(out: &mut Vec<u8>, command: Command, id: u32, mut payload: &[u8]) {
    loop {
        let (part, rest) = payload.split_at(payload.len().min(MAX_PAYLOAD));
        out.extend(header(command, id, part.len()));
        out.extend_from_slice(part);
        payload = rest;
        if payload.is_empty() {
            return;
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    /// Stream bytes, never empty, straight from the input; a frame may come in several pieces.
    Data { id: u32, bytes: &'a [u8] },
    /// Any other known frame but Waste, whole.
    Control {
        command: Command,
        id: u32,
        payload: Vec<u8>,
    },
}

/// Parses frames from input that may be cut anywhere.
#[derive(Debug, Default)]
pub struct Decoder {
    header: [u8; HEADER],
    header_filled: usize,
    payload_left: usize,
    control_payload: Vec<u8>,
}

impl Decoder {
    /// Takes the next item off `input`; `None` once all of it is consumed.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Item<'a>> {
        loop {
            if self.header_filled < HEADER {
                let part = take(input, HEADER - self.header_filled);
                self.header[self.header_filled..][..part.len()].copy_from_slice(part);
                self.header_filled += part.len();
                if self.header_filled < HEADER {
                    return None;
                }
                self.payload_left = u16::from_be_bytes([self.header[5], self.header[6]]).into();
            } else if input.is_empty() {
                return None;
            }

            let [code, id @ .., _, _] = self.header;
            let id = u32::from_be_bytes(id);
            let bytes = take(input, self.payload_left);
            self.payload_left -= bytes.len();
            if self.payload_left == 0 {
                self.header_filled = 0;
            }
            match Command::from_code(code) {
                Some(Command::Psh) if !bytes.is_empty() => return Some(Item::Data { id, bytes }),
                Some(Command::Psh | Command::Waste) | None => {}
                Some(command) => {
                    self.control_payload.extend_from_slice(bytes);
                    if self.payload_left == 0 {
                        let payload = std::mem::take(&mut self.control_payload);
                        return Some(Item::Control {
                            command,
                            id,
                            payload,
                        });
                    }
                }
            }
        }
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}
